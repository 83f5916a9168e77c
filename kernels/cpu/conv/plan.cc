#include "cpu/conv/plan.h"

#include <limits>

namespace ortgrad::cpu {
namespace {

constexpr int64_t kDepthRows = 576;  // Taps times channels: a register tile's source stays in L1.
constexpr int64_t kTileFloats =
    40960;  // A tile's source and results, and the next tile's, stay in L2.
constexpr int64_t kMostPixels = 2048;
constexpr int64_t kMostColumns = 512;
constexpr int64_t kSummedPixels = 256;                // A panel of dY stays in L1.
constexpr int64_t kBlockFloats = 40960;               // A block of dW stays in L2.
constexpr int64_t kPartialFloats = int64_t{1} << 26;  // Caps what a large split_k may allocate.

// Costs, in cycles of a core that does two multiply-adds of vectors in each.
constexpr double kStageVector = 2.5, kFetchVector = 0.7, kPartialVector = 8;
constexpr double kStartTile = 1200, kStartPhase = 200;
// The job ends with threads waiting for the last tasks. This many tasks' time stands for that.
constexpr int64_t kIdleTasks = 4;

double vectors(const Microkernels& simd, int64_t channels) {
  return ceil_div(channels, simd.lanes);
}

// Vectors run across a group's channels, unless running them across the groups fills more lanes.
Contraction choose_contraction(const Microkernels& simd, const ConvProblem& problem,
                               Direction direction) {
  const Contraction within = Contraction::within_groups(problem, direction);
  const int64_t filled_within = std::min(within.column.extent, simd.lanes);
  const int64_t filled_across = std::min(problem.groups, simd.lanes);
  return filled_across > 2 * filled_within ? within.across_groups() : within;
}

// The taps that a result meets, on average and ignoring the padding.
double taps_met(const ConvProblem& problem, Direction direction) {
  double taps = problem.taps();
  for (const ConvAxis& axis : problem.axes)
    taps /= direction == Direction::kBackward ? axis.stride : 1;
  return taps;
}

Lanes choose_lanes(const Microkernels& simd, const Contraction& contraction, double taps) {
  if (contraction.per_lane()) return Lanes::kGroups;
  constexpr double kAddLanes = 3;  // In multiply-adds.
  const int64_t depth = contraction.depth.extent, columns = contraction.column.extent;
  const double dots = columns * (taps * vectors(simd, depth) + kAddLanes);
  return columns < simd.lanes && dots < taps * depth ? Lanes::kDepth : Lanes::kColumns;
}

bool lies_ready(const ConvProblem& problem, DType type) {
  return problem.channels_last && type == DType::kFloat32;
}

// Whether vectors of these channels can be read or written in place without touching others.
bool in_whole_vectors(const Microkernels& simd, int64_t channels, int64_t step) {
  return step == 1 && channels % simd.lanes == 0;
}

Cuts uncut(const Microkernels& simd, const ConvProblem& problem, Direction direction, DType type) {
  const Contraction contraction = choose_contraction(simd, problem, direction);
  const ChannelAxis& column = contraction.column;
  const bool source_fits =
      !contraction.per_lane() || in_whole_vectors(simd, column.extent, column.source);
  const bool result_fits = in_whole_vectors(simd, column.extent, column.result);
  const bool ready = lies_ready(problem, type);
  return {contraction, {}, {}, {}, !(ready && source_fits), !(ready && result_fits)};
}

Blocks cut_depth(const Microkernels& simd, const Contraction& contraction, int64_t most) {
  if (contraction.per_lane()) return {contraction.depth.extent, 1};
  const bool whole_vectors = most >= simd.lanes && contraction.depth.extent > most;
  return Blocks::balanced(contraction.depth.extent, most, whole_vectors ? simd.lanes : 1);
}

int64_t source_channels(const Cuts& cuts) {
  return cuts.contraction.per_lane() ? cuts.columns.size : cuts.depth.size;
}

bool fits_cache(const Cuts& cuts) {
  const Tiling& tiling = cuts.tiling;
  const int64_t columns = std::min(cuts.columns.size, cuts.columns.extent);
  return tiling.tile_pixels() == 1 ||
         tiling.patch_pixels() * source_channels(cuts) + tiling.tile_pixels() * columns <=
             kTileFloats;
}

// Bringing `channels` channels of `pixels` pixels. A short stretch of memory costs a line more.
double moving(const Microkernels& simd, const ConvProblem& problem, double pixels, int64_t channels,
              bool staged) {
  constexpr double kStartStretch = 6;
  const double stretches = problem.channels_last ? pixels : 8.0 * channels;
  return pixels * vectors(simd, channels) * (staged ? kStageVector : kFetchVector) +
         stretches * kStartStretch;
}

double task_cycles(const Microkernels& simd, const ConvProblem& problem, const CorrelatePlan& plan,
                   double taps) {
  constexpr double kRowsLostInPhase = 1, kRowsLostToFilter = 3;
  const Tiling& tiling = plan.tiling;
  const double rows = tiling.tile_pixels() + kRowsLostInPhase * tiling.phases() + kRowsLostToFilter;
  const double products = plan.lanes == Lanes::kDepth
                              ? plan.columns.extent * vectors(simd, plan.depth.size)
                              : plan.depth.size * vectors(simd, plan.columns.size);
  const double block =
      rows * taps * products / 2 + kStartTile + kStartPhase * tiling.phases() +
      moving(simd, problem, tiling.patch_pixels(), source_channels(plan), plan.source_staged);
  return block * std::max<int64_t>(plan.depth.count(), 1) +
         moving(simd, problem, tiling.tile_pixels(), plan.columns.size, plan.result_staged);
}

double tile_cycles(const Microkernels& simd, const ConvProblem& problem,
                   const WeightGradientPlan& plan) {
  constexpr double kStepsLostInPhase = 4;
  const Tiling& tiling = plan.tiling;
  const double rows = plan.depth.size * plan.contraction.taps;
  const double steps = tiling.tile_pixels() + kStepsLostInPhase * tiling.phases();
  return steps * rows * vectors(simd, plan.columns.size) / 2 + kStartTile +
         (kStartPhase + rows) * tiling.phases() +
         moving(simd, problem, tiling.patch_pixels(), source_channels(plan), plan.source_staged) +
         moving(simd, problem, tiling.tile_pixels(), plan.columns.size, plan.result_staged);
}

template <class Plan>
class Cheapest {
 public:
  void offer(const Plan& plan, int64_t tasks, double task_cycles) {
    const double cycles = (tasks + kIdleTasks) * task_cycles;
    if (cycles < cycles_) plan_ = plan, cycles_ = cycles;
  }
  const Plan& plan() const { return plan_; }

