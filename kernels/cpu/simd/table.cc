// Compiled once for each instruction set; CMakeLists.txt gives the name and the tile sizes.
#include "cpu/simd/copy.h"
#include "cpu/simd/planes.h"
#include "cpu/simd/product.h"

#define ORTGRAD_QUOTE(word) #word
#define ORTGRAD_NAME(isa) ORTGRAD_QUOTE(isa)

namespace ortgrad::cpu::ORTGRAD_ISA {

extern const PointwiseKernels kPointwiseKernels;
extern const StreamingKernels kStreamingKernels;
extern const WinogradKernels kWinogradKernels;

extern const Microkernels kMicrokernels;
const Microkernels kMicrokernels{
    ORTGRAD_NAME(ORTGRAD_ISA),
    kLanes,
    kLanes * kTileVectors,
    kTileRows,
    load_matrix,
    store_matrix,
    finish_matrix,
    round_values,
    multiply,
    multiply_lanes,
    multiply_dots,
    correlate_planes,
    sum_planes,
    kPointwiseKernels,
    kStreamingKernels,
    kWinogradKernels,
};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
