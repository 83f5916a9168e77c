// Convolution by direct sums. It takes every problem, and keeps the promises of math="strict".
#pragma once

#include "cpu/conv/operands.h"
#include "cpu/conv/window.h"

namespace ortgrad::cpu {

// The result is not empty.
void correlate_directly(Runtime& runtime, const ConvProblem& problem, Direction direction,
                        const CorrelateOperands& operands);
// Neither dY nor dW is empty.
void weight_gradient_directly(Runtime& runtime, const ConvProblem& problem,
                              const WeightGradientOperands& operands);

}  // namespace ortgrad::cpu
