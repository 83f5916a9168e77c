// The sums of a nearest gradient: whole rows at a time, in a fixed order.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/streaming_kernels.h"

namespace ortgrad::cpu {
namespace {

template <class T, class Out>
void sum_rows_as(const RowSum sum) {
  constexpr int64_t kRun = 256;  // Summing in runs keeps a long sum from stalling.
  for_each_vector(sum.length, [&](int64_t i, int64_t count) ORTGRAD_INLINE_LAMBDA {
    Floats total{}, run{};
    int64_t terms = 0;
    for (int64_t row = 0; row < sum.row_count; ++row) {
      const T* from = static_cast<const T*>(sum.source) + sum.rows[row] + i;
      for (int64_t left = sum.repeats; left > 0; --left, from += sum.length) {
        run += load_some(from, count);
        if (++terms % kRun == 0) {
          total += run;
          run = Floats{};
        }
      }
    }
    store_some(static_cast<Out*>(sum.out) + i, total + run, count);
  });
}

// The output is either of the source's type or float32.
void sum_rows(const RowSum& sum) {
  with_type(sum.type, [&](auto element) {
    using T = decltype(element);
    (sum.out_type == sum.type ? sum_rows_as<T, T> : sum_rows_as<T, float>)(sum);
  });
}

template <int... kLane>
ORTGRAD_INLINE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(2 * kLane)...>(a, b) + shuffle<(2 * kLane + 1)...>(a, b);
}

void sum_pairs(const float* values, int64_t pairs, DType type, void* out) {
  with_type(type, [&](auto element) {
    for_each_vector(pairs, [&](int64_t i, int64_t count) ORTGRAD_INLINE_LAMBDA {
      const Floats low = load_some(values + 2 * i, 2 * count);
      const Floats high =
          2 * count > kLanes ? load_some(values + 2 * i + kLanes, 2 * count - kLanes) : Floats{};
      store_some(static_cast<decltype(element)*>(out) + i, add_neighbours(low, high, LaneIndices{}),
                 count);
    });
  });
}

}  // namespace
}  // namespace ortgrad::cpu
