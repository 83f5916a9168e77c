#include "cpu/simd/channels.h"
#include "cpu/simd/row_sums.h"

namespace ortgrad::cpu::ORTGRAD_ISA {

extern const StreamingKernels kStreamingKernels;
const StreamingKernels kStreamingKernels{channel_sums, channel_map, sum_rows, sum_pairs};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
