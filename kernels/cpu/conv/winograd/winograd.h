// Convolution by Winograd's minimal filtering, for math="fast". It transforms tiles of the data and
// the filter, multiplies them in one GEMM for each interpolation point, and transforms the result
// back. It is fast because that takes several times fewer multiplications than direct sums.
#pragma once

#include "cpu/conv/operands.h"
#include "cpu/conv/winograd/plan.h"

namespace ortgrad::cpu::winograd {

void correlate(Runtime& runtime, const ConvProblem& problem, Direction direction, const Plan& plan,
               const CorrelateOperands& operands);
void weight_gradient(Runtime& runtime, const ConvProblem& problem, const Plan& plan,
                     const WeightGradientOperands& operands);

}  // namespace ortgrad::cpu::winograd
