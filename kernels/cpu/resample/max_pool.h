// Max pooling and its gradient on the CPU.
#pragma once

#include "cpu/runtime/blocks.h"
#include "cpu/runtime/runtime.h"
#include "problem/pool.h"

namespace ortgrad::cpu {

// Returns the outputs whose windows span at least one of these inputs.
Range windows_over(const PoolAxis& axis, Range inputs);

// No tensor may be empty.
void max_pool(Runtime& runtime, const PoolProblem& problem, const Tensor& x, const Tensor& y);
void max_pool_grad(Runtime& runtime, const PoolProblem& problem, const Tensor& dy, const Tensor& x,
                   const Tensor& dx);

}  // namespace ortgrad::cpu
