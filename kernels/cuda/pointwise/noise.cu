// The Noise operator: uniform random numbers from a counter-based hash of the key, the stream and
// the element's index, as opset/pointwise/noise.py defines it.
#include "axes.cuh"

DEVICE unsigned mix(unsigned word) {
  word = (word ^ word >> 16) * 0x7feb352du;
  word = (word ^ word >> 15) * 0x846ca68bu;
  return word ^ word >> 16;
}

DEVICE unsigned absorb(unsigned lane, u64 number) { return mix(mix(lane ^ number) ^ number >> 32); }

// The key is passed by value, so that a new training step needs no upload.
__global__ void __launch_bounds__(kThreads)
    fill_noise(Extent extent, Array<i64, 2> key, i64 stream, float* __restrict__ y) {
  const auto lane = [&](unsigned start) {
    return absorb(absorb(absorb(start, key[0]), key[1]), stream);
  };
  const unsigned inner = lane(0x9e3779b9u), outer = lane(0x243f6a88u);
#pragma unroll
  for (int turn = 0; turn < kLoads; ++turn) {
    const i64 at = item_of_thread<i64, kLoads>(turn) * kWidth<float>;
    float values[kWidth<float>];
#pragma unroll
    for (int i = 0; i < kWidth<float>; ++i) {
      const unsigned low = at + i, high = at >> 32;
      values[i] = (mix(mix(low + inner) ^ (high + outer)) >> 8) * 0x1p-24f;
    }
    extent.store(y, extent.spot<float>(at), Vector<float>::rounded(values));
  }
}
