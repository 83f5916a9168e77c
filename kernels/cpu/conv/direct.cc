#include "cpu/conv/direct.h"

#include "cpu/conv/correlate.h"
#include "cpu/conv/weight_gradient.h"

namespace ortgrad::cpu {
namespace {

// Vectors run across a group's channels, unless running them across the groups fills more lanes.
Contraction choose_contraction(const ConvProblem& problem, Direction direction, int64_t lanes) {
  const Contraction within = Contraction::within_groups(problem, direction);
  const int64_t filled_within = std::min(within.column.extent, lanes);
  const int64_t filled_across = std::min(problem.groups, lanes);
  return filled_across > 2 * filled_within ? within.across_groups() : within;
}

}  // namespace

void correlate_directly(Runtime& runtime, const ConvProblem& problem, Direction direction,
                        const CorrelateOperands& operands) {
  correlate(runtime, problem, direction,
            choose_contraction(problem, direction, runtime.simd().lanes), operands);
}

void weight_gradient_directly(Runtime& runtime, const ConvProblem& problem,
                              const WeightGradientOperands& operands) {
  weight_gradient(runtime, problem,
                  choose_contraction(problem, Direction::kForward, runtime.simd().lanes), operands);
}

}  // namespace ortgrad::cpu
