// The forward convolution and the data gradient, as one implicit GEMM: rows are the pixels of a
// tile, columns are result channels, and the sum runs over taps and source channels.
#pragma once

#include "cpu/conv/contraction.h"
#include "cpu/conv/operands.h"

namespace ortgrad::cpu {

void correlate(Runtime& runtime, const ConvProblem& problem, Direction direction,
               const Contraction& contraction, const CorrelateOperands& operands);

}  // namespace ortgrad::cpu
