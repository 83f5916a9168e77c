// A convolution's epilogue, on a vector of sums.
#pragma once

#include "cpu/microkernels.h"
#include "cpu/simd/vector.h"

namespace ortgrad::cpu {
namespace {

template <class T>
Floats gather(const T* from, int64_t step, int64_t count) {
  T gathered[kLanes];
  ORTGRAD_UNROLL
  for (int i = 0; i < kLanes; ++i) gathered[i] = i < count ? from[i * step] : T{};
  return load(gathered);
}

// The bias of the `count` columns from `column` on.
ORTGRAD_INLINE Floats add_bias(const Finish& finish, Floats sums, int64_t column, int64_t count) {
  if (!finish.bias) return sums;
  if (finish.bias_step == 1) return sums + load(finish.bias + column);
  return sums + gather(finish.bias + column * finish.bias_step, finish.bias_step, count);
}

ORTGRAD_INLINE Floats clamped(const Finish& finish, Floats values) {
  const Floats lowest = splat(finish.lowest), highest = splat(finish.highest);
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, highest, _mm512_maskz_max_ps(0xffff, lowest, values));
#elif defined(__AVX2__)
  return _mm256_min_ps(highest, _mm256_max_ps(lowest, values));  // GCC would compare and blend.
#else
  values = lowest > values ? lowest : values;
  return highest < values ? highest : values;
#endif
}

// All that follows the bias, for `count` neighbours at `offset` in the matrix that `to` starts.
template <class T>
ORTGRAD_INLINE void finish_some(const Finish& finish, Floats values, T* to, int64_t offset,
                                int64_t count) {
  if (finish.addend) values += load_some(static_cast<const T*>(finish.addend) + offset, count);
  store_some(to + offset, clamped(finish, values), count);
}

}  // namespace
}  // namespace ortgrad::cpu
