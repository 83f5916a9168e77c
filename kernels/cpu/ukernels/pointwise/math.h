// Elementary functions of vectors. They treat zeros, subnormals, infinities and NaN as C's do.
// Errors are given in units in the last place (ULP), and hold with or without fused multiply-add.
#pragma once

#include "cpu/ukernels/simd/vector.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace ortgrad::cpu {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kNotANumber = __builtin_nanf("");
constexpr double kLn2 = 0.693147180559945309;
// ln 2 in two parts. The high part has few bits, so its product with any exponent is exact.
constexpr float kLn2High = 0x1.62ep-1f;
constexpr float kLn2Low = static_cast<float>(kLn2 - kLn2High);
// Beyond these, e^x rounds to zero or to infinity.
constexpr float kLeastExponent = -104, kMostExponent = 89;

ORTGRAD_INLINE Words sign_bit(Floats x) { return (Words)x & 0x80000000u; }
ORTGRAD_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }
ORTGRAD_INLINE Floats with_sign_of(Floats x, Floats size) {
  return (Floats)((Words)size | sign_bit(x));
}

// These two keep a NaN in `x`.
ORTGRAD_INLINE Floats at_most(Floats x, float limit) { return limit < x ? splat(limit) : x; }
ORTGRAD_INLINE Floats at_least(Floats x, float limit) { return limit > x ? splat(limit) : x; }

// These two give NaN if either operand is NaN. A true comparison is all ones, which is a NaN.
ORTGRAD_INLINE Floats minimum(Floats a, Floats b) {
  return (Floats)((Ints)(a < b ? a : b) | (a != a));
}
ORTGRAD_INLINE Floats maximum(Floats a, Floats b) {
  return (Floats)((Ints)(a > b ? a : b) | (a != a));
}

// Rounds to the nearest whole number, with ties to even. From 2^23 on every float is whole, so
// adding that does the rounding.
ORTGRAD_INLINE Floats nearest_whole(Floats x) {
  const Floats size = magnitude(x);
  return size < 0x1p23f ? with_sign_of(x, (size + 0x1p23f) - 0x1p23f) : x;
}

ORTGRAD_INLINE Floats round_down(Floats x) {
  const Floats nearest = nearest_whole(x);
  return nearest > x ? nearest - 1.0f : nearest;
}

ORTGRAD_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX__) && ORTGRAD_LANES == 8
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__) && ORTGRAD_LANES == 4
  return _mm_sqrt_ps(x);
#elif defined(ORTGRAD_NEON)
  return vsqrtq_f32(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Evaluates a polynomial by Horner's rule. The constant term comes first.
template <class... Rest>
ORTGRAD_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return first + x * polynomial(x, rest...);
  }
}

// A whole number, held both as a float and as an integer.
struct Exponent {
  Floats real;
  Ints whole;
};

// Returns the whole n for which n ln 2 is nearest to x.
ORTGRAD_INLINE Exponent binary_exponent(Floats x) {
  constexpr float kShift = 0x1.8p23f;  // Adding this leaves the rounded number in the low bits.
  const Floats shifted = x * static_cast<float>(1 / kLn2) + kShift;
  return {shifted - kShift, (Ints)((Words)shifted - (Words)splat(kShift))};
}

ORTGRAD_INLINE Floats power_of_two(Ints n) { return (Floats)(((Words)n + 127) << 23); }

// Returns x * 2^n. It multiplies in two halves, because the result may be a float when 2^n is not.
ORTGRAD_INLINE Floats scale(Floats x, Ints n) {
  return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// |x| = mantissa * 2^exponent, with the mantissa between √½ and √2. For 0, infinity and NaN the
// exponent is the logarithm itself.
struct Binary {
  Floats mantissa, exponent;
};

ORTGRAD_INLINE Binary decompose(Floats x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const Floats size = magnitude(x);
  const Ints subnormal = size < 0x1p-126f;
  const Words above = (Words)(subnormal ? size * 0x1p24f : size) - kRootHalf;
  const Floats exponent = __builtin_convertvector(((Ints)above >> 23) - (subnormal & 24), Floats);
  const Floats finite = size == 0.0f ? splat(-kInfinity) : exponent;
  return {(Floats)((above & 0x7fffff) + kRootHalf), size < kInfinity ? finite : size};
}

// The error is within 1 ULP. For the mantissa m, with f = m - 1 and s = f / (2 + f), it uses ln m =
// 2 artanh s and 2s = f - sf.
ORTGRAD_INLINE Floats logarithm(Floats x) {
  const Binary parts = decompose(x);
  const Floats f = parts.mantissa - 1.0f, s = f / (2.0f + f), z = s * s;
  const Floats series = z * polynomial(z, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const Floats result =
      parts.exponent * kLn2High + (f - (s * (f - series) - parts.exponent * kLn2Low));
  return x < 0.0f ? splat(kNotANumber) : result;
}

// Computes |x|^y as e^(y ln |x|), in float64 because the exponential magnifies the logarithm's
// error.
ORTGRAD_INLINE Floats positive_power(Floats x, Floats y) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const Binary parts = decompose(x);
  const Doubles m = __builtin_convertvector(parts.mantissa, Doubles);
  const Doubles s = (m - 1.0) / (m + 1.0), z = s * s;
  Doubles series = Doubles{} + 2.0 / 13;
  ORTGRAD_UNROLL
  for (int odd = 11; odd > 0; odd -= 2) series = 2.0 / odd + z * series;
  const Doubles log = __builtin_convertvector(parts.exponent, Doubles) * kLn2 + s * series;
  const Doubles t = __builtin_convertvector(y, Doubles) * log;

  const Floats rough = __builtin_convertvector(t, Floats);
  const Exponent n = binary_exponent(at_most(at_least(rough, kLeastExponent), kMostExponent));
  const Doubles r = t - __builtin_convertvector(n.real, Doubles) * kLn2;
  double coefficient = 1.0 / 40320;
  Doubles exp = Doubles{} + coefficient;
  ORTGRAD_UNROLL
  for (int k = 8; k > 0; --k) exp = (coefficient *= k) + r * exp;
  const Floats held = rough < kLeastExponent ? Floats{} : __builtin_convertvector(exp, Floats);
  return rough > kMostExponent ? splat(kInfinity) : scale(held, n.whole);
}

// The error is within 1 ULP, and the result is exact if a float can hold it.
ORTGRAD_INLINE Floats power(Floats x, Floats y) {
  const Ints whole = nearest_whole(y) == y, odd = whole & (nearest_whole(0.5f * y) != 0.5f * y);
  const Floats result = (Floats)((Words)positive_power(x, y) | (sign_bit(x) & (Words)odd));
  const Ints undefined = (x < 0.0f) & (x > -kInfinity) & ~whole;
  const Ints one = (y == 0.0f) | (x == 1.0f) | ((x == -1.0f) & (magnitude(y) == kInfinity));
  return one ? splat(1) : (Floats)((Ints)result | undefined);
}

}  // namespace
}  // namespace ortgrad::cpu
