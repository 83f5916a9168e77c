#include "cpu/conv/direct/plan.h"

#include <limits>

#include "cpu/conv/direct/cost.h"
#include "cpu/conv/plan_cache.h"
#include "cpu/runtime/pairs.h"
#include "cpu/runtime/waiting.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kMostPixels = 2048, kMostColumns = 512;
// Threads wait idle for a job's last tasks. That is modelled as at least this many extra tasks.
constexpr double kIdleTasks = 4;
// Pairs must save this many multiply-adds for each vector of Y or dY.
constexpr int64_t kLeastStepsSaved = 16;
constexpr int64_t kBlockFloats = 40960;  // The largest block of dW that stays in L2.

// Vectors run across a group's channels, unless running them across the groups fills more lanes.
Contraction choose_contraction(const Microkernels& simd, const ConvProblem& problem,
                               Direction direction) {
  const Contraction within = Contraction::within_groups(problem, direction);
  const int64_t filled_within = std::min(within.column.extent, simd.lanes);
  const int64_t filled_across = std::min(problem.groups, simd.lanes);
  return filled_across > 2 * filled_within ? within.across_groups() : within;
}

Lanes choose_lanes(const Microkernels& simd, const Contraction& contraction, double taps) {
  if (contraction.per_lane()) return Lanes::kGroups;
  const int64_t depth = contraction.depth.extent, columns = contraction.column.extent;
  const double dots = cost_of_dots(simd, taps, depth, columns);
  return columns < simd.lanes && dots < taps * depth ? Lanes::kDepth : Lanes::kColumns;
}

// These detect cache aliasing: rows that lie a large power of two apart share a few cache sets, and
// evict each other.
bool pixels_alias(int64_t channels) { return channels % 64 == 0; }
bool planes_alias(int64_t pixels) { return pixels % 256 == 0; }

// Whether vectors of these channels can be read or written in place without touching others.
bool in_whole_vectors(const Microkernels& simd, int64_t channels, int64_t step) {
  return step == 1 && channels % simd.lanes == 0;
}

// Chooses the staging of an operand whose channels lie in the vector lanes.
Staging vector_staging(const ConvProblem& problem, bool usable) {
  return problem.channels_last && usable ? Staging::kNone : Staging::kVectors;
}

Staging source_staging(const Microkernels& simd, const ConvProblem& problem,
                       const Contraction& contraction, bool usable) {
  const ChannelAxis& column = contraction.column;
  if (contraction.per_lane())
    return vector_staging(problem, in_whole_vectors(simd, column.extent, column.source));
  if (usable) return Staging::kNone;
  if (!problem.channels_last) return Staging::kPlanes;
  return contraction.depth.extent < simd.lanes ? Staging::kDense : Staging::kVectors;
}

bool sums_in_place(const Microkernels& simd, const Contraction& contraction, DType type) {
  return type == DType::kFloat32 &&
         in_whole_vectors(simd, contraction.column.extent, contraction.column.result);
}

Blocks cut_depth(const Microkernels& simd, const Contraction& contraction, int64_t most) {
  if (contraction.per_lane()) return {contraction.depth.extent, 1};
  const int64_t unit = contraction.depth.extent > std::max(most, simd.lanes) ? simd.lanes : 1;
  return Blocks::balanced(contraction.depth.extent, std::max(most, simd.lanes), unit);
}

// Returns the most channels for which a register tile's source stays in L1. With channels first,
// each channel takes a cache line of its own.
int64_t most_depth(const ConvProblem& problem, Lanes lanes, double taps) {
  constexpr int64_t kSteps = 576, kPlanarSteps = 288, kMostPlanes = 64;
  const auto channels = [&](int64_t steps) {
    return static_cast<int64_t>(steps / std::max(taps, 1.0));
  };
  if (lanes == Lanes::kDepth) return channels(2 * kSteps);
  return problem.channels_last ? channels(kSteps) : std::min(channels(kPlanarSteps), kMostPlanes);
}

