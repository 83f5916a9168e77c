// The split-K reduction: it adds up the slices of a weight gradient, in an order that depends only
// on their number.
#include "common.cuh"

// Slices are KRSC. The strides give a tap's and a channel's place in one filter of dW.
struct Slices {
  unsigned count, size;
  Divisor taps, channels;
  unsigned tap_stride, channel_stride;
};

// This is fast because the block's rows of threads divide the slices among them, so even a small dW
// keeps many loads in flight.
__global__ void sum_slices(const float* __restrict__ partial, float* __restrict__ dw,
                           const __grid_constant__ Slices slices) {
  float* sums = reinterpret_cast<float*>(ptx::shared_memory()) + threadIdx.x;
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  if (index < slices.size) {
#pragma unroll 4
    for (unsigned slice = threadIdx.y; slice < slices.count; slice += blockDim.y) {
      sum += partial[static_cast<i64>(slice) * slices.size + index];
    }
  }
  sums[threadIdx.y * blockDim.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || index >= slices.size) return;
  for (unsigned row = 1; row < blockDim.y; ++row) sum += sums[row * blockDim.x];
  const unsigned channel = slices.channels.split(index), tap = slices.taps.split(index);
  const unsigned filter_size = slices.taps.value * slices.channels.value;
  dw[index * filter_size + tap * slices.tap_stride + channel * slices.channel_stride] = sum;
}
