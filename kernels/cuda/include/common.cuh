// Element types, 128-bit accesses and division, for every kernel. No CUDA header is needed.
#pragma once

#include <ptx.cuh>

#define DEVICE __device__ __forceinline__

using i64 = long long;
using u64 = unsigned long long;

struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// A fixed-size array. It is the type of a NumPy array among the fields of a Struct in plan.py.
template <class T, int kCount>
struct Array {
  T items[kCount];

  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE const T& operator[](int i) const { return items[i]; }
};

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(static_cast<unsigned>(value.bits) << 16); }
DEVICE float widen(f16 value) { return ptx::widen_f16(value.bits); }

// Rounds two floats to 16-bit elements, and packs them into one word.
template <class T>
DEVICE unsigned pack_pair(float low, float high) {
  return kSame<T, bf16> ? ptx::pack_bf16(low, high) : ptx::pack_f16(low, high);
}

template <class T>
DEVICE T narrow(float value) {
  if constexpr (kSame<T, float>) {
    return value;
  } else {
    return T{static_cast<unsigned short>(pack_pair<T>(value, 0))};
  }
}

// Returns element i of the words that hold a run of T.
template <class T>
DEVICE float element_of(const unsigned* words, int i) {
  if constexpr (kSame<T, float>) return __uint_as_float(words[i]);
  const unsigned word = words[i / 2];
  // Either half of a word of bf16 takes one instruction.
  if constexpr (kSame<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
  return ptx::widen_f16(static_cast<unsigned short>(i % 2 ? word >> 16 : word));
}

// Returns word i of a run of values that are rounded to T.
template <class T>
DEVICE unsigned rounded_word(const float* values, int i) {
  if constexpr (kSame<T, float>) return __float_as_uint(values[i]);
  return pack_pair<T>(values[2 * i], values[2 * i + 1]);
}

// kCount elements that are read or written in one access, of at most 128 bits.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(kCount * sizeof(T)) Pack {
  T items[kCount];
};

// Divides numbers below 2^31 by a multiply-high and a shift. `divisor` in plan.py fills it in.
struct Divisor {
  unsigned value, multiplier, shift;

  DEVICE unsigned divide(unsigned n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  // Returns the remainder, and leaves the quotient in `n`.
  DEVICE unsigned split(unsigned& n) const {
    const unsigned quotient = divide(n), remainder = n - quotient * value;
    n = quotient;
    return remainder;
  }
};