template <class Plan>
class Cheapest {
 public:
  explicit Cheapest(const CutCosts& costs) : costs_(costs) {}

  void offer(const Plan& plan) {
    const double cycles = costs_.cycles(plan),
                 waited = with_waiting({plan.tasks(), cycles}, kIdleTasks);
    if (waited >= cycles_) return;
    cycles_ = waited;
    plan_ = plan;
    plan_.cycles = cycles;
    plan_.segment_steps = costs_.segment_steps(plan);
  }
  const Plan& plan() const { return plan_; }

 private:
  const CutCosts& costs_;
  Plan plan_{};
  double cycles_ = std::numeric_limits<double>::infinity();
};

// Calls `body` with ever narrower blocks of columns in `cuts`.
template <class Body>
void for_each_width(const Microkernels& simd, Cuts& cuts, Body body) {
  for (int64_t most = kMostColumns;; most = cuts.columns.size / 2) {
    cuts.columns =
        Blocks::balanced(cuts.contraction.column.extent, std::max(most, simd.nr), simd.nr);
    cuts.columns.size = std::min(cuts.columns.size, round_up(cuts.columns.extent, simd.lanes));
    body();
    if (cuts.columns.size <= simd.nr) return;
  }
}

// Lists ever smaller tilings, down to tiles of one pixel.
std::vector<Tiling> tilings(const ConvProblem& problem, Direction direction) {
  std::vector<Tiling> all{Tiling(problem, direction, kMostPixels)};
  while (all.back().tile_pixels() > 1) {
    all.emplace_back(problem, direction, all.back().tile_pixels() * 2 / 3);
  }
  return all;
}

void choose_staging(const Microkernels& simd, const ConvProblem& problem, Direction direction,
                    DType type, CorrelatePlan& plan) {
  const Contraction& contraction = plan.contraction;
  const bool floats = type == DType::kFloat32;
  if (plan.lanes == Lanes::kDepth) {
    plan.source =
        vector_staging(problem, floats && in_whole_vectors(simd, contraction.depth.extent, 1));
    plan.result = Staging::kVectors;
    return;
  }
  int64_t plane = 1;
  for (const ConvAxis& axis : problem.axes)
    plane *= direction == Direction::kForward ? axis.input : axis.output;
  const bool crowded =
      !problem.channels_last && plan.depth.size >= simd.lanes && planes_alias(plane);
  const bool paired_in_place = problem.channels_last && contraction.depth.extent % 2 == 0;
  plan.source = !plan.pairs       ? source_staging(simd, problem, contraction, floats && !crowded)
                : paired_in_place ? Staging::kNone
                                  : Staging::kPlanes;
  const bool written_once = plan.depth.count() <= 1 && contraction.column.result == 1;
  plan.result = vector_staging(problem, written_once || sums_in_place(simd, contraction, type));
}

void choose_staging(const Microkernels& simd, const ConvProblem& problem, DType type,
                    WeightGradientPlan& plan) {
  const bool x_crowded = problem.channels_last && pixels_alias(problem.in_channels);
  plan.source =
      source_staging(simd, problem, plan.contraction, type == DType::kFloat32 && !x_crowded);
  // A panel of dY that is several cache lines wide covers enough cache sets not to alias.
  const bool dy_crowded =
      simd.nr * sizeof(float) <= kLineBytes && pixels_alias(problem.out_channels);
  plan.result = vector_staging(problem, sums_in_place(simd, plan.contraction, type) && !dy_crowded);
}

void offer_slices(WeightGradientPlan& plan, int64_t split_k,
                  Cheapest<WeightGradientPlan>& cheapest) {
  const int64_t tiles = plan.tiling.count();
  for (plan.slices = std::clamp<int64_t>(split_k, 1, tiles); plan.slices <= tiles;
       plan.slices *= 2) {
    cheapest.offer(plan);
    if (split_k > 0) return;
  }
}

