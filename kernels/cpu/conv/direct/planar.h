// Depthwise convolution of channels-first tensors whose output has the input's size, computed in
// place. It does so little with each value that transposing to channels-last and back would cost
// more than the sums.
#pragma once

#include "cpu/conv/operands.h"
#include "cpu/conv/window.h"

namespace ortgrad::cpu {

bool suits_planes(const Microkernels& simd, const ConvProblem& problem);

void correlate_planes(Runtime& runtime, const ConvProblem& problem, Direction direction,
                      const CorrelateOperands& operands);
void weight_gradient_of_planes(Runtime& runtime, const ConvProblem& problem,
                               const WeightGradientOperands& operands);

}  // namespace ortgrad::cpu
