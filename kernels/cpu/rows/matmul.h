// A batch of float32 matrix products, Y = alpha · A · B, on strided views.
#pragma once

#include "cpu/runtime/runtime.h"
#include "problem/matmul.h"

namespace ortgrad::cpu {

void batched_matmul(Runtime& runtime, MatMulProblem problem, float alpha, Tensor a, Tensor b,
                    const Tensor& y);

}  // namespace ortgrad::cpu
