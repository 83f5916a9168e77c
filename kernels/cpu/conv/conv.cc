#include "cpu/conv/conv.h"

#include "cpu/batch_norm/channel_blocks.h"
#include "cpu/conv/depthwise/depthwise.h"
#include "cpu/conv/direct/cost.h"
#include "cpu/conv/direct/direct.h"
#include "cpu/conv/direct/plan.h"
#include "cpu/conv/gemm/gemm.h"
#include "cpu/conv/prologue.h"
#include "cpu/conv/winograd/screen/screen.h"
#include "cpu/conv/winograd/winograd.h"
#include "cpu/pointwise/activation.h"

namespace ortgrad::cpu {
namespace {

void bias_gradient(Runtime& runtime, const ConvProblem& problem, const Tensor& dy,
                   const Tensor& dbias) {
  const std::vector<float> zeros(problem.out_channels);
  const ChannelSums total =
      sum_channels(runtime, channel_layout(dy.shape, problem.channels_last), dy, {}, zeros.data());
  std::copy(total.sums.begin(), total.sums.end(), dbias.as<float>());
}

// Whether there are so few result channels that direct convolution is faster than a dense GEMM. Its
// vectors then run along the sum, where the GEMM's would be mostly empty.
bool suits_dots(const Microkernels& simd, const ConvProblem& problem, Direction direction) {
  int64_t depth = problem.in_channels, columns = problem.out_channels;
  if (direction == Direction::kBackward) std::swap(depth, columns);
  return 2 * cost_of_dots(simd, 1, depth, columns) < depth;
}

// Runs a forward convolution or a data gradient. Winograd's algorithm is used if it is estimated to
// be faster and the values pass its screening. Direct convolution computes whatever is left.
void correlate_in(Direction direction, Runtime& runtime, const ConvProblem& problem,
                  const CorrelateOperands& operands) {
  if (operands.result.size() == 0) return;
  if (suits_gemm(problem, direction) && !suits_dots(runtime.simd(), problem, direction))
    return correlate_as_gemm(runtime, problem, direction, operands);
  const bool constant = operands.cache != nullptr;
  const bool pairs = correlates_in_pairs(runtime.simd(), problem, direction, operands.source.type);
  const winograd::Request request{runtime.simd(), problem, direction, false, constant, 0, pairs};
  const auto plan = winograd::choose_plan(request, runtime.plan_seed());
  const auto uneven =
      plan && winograd::filter_suits_tiles(runtime, problem, direction, *plan, operands)
          ? winograd::find_uneven_tiles(runtime, problem, *plan, operands.source)
          : std::nullopt;
  if (!uneven) return correlate_directly(runtime, problem, direction, operands);
  winograd::correlate(runtime, problem, direction, *plan, operands);
  if (!uneven->empty()) correlate_directly(runtime, problem, direction, operands, &*uneven);
  if (operands.activation) activate(runtime, *operands.activation, operands.result);
}

}  // namespace

void conv_fprop(Runtime& runtime, const ConvProblem& problem, const CorrelateOperands& operands,
                const Prologue* prologue) {
  constexpr Direction kForward = Direction::kForward;
  if (!prologue || operands.result.size() == 0)
    return correlate_in(kForward, runtime, problem, operands);
  if (prologue->suits_gemm(problem))
    return correlate_as_gemm(runtime, problem, kForward, operands, prologue->hooks());
  if (!prologue->has_parts() && suits_depthwise_rows(runtime.simd(), problem))
    return correlate_depthwise_rows(runtime, problem, kForward, operands, prologue);
  Workspace memory(runtime);
  correlate_in(kForward, runtime, problem,
               {prologue->apply(runtime, memory), operands.filter, operands.result,
                operands.epilogue, operands.cache, operands.activation, operands.moments});
}

void conv_dgrad(Runtime& runtime, const ConvProblem& problem, const CorrelateOperands& operands) {
  correlate_in(Direction::kBackward, runtime, problem, operands);
}

void conv_wgrad(Runtime& runtime, const ConvProblem& problem,
                const WeightGradientOperands& operands, const Tensor& dbias,
                const Prologue* prologue) {
  if (prologue && operands.dy.size() > 0) {
    if (operands.split_k == 0 && prologue->suits_gemm(problem))
      return weight_gradient_as_gemm(runtime, problem, operands, dbias, prologue->hooks());
    if (operands.split_k == 0 && suits_depthwise_rows(runtime.simd(), problem)) {
      if (dbias) bias_gradient(runtime, problem, operands.dy, dbias);
      return weight_gradient_of_depthwise_rows(runtime, problem, operands, prologue);
    }
    Workspace memory(runtime);
    const Tensor x = prologue->apply(runtime, memory);
    return conv_wgrad(runtime, problem, {operands.dy, x, operands.dw, operands.split_k}, dbias);
  }
  if (operands.split_k == 0 && suits_gemm(problem, Direction::kForward))
    return weight_gradient_as_gemm(runtime, problem, operands, dbias);
  if (dbias) bias_gradient(runtime, problem, operands.dy, dbias);
  if (operands.dw.size() == 0 || operands.dy.size() == 0) {
    std::fill_n(operands.dw.as<float>(), operands.dw.size(), 0.0f);
    return;
  }
  const bool pairs = sums_images_in_pairs(runtime.simd(), problem, operands.x.type);
  const winograd::Request request{runtime.simd(),   problem, Direction::kForward, true, false,
                                  operands.split_k, pairs};
  const auto plan = winograd::choose_plan(request, runtime.plan_seed());
  if (plan && winograd::gradient_suits_tiles(runtime, problem, plan->tiles, operands)) {
    return winograd::weight_gradient(runtime, problem, *plan, operands);
  }
  weight_gradient_directly(runtime, problem, operands);
}

}  // namespace ortgrad::cpu
