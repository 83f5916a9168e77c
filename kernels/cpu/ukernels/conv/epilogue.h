// Applies a convolution's epilogue to a vector of sums: the bias, the residual and the clamp.
#pragma once

#include "cpu/ukernels/microkernels.h"
#include "cpu/ukernels/simd/vector.h"

namespace ortgrad::cpu {
namespace {

template <class T>
Floats gather(const T* from, int64_t step, int64_t count) {
  T gathered[kLanes];
  ORTGRAD_UNROLL
  for (int i = 0; i < kLanes; ++i) gathered[i] = i < count ? from[i * step] : T{};
  return load(gathered);
}

// Adds the bias of the `count` columns from `column` on.
ORTGRAD_INLINE Floats add_bias(const Epilogue& epilogue, Floats sums, int64_t column,
                               int64_t count) {
  if (!epilogue.bias) return sums;
  if (epilogue.bias_step == 1) return sums + load(epilogue.bias + column);
  return sums + gather(epilogue.bias + column * epilogue.bias_step, epilogue.bias_step, count);
}

ORTGRAD_INLINE Floats clamped(const Epilogue& epilogue, Floats values) {
  const Floats lowest = splat(epilogue.lowest), highest = splat(epilogue.highest);
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, highest, _mm512_maskz_max_ps(0xffff, lowest, values));
#elif defined(__AVX2__)
  return _mm256_min_ps(highest, _mm256_max_ps(lowest, values));  // GCC would compare and blend.
#else
  values = lowest > values ? lowest : values;
  return highest < values ? highest : values;
#endif
}

// Adds the residual to `count` values that already have their bias, clamps them, and stores them at
// `to + offset`.
template <class T>
ORTGRAD_INLINE void store_some_with_epilogue(const Epilogue& epilogue, Floats values, T* to,
                                             int64_t offset, int64_t count) {
  if (epilogue.residual)
    values += load_some(static_cast<const T*>(epilogue.residual) + offset, count);
  store_some(to + offset, clamped(epilogue, values), count);
}

}  // namespace
}  // namespace ortgrad::cpu