 private:
  Plan plan_{};
  double cycles_ = std::numeric_limits<double>::infinity();
};

// Calls `body` with ever narrower blocks of columns in `cuts`.
template <class Body>
void for_each_width(const Microkernels& simd, Cuts& cuts, Body body) {
  for (int64_t most = kMostColumns;; most = cuts.columns.size / 2) {
    cuts.columns =
        Blocks::balanced(cuts.contraction.column.extent, std::max(most, simd.panel), simd.panel);
    cuts.columns.size = std::min(cuts.columns.size, round_up(cuts.columns.extent, simd.lanes));
    body();
    if (cuts.columns.size <= simd.panel) return;
  }
}

// Ever smaller tiles, down to one pixel.
std::vector<Tiling> tilings(const ConvProblem& problem, Direction direction, int64_t most_pixels) {
  std::vector<Tiling> all{Tiling(problem, direction, most_pixels)};
  while (all.back().tile_pixels() > 1) {
    all.emplace_back(problem, direction, all.back().tile_pixels() * 2 / 3);
  }
  return all;
}

// Rows a large power of two apart share a few sets of the cache, so that a panel cannot stay in it.
bool aliases(int64_t channels) { return channels % 64 == 0; }

}  // namespace

CorrelatePlan plan_correlation(const Microkernels& simd, const ConvProblem& problem,
                               Direction direction, DType type) {
  CorrelatePlan plan{uncut(simd, problem, direction, type), {}};
  const Contraction& contraction = plan.contraction;
  const double taps = taps_met(problem, direction);
  plan.lanes = choose_lanes(simd, contraction, taps);
  const bool dots = plan.lanes == Lanes::kDepth;
  plan.source_staged |= dots && !in_whole_vectors(simd, contraction.depth.extent, 1);
  const auto most_depth = static_cast<int64_t>(kDepthRows * (dots ? 2 : 1) / std::max(taps, 1.0));
  plan.depth = cut_depth(simd, contraction, std::max(most_depth, simd.lanes));

  Cheapest<CorrelatePlan> cheapest;
  const std::vector<Tiling> candidates = tilings(problem, direction, kMostPixels);
  for_each_width(simd, plan, [&] {
    for (const Tiling& tiling : candidates) {
      plan.tiling = tiling;
      if (fits_cache(plan))
        cheapest.offer(plan, plan.tasks(), task_cycles(simd, problem, plan, taps));
    }
  });
  return cheapest.plan();
}

WeightGradientPlan plan_weight_gradient(const Microkernels& simd, const ConvProblem& problem,
                                        DType type, int64_t split_k) {
  WeightGradientPlan plan{uncut(simd, problem, Direction::kForward, type), 0, 1};
  const Contraction& contraction = plan.contraction;
  plan.source_staged |= aliases(problem.in_channels);
  plan.result_staged |= aliases(problem.out_channels);

  Cheapest<WeightGradientPlan> cheapest;
  const auto offer_slices = [&] {
    const int64_t tiles = plan.tiling.count(), blocks = plan.blocks();
    const int64_t most =
        std::clamp<int64_t>(kPartialFloats / plan.block_floats() / blocks, 1, tiles);
    const double each_tile = tile_cycles(simd, problem, plan);
    for (int64_t slices = std::clamp<int64_t>(split_k, 1, most); slices <= most; slices *= 2) {
      plan.slices = slices;
      const double partial = slices > 1 ? vectors(simd, plan.block_floats()) * kPartialVector : 0;
      cheapest.offer(plan, blocks * slices, each_tile * tiles / slices + partial + kStartTile);
      if (split_k > 0) break;
    }
  };
  const std::vector<Tiling> candidates = tilings(problem, Direction::kForward, kSummedPixels);
  for_each_width(simd, plan, [&] {
    plan.pitch = plan.columns.size;
    for (int64_t most = kBlockFloats / plan.pitch / contraction.taps;; most = plan.depth.size / 2) {
      plan.depth = cut_depth(simd, contraction, std::max(most, simd.lanes));
      for (const Tiling& tiling : candidates) {
        plan.tiling = tiling;
        if (fits_cache(plan)) break;
      }
      offer_slices();
      if (plan.depth.size <= simd.lanes) break;
    }
  });
  return cheapest.plan();
}

}  // namespace ortgrad::cpu
