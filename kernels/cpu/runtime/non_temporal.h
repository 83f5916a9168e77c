// Decides when an output is written with non-temporal stores.
#pragma once

#include <initializer_list>

#include "cpu/ukernels/microkernels.h"
#include "problem/tensor.h"

namespace ortgrad::cpu {

// Whether to write `out` with non-temporal stores, which save reading each cache line before it is
// overwritten. That pays once the tensor is too large for its next reader to find it in the cache.
// Every piece written must be whole cache lines, so `extents` lists the offsets, strides and
// lengths of the pieces, in elements.
inline bool use_non_temporal_stores(const void* out, DType type, int64_t elements,
                                    std::initializer_list<int64_t> extents) {
  constexpr int64_t kLeastBytes = 8 << 20;
  const int64_t bytes = element_bytes(type);
  bool aligned = reinterpret_cast<uintptr_t>(out) % kLineBytes == 0;
  for (int64_t extent : extents) aligned &= extent * bytes % kLineBytes == 0;
  return aligned && elements * bytes >= kLeastBytes;
}

}  // namespace ortgrad::cpu
