#include "cpu/simd/channel_maps.h"
#include "cpu/simd/channel_sums.h"
#include "cpu/simd/maxima.h"
#include "cpu/simd/tap_sums.h"

namespace ortgrad::cpu::ORTGRAD_ISA {

extern const StreamingKernels kStreamingKernels;
const StreamingKernels kStreamingKernels{
    sum_planes,     sum_columns,  map_planes,    map_columns,   sum_cells,
    sum_long_cells, sum_shuffled, window_maxima, credit_maxima,
};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
