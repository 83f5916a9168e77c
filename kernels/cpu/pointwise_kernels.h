// The contract of the inner loops of pointwise programs. Plain data only, as in microkernels.h.
#pragma once

#include "cpu/microkernels.h"

namespace ortgrad::cpu {

struct PointwiseKernels {};

}  // namespace ortgrad::cpu
