#include "cpu/winograd/plan.h"

#include <map>
#include <mutex>

#include "cpu/winograd/cost.h"

namespace ortgrad::cpu::winograd {
namespace {

constexpr int64_t kLeastChannels = 8;       // In a group. The validator's error rule relies on it.
constexpr double kMostError = 4e-6;         // Expected in the L2 norm; math="fast" promises 1e-5.
constexpr double kRoundingError = 2.6e-8;   // The root mean square of one float32 rounding.
constexpr double kTransformRoundings = 10;  // What the transforms add, in roundings of a sum.
constexpr int64_t kSharedFloats = 4 << 20;  // Caps a shared factor, and the slices of dW.
constexpr int64_t kWorkerFloats = 1 << 20;  // Caps the blocks that a worker holds.
constexpr int64_t kSplitFloats = 64 << 20;  // Caps what a large split_k may allocate.
constexpr int64_t kMostSliceDepth = 1024;   // A longer sum would be less accurate.
constexpr size_t kTilingsTried = 4;
constexpr size_t kPlansKept = 512;

struct Request {
  const Microkernels& simd;
  const ConvProblem& problem;
  Direction direction;
  bool weight_gradient;
  int64_t split_k;
};

bool may_apply(const ConvProblem& problem) {
  const auto dense = [](const ConvAxis& axis) { return axis.dilation == 1 || axis.kernel == 1; };
  const auto filled = [](const ConvAxis& axis) { return axis.input > 0 && axis.output > 0; };
  return problem.math != Math::kStrict && problem.taps() > 1 && problem.batch > 0 &&
         std::min(problem.in_channels, problem.out_channels) >= kLeastChannels * problem.groups &&
         std::all_of(problem.axes.begin(), problem.axes.end(), dense) &&
         std::all_of(problem.axes.begin(), problem.axes.end(), filled);
}

std::vector<Tiles> list_tilings(const Request& request) {
  const WinogradKernels& kernels = request.simd.winograd;
  std::vector<Tiles> tilings{{request.problem.batch, {}}};
  for (int axis = 0; axis < kSpatialAxes; ++axis) {
    const auto correlation = Correlation::along(request.problem.axes[axis], request.direction);
    std::vector<Tiles> extended;
    for (Tiles tiles : tilings) {
      for (int64_t i = 0; i < kernels.scheme_count; ++i) {
        tiles.axes[axis] = {correlation, &kernels.schemes[i]};
        if (correlation.suits(kernels.schemes[i])) extended.push_back(tiles);
      }
    }
    tilings = std::move(extended);
  }
  return tilings;
}

Extents extents_of(const Request& request, const Tiles& tiles) {
  const Contraction channels = Contraction::within_groups(request.problem, request.direction);
  Extents extents{channels.set.extent, tiles.count(), channels.column.extent, channels.depth.extent,
                  request.weight_gradient};
  if (request.weight_gradient) std::swap(extents.rows, extents.depth);
  return extents;
}

// A sum of n random terms is as wrong as n / 2 roundings of its result.
bool accurate(const Tiles& tiles, int64_t run_steps, int64_t runs) {
  double variance = (run_steps + runs) / 2.0 + kTransformRoundings;
  for (const TiledAxis& axis : tiles.axes) variance *= axis.scheme->noise_gain;
  return variance * kRoundingError * kRoundingError <= kMostError * kMostError;
}

bool accurate(const Tiles& tiles, const Blocking& blocking) {
  return accurate(tiles, std::min(blocking.depth.size, kRunSteps),
                  blocking.slices.size * ceil_div(blocking.depth.size, kRunSteps));
}

// The distinct ways to cut an extent into blocks of about `unit` times 1, 2, 3, 4, 6, 8, 12...
std::vector<Blocks> list_cuts(int64_t extent, int64_t unit, int64_t least, int64_t most) {
  std::vector<Blocks> cuts;
  for (int64_t size = least; size <= most; size *= 2) {
    for (const int64_t wanted : {size, std::min(most, size * 3 / 2)}) {
      Blocks cut = Blocks::balanced(extent, wanted, unit);
      cut.size = std::min(cut.size, extent);
      if (cuts.empty() || cuts.back().size != cut.size) cuts.push_back(cut);
    }
  }
  return cuts;
}

std::vector<Blocks> list_slicings(const Request& request, const Blocks& depth) {
  const int64_t blocks = depth.count();
  if (!request.weight_gradient) return {{blocks, blocks}};
  const ConvProblem& problem = request.problem;
  const int64_t floats =
      problem.out_channels * problem.in_channels / problem.groups * problem.taps();
  const auto into = [&](int64_t slices) { return Blocks{blocks, ceil_div(blocks, slices)}; };
  if (request.split_k > 0) return {into(std::min(request.split_k, 1 + kSplitFloats / floats))};
  std::vector<Blocks> slicings{into(ceil_div(depth.extent, kMostSliceDepth))};
  while (slicings.back().size > 1 && 2 * slicings.back().count() * floats <= kSharedFloats) {
    slicings.push_back(into(2 * slicings.back().count()));
  }
  return slicings;
}

bool fits_memory(const Tiles& tiles, const Blocking& blocking) {
  const Blocks &rows = blocking.rows, &columns = blocking.columns, &depth = blocking.depth;
  const double points = tiles.points(), whole = points * blocking.groups * depth.extent;
  const double shared =
      whole * (blocking.shares_left * rows.extent + blocking.shares_right * columns.extent);
  const double held =
      points * (rows.size * columns.size + !blocking.shares_left * rows.size * depth.size +
                !blocking.shares_right * columns.size * depth.size);
  return shared <= kSharedFloats && held <= kWorkerFloats;
}

// Tries what may be shared, and whether one spread block of rows should serve all the columns.
template <class Visit>
void for_each_sharing(Blocking blocking, Visit visit) {
  const int64_t columns = blocking.columns.count();
  for (const int sharing : {0, 1, 2, 3}) {
    blocking.shares_left = sharing & 1;
    blocking.shares_right = sharing & 2;
    blocking.bands = {columns, 1};
    visit(blocking);
    if (blocking.shares_left || blocking.slices.size > 1 || columns == 1) continue;
    blocking.bands = {columns, columns};
    visit(blocking);
  }
}

template <class Visit>
void for_each_blocking(const Request& request, const Extents& extents, Visit visit) {
  const Microkernels& simd = request.simd;
  const bool transposed = extents.weight_gradient;
  const int64_t line = std::max<int64_t>(16, simd.lanes), height = simd.winograd.tile_rows;
  const auto row_cuts = transposed ? list_cuts(extents.rows, line, line, 128)
                                   : list_cuts(extents.rows, height, height, 192);
  const int64_t width = std::max(line, simd.panel);
  for (const Blocks& depth : transposed ? list_cuts(extents.depth, 1, 16, 256)
                                        : list_cuts(extents.depth, line, 32, 512)) {
    for (const Blocks& slices : list_slicings(request, depth)) {
      for (const Blocks& columns : list_cuts(extents.columns, width, width, 128)) {
        for (const Blocks& rows : row_cuts) {
          for_each_sharing(
              {extents.groups, rows, columns, depth, transposed, {}, slices, false, false}, visit);
        }
      }
    }
  }
}

// The tilings that may be accurate enough, the most promising first.
std::vector<Tiles> rank_tilings(const Request& request) {
  std::multimap<double, Tiles> ranked;
  for (const Tiles& tiles : list_tilings(request)) {
    const Extents extents = extents_of(request, tiles);
    const int64_t summed = request.split_k > 0       ? ceil_div(extents.depth, request.split_k)
                           : request.weight_gradient ? std::min(extents.depth, kMostSliceDepth)
                                                     : extents.depth;
    if (accurate(tiles, std::min(summed, kRunSteps), ceil_div(summed, kRunSteps))) {
      ranked.emplace(CostModel(request.simd, tiles, extents).least_cycles(), tiles);
    }
  }
  std::vector<Tiles> best;
  for (const auto& [cycles, tiles] : ranked) {
    if (best.size() < kTilingsTried) best.push_back(tiles);
  }
  return best;
}

std::optional<Plan> search(const Request& request) {
  std::optional<Plan> best;
  double least = direct_cycles(request.simd, request.problem);
  for (const Tiles& tiles : rank_tilings(request)) {
    const Extents extents = extents_of(request, tiles);
    const CostModel model(request.simd, tiles, extents);
    if (model.least_cycles() >= least) break;
    for_each_blocking(request, extents, [&](const Blocking& blocking) {
      if (!fits_memory(tiles, blocking) || !accurate(tiles, blocking)) return;
      const double cycles = model.cycles(blocking);
      if (cycles >= least) return;
      least = cycles;
      best = Plan{tiles, blocking};
    });
  }
  return best;
}

// A search takes as long as a small convolution, so its result is kept.
std::optional<Plan> find_plan(const Request& request) {
  const ConvProblem& problem = request.problem;
  if (!may_apply(problem)) return std::nullopt;
  Shape key{reinterpret_cast<intptr_t>(&request.simd),
            static_cast<int64_t>(request.direction),
            request.weight_gradient,
            request.split_k,
            problem.batch,
            problem.in_channels,
            problem.out_channels,
            problem.groups};
  for (const ConvAxis& axis : problem.axes) {
    key.insert(key.end(), {axis.input, axis.output, axis.kernel, axis.stride, axis.pad});
  }
  static std::mutex mutex;
  static std::map<Shape, std::optional<Plan>> plans;
  const std::lock_guard lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kPlansKept) plans.clear();
  return plans.emplace(key, search(request)).first->second;
}

}  // namespace

std::optional<Plan> plan_correlation(const Microkernels& simd, const ConvProblem& problem,
                                     Direction direction) {
  return find_plan({simd, problem, direction, false, 0});
}

std::optional<Plan> plan_weight_gradient(const Microkernels& simd, const ConvProblem& problem,
                                         int64_t split_k) {
  return find_plan({simd, problem, Direction::kForward, true, split_k});
}

}  // namespace ortgrad::cpu::winograd
