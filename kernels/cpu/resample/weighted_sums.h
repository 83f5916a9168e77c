// The kernel behind average pooling, linear resize and their gradients, and that of nearest resize.
#pragma once

#include "cpu/resample/taps.h"
#include "cpu/runtime/runtime.h"

namespace ortgrad::cpu {

// Applies one map to each axis of `source`, in float32. Neither tensor may be empty.
void weighted_sums(Runtime& runtime, std::vector<Taps> axes, const Tensor& source,
                   const Tensor& out);

}  // namespace ortgrad::cpu
