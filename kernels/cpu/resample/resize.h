// Nearest and linear resize, and their gradients, on the CPU.
#pragma once

#include "cpu/runtime/runtime.h"
#include "problem/resize.h"

namespace ortgrad::cpu {

void resize(Runtime& runtime, const ResizeProblem& problem, const Tensor& x, const Tensor& y);
void resize_grad(Runtime& runtime, const ResizeProblem& problem, const Tensor& dy,
                 const Tensor& dx);

}  // namespace ortgrad::cpu
