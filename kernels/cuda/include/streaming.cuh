// What the memory-bound kernels share: 128-bit vectors with ragged edges, and 64-bit division.
#pragma once

#include "common.cuh"

// streaming.py has the same two constants.
constexpr int kThreads = 256;  // The most threads in a block.
constexpr int kLoads = 4;      // The vectors that a thread loads before it uses the first.

template <class T>
constexpr int kWidth = 16 / sizeof(T);
template <class T>
constexpr unsigned kWhole = (1u << kWidth<T>)-1;

// A Divisor for numbers below 2^63.
struct WideDivisor {
  i64 value;
  u64 multiplier;
  unsigned shift;

  // Returns the remainder, and leaves the quotient in `n`.
  DEVICE i64 split(i64& n) const {
    const i64 quotient = (__umul64hi(n, multiplier) + n) >> shift;
    const i64 remainder = n - quotient * value;
    n = quotient;
    return remainder;
  }
};

DEVICE i64 thread_in_grid() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE unsigned bits_of(float value) { return __float_as_uint(value); }
DEVICE unsigned bits_of(bf16 value) { return value.bits; }
DEVICE unsigned bits_of(f16 value) { return value.bits; }

// Holds 128 bits of T. They are kept as words, so that 16-bit elements stay two to a register until
// they are used.
template <class T>
struct alignas(16) Vector {
  static constexpr int kPerWord = kWidth<T> / 4;
  unsigned words[4];

  static DEVICE Vector rounded(const float (&values)[kWidth<T>]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) vector.words[i] = rounded_word<T>(values, i);
    return vector;
  }

  DEVICE T item(int i) const {
    if constexpr (kSame<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return T{static_cast<unsigned short>(words[i / 2] >> i % 2 * 16)};
    }
  }

  DEVICE float operator[](int i) const { return element_of<T>(words, i); }

  // Sets element i, which must still be zero.
  DEVICE void fill(int i, T value) { words[i / kPerWord] |= bits_of(value) << i % kPerWord * 16; }

  DEVICE void clear(int i) {
    words[i / kPerWord] &= kPerWord == 1 ? 0 : i % 2 ? 0xffffu : 0xffff0000u;
  }
};

template <class T>
DEVICE Vector<T> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T>*>(from);
}

// Stores a vector at element `at`. It indexes by vectors, because with `data + at` NVRTC can lose
// track of the alignment and store four separate words.
template <class T>
DEVICE void store_vector(T* data, i64 at, const Vector<T>& vector) {
  reinterpret_cast<Vector<T>*>(data)[static_cast<u64>(at) / kWidth<T>] = vector;
}

// Locates a vector in a tensor: its offset, which is a multiple of its width, and a bit for each
// element that is valid.
struct Spot {
  i64 at;
  unsigned mask;

  DEVICE bool has(int i) const { return mask >> i & 1; }
};

// The mask of a vector's first `count` elements, for any count.
template <class T>
DEVICE unsigned first_elements(i64 count) {
  return count >= kWidth<T> ? kWhole<T> : count > 0 ? (1u << static_cast<int>(count)) - 1 : 0;
}

// Loads and stores vectors in the tensors of a launch, which all have `size` elements. Past
// `vectored` they are accessed by the element: that covers a last partial vector, or everything if
// a tensor is misaligned.
struct Extent {
  i64 size, vectored;

  template <class T>
  DEVICE Spot spot(i64 at) const {
    return {at, first_elements<T>(size - at)};
  }

  // Loads kCount vectors. They share one branch, so that all the loads are in flight together.
  template <class T, int kCount>
  DEVICE void load(const T* data, const Spot (&spots)[kCount], Vector<T> (&vectors)[kCount]) const {
    bool whole = true;
#pragma unroll
    for (int k = 0; k < kCount; ++k) whole &= !spots[k].mask || spots[k].at < vectored;
    if (whole) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        vectors[k] = spots[k].mask ? load_vector(data + spots[k].at) : Vector<T>{};
      }
      return;
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      vectors[k] = {};
#pragma unroll
      for (int i = 0; i < kWidth<T>; ++i) {
        if (spots[k].has(i)) vectors[k].fill(i, data[spots[k].at + i]);
      }
    }
  }

  template <class T>
  DEVICE void store(T* data, Spot spot, const Vector<T>& vector) const {
    if (spot.mask == kWhole<T> && spot.at < vectored) return store_vector(data, spot.at, vector);
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) {
      if (spot.has(i)) data[spot.at + i] = vector.item(i);
    }
  }
};
