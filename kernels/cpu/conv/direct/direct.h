// Direct convolution. It takes every problem, and keeps the promises of math="strict".
#pragma once

#include "cpu/conv/operands.h"
#include "cpu/conv/window.h"

namespace ortgrad::cpu {

// The result must not be empty. If `boxes` are given, only those results are written, and they must
// not overlap. The activation is then left to the caller.
void correlate_directly(Runtime& runtime, const ConvProblem& problem, Direction direction,
                        const CorrelateOperands& operands,
                        const std::vector<Tile>* boxes = nullptr);
// Neither dY nor dW is empty.
void weight_gradient_directly(Runtime& runtime, const ConvProblem& problem,
                              const WeightGradientOperands& operands);

}  // namespace ortgrad::cpu
