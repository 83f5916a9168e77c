// Barriers that keep the compiler from rearranging an inner loop for the worse.
#pragma once

#include "cpu/simd/vector.h"

namespace ortgrad::cpu {
namespace {

// Hides where a value came from. GCC would otherwise compute every address of a tile ahead of its
// loops, run out of registers, and spend more instructions on them than on the products.
template <class T>
ORTGRAD_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps the compiler from loading a vector again for each instruction that uses it.
ORTGRAD_INLINE Floats in_register(Floats values) {
#if (defined(__AVX2__) && ORTGRAD_LANES == 8) || defined(__AVX512F__)
  asm("" : "+v"(values));
#endif
  return values;
}

}  // namespace
}  // namespace ortgrad::cpu
