// Merges the partial sums of channel_sums.cu into one total for each channel, which is the gradient
// of a bias. One block handles one channel, whose partial sums are contiguous.
#include "channel_sums.cuh"

__global__ void __launch_bounds__(kThreads)
    finalize_totals(const float* __restrict__ partials, i64 parts, float* __restrict__ totals) {
  const Totals merged = merge_parts<GradientSums>(partials, parts);
  if (threadIdx.x == 0) totals[blockIdx.x] = merged.first;
}
