#pragma once

#include <initializer_list>

#include "cpu/ukernels/microkernels.h"
#include "problem/tensor.h"

namespace ortgrad::cpu {

// Whether to write `out` past the cache, which saves reading each line before it is overwritten.
// That pays once its next reader would no longer find it there. The pieces that are written must be
// whole cache lines, so `extents` lists the counts of elements that place them.
inline bool use_non_temporal_stores(const void* out, DType type, int64_t elements,
                                    std::initializer_list<int64_t> extents) {
  constexpr int64_t kLeastBytes = 8 << 20;
  const int64_t bytes = element_bytes(type);
  bool aligned = reinterpret_cast<uintptr_t>(out) % kLineBytes == 0;
  for (int64_t extent : extents) aligned &= extent * bytes % kLineBytes == 0;
  return aligned && elements * bytes >= kLeastBytes;
}

}  // namespace ortgrad::cpu