CorrelatePlan search_correlation(const Microkernels& simd, const ConvProblem& problem,
                                 Direction direction, DType type, bool pairs) {
  const CutCosts costs(simd, problem, direction, type);
  CorrelatePlan plan{};
  plan.pairs = pairs;
  plan.contraction = choose_contraction(simd, problem, direction);
  plan.lanes = choose_lanes(simd, plan.contraction, costs.taps());
  const int64_t steps = most_depth(problem, plan.lanes, costs.taps());
  plan.depth = cut_depth(simd, plan.contraction, pairs ? 2 * steps : steps);
  choose_staging(simd, problem, direction, type, plan);

  Cheapest<CorrelatePlan> cheapest(costs);
  const std::vector<Tiling> candidates = tilings(problem, direction);
  for_each_width(simd, plan, [&] {
    for (const Tiling& tiling : candidates) {
      plan.tiling = tiling;
      if (costs.fits_cache(plan)) cheapest.offer(plan);
    }
  });
  return cheapest.plan();
}

WeightGradientPlan search_weight_gradient(const Microkernels& simd, const ConvProblem& problem,
                                          DType type, int64_t split_k) {
  // Only the largest that fit are tried; smaller ones add overhead.
  constexpr int64_t kTilingsTried = 6;
  const CutCosts costs(simd, problem, Direction::kForward, type);
  WeightGradientPlan plan{};
  plan.contraction = choose_contraction(simd, problem, Direction::kForward);
  choose_staging(simd, problem, type, plan);

  Cheapest<WeightGradientPlan> cheapest(costs);
  const std::vector<Tiling> candidates = tilings(problem, Direction::kForward);
  for_each_width(simd, plan, [&] {
    plan.pitch = plan.columns.size;
    for (int64_t most = kBlockFloats / plan.pitch / problem.taps();; most = plan.depth.size / 2) {
      plan.depth = cut_depth(simd, plan.contraction, most);
      int64_t tried = 0;
      for (const Tiling& tiling : candidates) {
        plan.tiling = tiling;
        if (costs.fits_cache(plan) && tried++ < kTilingsTried)
          offer_slices(plan, split_k, cheapest);
      }
      if (plan.depth.size <= simd.lanes) break;
    }
  });
  return cheapest.plan();
}

}  // namespace

bool correlates_in_pairs(const Microkernels& simd, const ConvProblem& problem, Direction direction,
                         DType type) {
  if (type != DType::kBFloat16 || !pair_kernels(simd)) return false;
  const Contraction contraction = choose_contraction(simd, problem, direction);
  const double taps = CutCosts(simd, problem, direction, type).taps();
  return choose_lanes(simd, contraction, taps) == Lanes::kColumns &&
         contraction.depth.extent / 2 * taps >= kLeastStepsSaved;
}

bool sums_images_in_pairs(const Microkernels& simd, const ConvProblem& problem, DType type) {
  if (type != DType::kBFloat16 || !pair_kernels(simd) || problem.batch % 2 != 0) return false;
  const Contraction contraction = choose_contraction(simd, problem, Direction::kForward);
  return !contraction.per_lane() && contraction.depth.extent * contraction.taps >= kLeastStepsSaved;
}

CorrelatePlan plan_correlation(const Microkernels& simd, const ConvProblem& problem,
                               Direction direction, DType type, bool pairs) {
  static PlanCache<CorrelatePlan> plans;
  const Shape key{static_cast<int>(direction), static_cast<int>(type), pairs};
  return plans.find_or_search(simd, problem, key, [&] {
    return search_correlation(simd, problem, direction, type, pairs);
  });
}

WeightGradientPlan plan_weight_gradient(const Microkernels& simd, const ConvProblem& problem,
                                        DType type, int64_t split_k) {
  static PlanCache<WeightGradientPlan> plans;
  return plans.find_or_search(simd, problem, {static_cast<int>(type), split_k},
                              [&] { return search_weight_gradient(simd, problem, type, split_k); });
}

}  // namespace ortgrad::cpu
