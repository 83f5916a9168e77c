// The hash of Noise, as opset/pointwise/noise.py defines it.
#pragma once

#include "cpu/ukernels/simd/vector.h"

namespace ortgrad::cpu {
namespace {

template <class Word>
ORTGRAD_INLINE Word mix(Word word) {
  word = (word ^ (word >> 16)) * 0x7feb352du;
  word = (word ^ (word >> 15)) * 0x846ca68bu;
  return word ^ (word >> 16);
}

ORTGRAD_INLINE uint32_t low_word(int64_t number) { return static_cast<uint32_t>(number); }
ORTGRAD_INLINE uint32_t high_word(int64_t number) { return static_cast<uint64_t>(number) >> 32; }

uint32_t absorb(uint32_t lane, const int64_t* key) {
  for (int i = 0; i < 3; ++i) lane = mix(mix(lane ^ low_word(key[i])) ^ high_word(key[i]));
  return lane;
}

void noise(const int64_t* key, int64_t first, int64_t count, float* to) {
  const Words inner =
      (Words)lane_numbers(LaneIndices{}) + (low_word(first) + absorb(0x9e3779b9, key));
  const uint32_t outer = high_word(first) + absorb(0x243f6a88, key);
  for_each_vector(count, [=](int64_t i, int64_t some) ORTGRAD_INLINE_LAMBDA {
    const Words bits = mix(mix(inner + low_word(i)) ^ outer) >> 8;
    store_some(to + i, __builtin_convertvector((Ints)bits, Floats) * 0x1p-24f, some);
  });
}

}  // namespace
}  // namespace ortgrad::cpu
