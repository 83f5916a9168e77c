// Hints to the compiler and the cache for the multiply-add loops. None changes a result.
#pragma once

#include "cpu/microkernels.h"
#include "cpu/simd/vector.h"

namespace ortgrad::cpu {
namespace {

ORTGRAD_INLINE void fetch(Chunk chunk) {
  ORTGRAD_UNROLL
  for (int i = 0; i < kChunkLines; ++i) __builtin_prefetch(chunk.first + i * chunk.step, 0, 2);
}

// A few lines at a time, so that they never crowd out the loads that the products wait for.
ORTGRAD_INLINE void fetch_some(Fetches& fetches) {
  if (fetches.next >= fetches.end) return;
  const Chunk* stop = fetches.next + fetches.each_segment;
  for (const Chunk* chunk = fetches.next; chunk != stop; ++chunk) fetch(*chunk);
  fetches.next = stop;
}

// Hides where a value came from. GCC would otherwise compute every address of a tile ahead of its
// loops, run out of registers, and spend more instructions on them than on the products.
template <class T>
ORTGRAD_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps the compiler from loading a vector again for each instruction that uses it.
ORTGRAD_INLINE Floats in_register(Floats values) {
#if defined(__AVX2__)
  asm("" : "+v"(values));
#endif
  return values;
}

}  // namespace
}  // namespace ortgrad::cpu
