// The contract of the inner loops of Winograd convolution. Plain data only, as in microkernels.h.
#pragma once

#include "cpu/microkernels.h"

namespace ortgrad::cpu {

struct WinogradKernels {};

}  // namespace ortgrad::cpu
