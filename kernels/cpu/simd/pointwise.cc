#include "cpu/simd/pointwise_blocks.h"
#include "cpu/simd/pointwise_noise.h"
#include "cpu/simd/pointwise_operations.h"

namespace ortgrad::cpu::ORTGRAD_ISA {

extern const PointwiseKernels kPointwiseKernels;
const PointwiseKernels kPointwiseKernels{
    operation, widen, narrow, repeat, fold<Sum>, fold<Maximum>, noise,
};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
