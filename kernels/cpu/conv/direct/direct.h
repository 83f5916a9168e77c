// Convolution by direct sums. It takes every problem, and keeps the promises of math="strict".
#pragma once

#include "cpu/conv/operands.h"
#include "cpu/conv/window.h"

namespace ortgrad::cpu {

// The result is not empty. With `boxes`, which must not overlap, only those results are written.
void correlate_directly(Runtime& runtime, const ConvProblem& problem, Direction direction,
                        const CorrelateOperands& operands,
                        const std::vector<Tile>* boxes = nullptr);
// Neither dY nor dW is empty.
void weight_gradient_directly(Runtime& runtime, const ConvProblem& problem,
                              const WeightGradientOperands& operands);

}  // namespace ortgrad::cpu
