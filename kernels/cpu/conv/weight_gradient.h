// The weight gradient as an implicit GEMM: rows are taps and input channels, columns are output
// channels, and the sum runs over pixels, in slices that are added up in a fixed order.
#pragma once

#include "cpu/conv/contraction.h"
#include "cpu/conv/operands.h"

namespace ortgrad::cpu {

// `contraction` is the forward one: X is its source and dY its result.
void weight_gradient(Runtime& runtime, const ConvProblem& problem, const Contraction& contraction,
                     const WeightGradientOperands& operands);

}  // namespace ortgrad::cpu
