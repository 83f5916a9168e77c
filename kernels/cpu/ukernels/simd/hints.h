// Hints to the compiler and the cache for the multiply-add loops. None changes a result.
#pragma once

#include "cpu/ukernels/microkernels.h"
#include "cpu/ukernels/simd/vector.h"

namespace ortgrad::cpu {
namespace {

ORTGRAD_INLINE void prefetch_chunk(Chunk chunk) {
  ORTGRAD_UNROLL
  for (int i = 0; i < kChunkLines; ++i) __builtin_prefetch(chunk.first + i * chunk.step, 0, 2);
}

// Prefetches the next few chunks. More at once would delay the loads that the GEMM is waiting for.
ORTGRAD_INLINE void prefetch_some(PrefetchCursor& cursor) {
  if (cursor.next >= cursor.end) return;
  const Chunk* stop = cursor.next + cursor.each_segment;
  for (const Chunk* chunk = cursor.next; chunk != stop; ++chunk) prefetch_chunk(*chunk);
  cursor.next = stop;
}

// Hides from the compiler where a value came from. GCC would otherwise compute every address of a
// tile ahead of its loops, run out of registers, and spend more instructions on addresses than on
// multiply-adds.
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
