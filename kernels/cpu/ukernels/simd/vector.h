// Vectors of floats, and their exact conversion from and rounding to the three element types. The
// microkernels all have internal linkage and call no library template, so the linker can never use
// one instruction set's code in place of another's.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "problem/dtype.h"

#if defined(__F16C__)
#include <immintrin.h>
#elif defined(ORTGRAD_NEON)
#include <arm_neon.h>
#endif

#define ORTGRAD_INLINE inline __attribute__((always_inline))
#define ORTGRAD_INLINE_LAMBDA __attribute__((always_inline))
#define ORTGRAD_UNROLL _Pragma("GCC unroll 16")

namespace ortgrad::cpu {
namespace {

constexpr int kLanes = ORTGRAD_LANES;
using LaneIndices = std::make_integer_sequence<int, kLanes>;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

ORTGRAD_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class Vector>
ORTGRAD_INLINE Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
ORTGRAD_INLINE void write(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Broadcasts a value. Subtracting zero changes nothing, not even the sign of a zero, so the
// compiler drops it. It could not drop an addition.
ORTGRAD_INLINE Floats splat(float value) { return value - Floats{}; }

// Picks lanes from the concatenation of a and b.
template <int... kPicks>
ORTGRAD_INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPicks...);
#else
  return __builtin_shuffle(a, b, Ints{kPicks...});
#endif
}

template <int... kLane>
ORTGRAD_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

ORTGRAD_INLINE Words widen_bits(Halves halves) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);  // GCC splits the generic form in two.
#else
  return __builtin_convertvector(halves, Words);
#endif
}

ORTGRAD_INLINE Halves narrow_bits(Words words) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)words);
#elif defined(__AVX2__)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                  _mm256_extracti128_si256((__m256i)words, 1));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

ORTGRAD_INLINE Floats load(const float* from) { return read<Floats>(from); }
ORTGRAD_INLINE void store(float* to, Floats values) { write(to, values); }

ORTGRAD_INLINE Floats load(const BFloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The load fills both halves of the vector for free, and then one shuffle does the rest.
  constexpr uint32_t kFirst = 0x01008080, kNext = 0x02020000;
  const Words picks = kFirst + (Words)lane_numbers(LaneIndices{}) * kNext;
  return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)),
                                     (__m256i)picks);
#else
  return (Floats)(widen_bits(read<Halves>(from)) << 16);
#endif
}

ORTGRAD_INLINE void store(BFloat16* to, Floats values) {
  const Words bits = (Words)values;
  const Words nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  const Words quiet_nan = bits | 0x400000;  // Rounding could carry a NaN into infinity.
  write(to, narrow_bits((values == values ? nearest_even : quiet_nan) >> 16));
}

#if defined(__AVX512F__)
// These use the zero-masking intrinsics, because GCC 12 warns about its own unmasked ones.
ORTGRAD_INLINE Floats load(const Float16* from) {
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
}
ORTGRAD_INLINE void store(Float16* to, Floats values) {
  write(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__F16C__)
ORTGRAD_INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
ORTGRAD_INLINE void store(Float16* to, Floats values) {
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(ORTGRAD_NEON)
ORTGRAD_INLINE Floats load(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
ORTGRAD_INLINE void store(Float16* to, Floats values) { write(to, vcvt_f16_f32(values)); }
#else
constexpr uint32_t kExponentGap = (127 - 15) << 23;  // The difference of the two exponent biases.

ORTGRAD_INLINE Floats load(const Float16* from) {
  const Words bits = widen_bits(read<Halves>(from));
  const Ints magnitude = (Ints)(bits & 0x7fff);
  const Words normal = ((Words)magnitude << 13) + kExponentGap;
  const Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return (Floats)((magnitude < 0x7c00 ? finite : normal + kExponentGap) | (bits & 0x8000) << 16);
}

ORTGRAD_INLINE void store(Float16* to, Floats values) {
  const Words bits = (Words)values & 0x7fffffff;
  const Floats magnitude = (Floats)bits;
  const Words normal = (bits - kExponentGap + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats near one half are 2^-24 apart, like subnormal halves, so the addition rounds for us.
  const Words subnormal = (Words)(magnitude + 0.5f) - (Words)splat(0.5f);
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words special = values == values ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words sign = ((Words)values >> 16) & 0x8000;
  write(to, narrow_bits((magnitude < 0x1p16f ? finite : special) | sign));
}
#endif

// Copy the first `count` elements, fewer than a vector, to or from an array of a whole one.
#if defined(__AVX512BW__)
template <class T>
ORTGRAD_INLINE void read_some(const T* from, int64_t count, T (&staged)[kLanes]) {
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) write(staged, _mm512_maskz_loadu_ps(lanes, from));
  if constexpr (sizeof(T) == 2) write(staged, _mm256_maskz_loadu_epi16(lanes, from));
}

template <class T>
ORTGRAD_INLINE void write_some(T* to, int64_t count, const T (&staged)[kLanes]) {
  const __mmask16 lanes = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, lanes, read<__m512>(staged));
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, lanes, read<__m256i>(staged));
}
#else
template <class T>
ORTGRAD_INLINE void read_some(const T* from, int64_t count, T (&staged)[kLanes]) {
  std::memcpy(staged, from, count * sizeof(T));
}

template <class T>
ORTGRAD_INLINE void write_some(T* to, int64_t count, const T (&staged)[kLanes]) {
  ORTGRAD_UNROLL
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) to[lane] = staged[lane];
  }
}
#endif

// Reads exactly `count` elements, and leaves the other lanes zero.
template <class T>
ORTGRAD_INLINE Floats load_some(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T staged[kLanes] = {};
  read_some(from, count, staged);
  return load(staged);
}

// Does the same, but is faster when a whole vector lies before `end`.
template <class T>
ORTGRAD_INLINE Floats load_some(const T* from, int64_t count, const T* end) {
  if (count >= kLanes || end - from < kLanes) return load_some(from, count);
  return lane_numbers(LaneIndices{}) < static_cast<int32_t>(count) ? load(from) : Floats{};
}

template <class T>
ORTGRAD_INLINE void store_some(T* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  T staged[kLanes];
  store(staged, values);
  write_some(to, count, staged);
}

// Calls `body(first, count)` for each vector of a row. `count` is a constant for the whole ones.
template <class Body>
ORTGRAD_INLINE void for_each_vector(int64_t length, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= length; first += kLanes) body(first, kLanes);
  if (first < length) body(first, length - first);
}

// Calls `body` with a value of the C++ type that stands for `type`.
template <class Body>
ORTGRAD_INLINE auto with_type(DType type, Body body) {
  if (type == DType::kBFloat16) return body(BFloat16{});
  if (type == DType::kFloat16) return body(Float16{});
  return body(float{});
}

}  // namespace
}  // namespace ortgrad::cpu
