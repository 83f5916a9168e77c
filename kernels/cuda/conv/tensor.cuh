// How the kernels address a tensor that may have either layout, and read its packs.
#pragma once

#include "common.cuh"

// The elements in one access of 128 bits.
template <class T>
constexpr int kPackSize = 16 / sizeof(T);

// A tensor's strides, in elements. For a filter, `outer` steps through a group's output channels,
// and `cell` through its taps.
struct Strides {
  i64 outer, cell, group, channel;
};

// A pack is copied as four words, or the compiler would split it into single elements.
using Words = Pack<unsigned>;

template <class T>
DEVICE Words load_words(const T* from) {
  return *reinterpret_cast<const Words*>(from);
}

template <class T>
DEVICE void store_words(T* to, const Words& words) {
  *reinterpret_cast<Words*>(to) = words;
}

template <class T>
DEVICE Words rounded_words(const float (&values)[kPackSize<T>]) {
  Words words;
#pragma unroll
  for (int i = 0; i < 4; ++i) words.items[i] = rounded_word<T>(values, i);
  return words;
}

template <class T, int kWords>
DEVICE float element(const Pack<unsigned, kWords>& words, int e) {
  return element_of<T>(words.items, e);
}
