// The table of microkernels. It is compiled once for each instruction set, and CMakeLists.txt gives
// the set's name, MR and NR.
#include "cpu/ukernels/conv/igemm.h"
#include "cpu/ukernels/conv/packing.h"
#include "cpu/ukernels/conv/planes.h"

#define ORTGRAD_QUOTE(word) #word
#define ORTGRAD_NAME(isa) ORTGRAD_QUOTE(isa)

namespace ortgrad::cpu::ORTGRAD_ISA {

extern const DepthwiseKernels kDepthwiseKernels;
extern const PointwiseKernels kPointwiseKernels;
extern const StreamingKernels kStreamingKernels;
extern const WinogradKernels kWinogradKernels;

extern const Microkernels kMicrokernels;
const Microkernels kMicrokernels{
    ORTGRAD_NAME(ORTGRAD_ISA),
    kLanes,
    kLanes * kNrVectors,
    kMr,
    load_matrix,
    store_matrix,
    store_matrix_with_epilogue,
    round_values,
    igemm,
    igemm_depthwise,
    igemm_dots,
    correlate_planes,
    sum_planes,
    kPointwiseKernels,
    kStreamingKernels,
    kWinogradKernels,
    kDepthwiseKernels,
};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
