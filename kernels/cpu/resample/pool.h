// Max and average pooling, and their gradients, on the CPU.
#pragma once

#include "cpu/runtime/runtime.h"
#include "problem/pool.h"

namespace ortgrad::cpu {

void pool(Runtime& runtime, const PoolProblem& problem, const Tensor& x, const Tensor& y);
void pool_grad(Runtime& runtime, const PoolProblem& problem, const Tensor& dy, const Tensor& x,
               const Tensor& dx);

}  // namespace ortgrad::cpu
