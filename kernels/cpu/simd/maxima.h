// Max pooling and its gradient, with channels in the lanes.
#pragma once

#include "cpu/simd/strip.h"
#include "cpu/streaming_kernels.h"

namespace ortgrad::cpu {
namespace {

template <class T>
ORTGRAD_INLINE Floats maximum(const WindowRun& run, const T* window, int64_t count) {
  const T* end = static_cast<const T*>(run.x_end);
  Floats largest = splat(-__builtin_inff());
  Ints unordered{};
  for (int64_t tap = 0; tap < run.tap_count; ++tap) {
    const Floats values = load_some(window + run.taps[tap], count, end);
    largest = larger_or_second(values, largest);
    unordered |= values != values;
  }
  return (Floats)((Ints)largest | unordered);  // All ones is a NaN.
}

template <class T>
void window_maxima_as(const WindowRun run, T* y) {
  const T* x = static_cast<const T*>(run.x);
  for (int64_t left = run.count; left > 0; --left, x += run.x_step, y += run.y_step) {
    for_each_vector(run.length, [&](int64_t i, int64_t count) ORTGRAD_INLINE_LAMBDA {
      store_some(y + i, maximum(run, x + i, count), count);
    });
  }
}

template <class T>
void credit_maxima_as(const WindowRun run, const T* dy, const WindowSums sums) {
  const T *x = static_cast<const T*>(run.x), *end = static_cast<const T*>(run.x_end);
  float* to = sums.first;
  for (int64_t left = run.count; left > 0; --left) {
    for_each_vector(run.length, [&](int64_t i, int64_t count) ORTGRAD_INLINE_LAMBDA {
      const Floats largest = maximum(run, x + i, count);
      Ints unclaimed = (Ints)load_some(dy + i, count);
      for (int64_t tap = 0; tap < run.tap_count; ++tap) {
        const Floats values = load_some(x + i + run.taps[tap], count, end);
        const Ints claimed = unclaimed & ((values == largest) | (values != values));
        unclaimed ^= claimed;
        float* sum = to + i + sums.taps[tap];
        store(sum, load(sum) + (Floats)claimed);
      }
    });
    x += run.x_step, dy += run.y_step, to += sums.step;
  }
}

void window_maxima(const WindowRun& run, void* y) {
  with_type(run.type,
            [&](auto element) { window_maxima_as(run, static_cast<decltype(element)*>(y)); });
}

void credit_maxima(const WindowRun& run, const void* dy, const WindowSums& sums) {
  with_type(run.type, [&](auto element) {
    credit_maxima_as(run, static_cast<const decltype(element)*>(dy), sums);
  });
}

}  // namespace
}  // namespace ortgrad::cpu
