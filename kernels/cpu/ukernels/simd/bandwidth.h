// Software prefetching and non-temporal stores, the two ways in which the microkernels get more
// bandwidth from memory.
#pragma once

#include "cpu/ukernels/microkernels.h"
#include "cpu/ukernels/simd/strip.h"

namespace ortgrad::cpu {
namespace {

// How many elements ahead to prefetch. The hardware prefetcher is not enough: it stops at every
// page, and cannot predict the jump between rows.
template <class T>
constexpr int64_t kPrefetchDistance = 2048 / sizeof(T);

enum class Cache { kSecond = 2, kFirst = 3 };

// Prefetches `kCount` elements. They may lie outside the tensor, as a prefetch never faults.
template <int kCount, Cache kInto = Cache::kFirst, class T>
ORTGRAD_INLINE void prefetch(const T* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset * sizeof(T);
  ORTGRAD_UNROLL
  for (size_t byte = 0; byte < kCount * sizeof(T); byte += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, static_cast<int>(kInto));
  }
}

// Writes a vector with a non-temporal store where there is one. `to` must be aligned to its size.
template <class Vector>
ORTGRAD_INLINE void write_non_temporal(void* to, Vector vector) {
#if defined(__AVX512F__)
  if constexpr (sizeof vector == 64) {
    return _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)vector);
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof vector == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)vector);
  }
  if constexpr (sizeof vector == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)vector);
  }
#endif
  write(to, vector);
}

// Stores results, with non-temporal stores if asked. The caller must then write whole cache lines
// one after another, because a line that is flushed in parts is very slow.
class Writer {
 public:
  explicit Writer(bool non_temporal) : non_temporal_(non_temporal) {}
  Writer(const Writer&) = delete;
  ORTGRAD_INLINE ~Writer() {
#if defined(__AVX2__)
    if (non_temporal_) _mm_sfence();  // Nothing else makes these stores visible to other threads.
#endif
  }

  bool non_temporal() const { return non_temporal_; }

  template <class T>
  ORTGRAD_INLINE void put(T* to, Strip values, int64_t count = kStrip) const {
    if (!non_temporal_ || count < kStrip) return store_strip(to, values, count);
    T staged[kStrip];
    store_strip(static_cast<T*>(staged), values);
    ORTGRAD_UNROLL
    for (int i = 0; i < kStrip; i += sizeof(Words) / sizeof(T)) {
      write_non_temporal(to + i, read<Words>(staged + i));
    }
  }

  template <class T>
  ORTGRAD_INLINE void put(T* to, Floats values, int64_t count) const {
    if (!non_temporal_ || count < kLanes) return store_some(to, values, count);
    if constexpr (sizeof(T) == sizeof(float)) {
      write_non_temporal(to, values);
    } else {
      T staged[kLanes];
      store(staged, values);
      write_non_temporal(to, read<Halves>(staged));
    }
  }

 private:
  const bool non_temporal_;
};

}  // namespace
}  // namespace ortgrad::cpu
