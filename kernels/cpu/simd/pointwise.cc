#include "cpu/pointwise_kernels.h"

namespace ortgrad::cpu::ORTGRAD_ISA {

extern const PointwiseKernels kPointwiseKernels;
const PointwiseKernels kPointwiseKernels{};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
