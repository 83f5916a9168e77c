#include "cpu/conv/winograd/candidates.h"

#include "cpu/conv/winograd/accuracy.h"

namespace ortgrad::cpu::winograd {
namespace {

// The fewest channels in a group. The validator's error rule, in opset/conv/winograd_bound.py,
// relies on it.
constexpr int64_t kLeastChannels = 8;

constexpr int64_t kSharedFloats = 3 << 20;  // Caps a shared operand, and the slices of dW.
constexpr int64_t kWorkerFloats = 5 << 18;  // Caps the blocks that a worker holds.
constexpr int64_t kSplitFloats = 64 << 20;  // Caps what a large split_k may allocate.
constexpr int64_t kLeastDepth = 32;         // The fewest channels in a block of depth.
constexpr int64_t kMostSliceDepth = 2048;   // A longer sum would be less accurate.

bool may_be_accurate(const Request& request, const Tiles& tiles) {
  int64_t summed = Extents(request, tiles).depth;
  if (request.weight_gradient) {
    summed = request.split_k > 0 ? ceil_div(summed, std::min(request.split_k, summed))
                                 : std::min(summed, kMostSliceDepth);
  }
  // A correlation can shorten its runs with small blocks of depth.
  const auto allows = [&](int64_t steps) {
    return is_accurate(request, tiles, {std::min(summed, steps), ceil_div(summed, steps)});
  };
  return allows(kRunSteps) || (!request.weight_gradient && allows(kLeastDepth));
}

// Lists the distinct ways to cut an extent into blocks of about `least` times 1, 1.5, 2, 3, 4, 6...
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

// Lists ways to cut the tiles into blocks. Short rows of tiles are kept whole, because they are
// then transformed in the longest strips.
std::vector<Blocks> list_tile_cuts(const Tiles& tiles, int64_t least, int64_t most) {
  const int64_t row = tiles.axes[2].tiles();
  return list_cuts(tiles.count(), row <= 32 ? row : 1, least, most);
}

std::vector<Blocks> list_slicings(const Request& request, const Blocks& depth) {
  const int64_t blocks = depth.count();
  if (!request.weight_gradient) return {{blocks, blocks}};
  const ConvProblem& problem = request.problem;
  const int64_t floats =
      problem.out_channels * problem.in_channels / problem.groups * problem.taps();
  const auto into = [&](int64_t slices) { return Blocks{blocks, ceil_div(blocks, slices)}; };
  if (request.split_k > 0) return {into(std::min(request.split_k, 1 + kSplitFloats / floats))};
  int64_t slices = ceil_div(depth.extent, kMostSliceDepth);
  std::vector<Blocks> slicings{into(slices)};
  for (slices *= 2; slicings.back().size > 1 && slices * floats <= kSharedFloats; slices *= 2) {
    slicings.push_back(into(slices));
  }
  return slicings;
}

bool fits_memory(const Tiles& tiles, const Blocking& blocking) {
  const Blocks &rows = blocking.rows, &columns = blocking.columns, &depth = blocking.depth;
  const double points = tiles.points(), whole = points * blocking.groups * depth.extent;
  const double shared =
      whole * (blocking.shares_left * rows.extent + blocking.shares_right * columns.extent);
  return shared <= kSharedFloats && points * blocking.held_floats() <= kWorkerFloats;
}

// Visits each choice of which operands are shared, and of whether one transformed block of rows
// serves all the columns.
template <class Visit>
void for_each_sharing(Blocking blocking, Visit visit) {
  const int64_t columns = blocking.columns.count();
  for (const int sharing : {0, 1, 2, 3}) {
    blocking.shares_left = sharing & 1;
    blocking.shares_right = sharing & 2;
    if (blocking.shares_left && columns == 1) continue;
    blocking.bands = {columns, 1};
    visit(blocking);
    if (blocking.shares_left || blocking.slices.size > 1 || columns == 1) continue;
    blocking.bands = {columns, columns};
    visit(blocking);
  }
}

}  // namespace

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
  const auto refused = [&](const Tiles& tiles) { return !may_be_accurate(request, tiles); };
  tilings.erase(std::remove_if(tilings.begin(), tilings.end(), refused), tilings.end());
  return tilings;
}

void for_each_blocking(const Request& request, const Tiles& tiles,
                       const std::function<void(const Blocking&)>& visit) {
  const Extents extents(request, tiles);
  const bool transposed = request.weight_gradient;
  const auto row_cuts = transposed ? list_cuts(extents.rows, kLineFloats, kLineFloats, 256)
                                   : list_tile_cuts(tiles, 8, 256);
  const int64_t deepest =
      request.split_k > 1 ? std::clamp<int64_t>(extents.depth / request.split_k, 16, 256) : 256;
  const auto depth_cuts = transposed ? list_tile_cuts(tiles, 16, deepest)
                                     : list_cuts(extents.depth, kLineFloats, kLeastDepth, 512);
  const auto column_cuts = list_cuts(extents.columns, 2 * kLineFloats, 2 * kLineFloats, 256);
  for (const Blocks& depth : depth_cuts) {
    for (const Blocks& slices : list_slicings(request, depth)) {
      if (!is_accurate(request, tiles, Summation::over(depth, slices.size))) continue;
      for (const Blocks& columns : column_cuts) {
        for (const Blocks& rows : row_cuts) {
          for_each_sharing(
              {extents.groups, rows, columns, depth, transposed, {}, slices, false, false},
              [&](const Blocking& blocking) {
                if (fits_memory(tiles, blocking)) visit(blocking);
              });
        }
      }
    }
  }
}

}  // namespace ortgrad::cpu::winograd
