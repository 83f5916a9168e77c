// Max pooling and its gradient, with channels in the vector lanes. They are fast because windows of
// 4 and 9 taps are unrolled into registers, and NaNs are handled off the main path.
#pragma once

#include "cpu/ukernels/simd/bandwidth.h"
#include "cpu/ukernels/streaming_kernels.h"

namespace ortgrad::cpu {
namespace {

ORTGRAD_INLINE bool any_nan(Floats values) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
#elif defined(__AVX2__) && ORTGRAD_LANES == 8
  return _mm256_movemask_ps((Floats)(values != values));
#else
  const Ints unordered = values != values;
  int32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= unordered[lane];
  return any;
#endif
}

// Stores values that the type holds exactly, so that bfloat16 can skip its rounding.
template <class T>
ORTGRAD_INLINE void store_exact(T* to, Floats values, int64_t count) {
  store_some(to, values, count);
}

ORTGRAD_INLINE void store_exact(BFloat16* to, Floats values, int64_t count) {
  if (count < kLanes) return store_some(to, values, count);
  write(to, narrow_bits((Words)values >> 16));
}

// One vector of channels of a window. If kTaps is not zero, that many taps are held in registers.
// If it is zero, the window may have any size, and is read again on every use.
template <class T, int kTaps>
class Window {
 public:
  ORTGRAD_INLINE Window(const WindowRun& run, const T* first, int64_t count)
      : run_(run), first_(first), count_(count) {
    if (kTaps) for_each_tap([&](int64_t tap) ORTGRAD_INLINE_LAMBDA { held_[tap] = load_tap(tap); });
    largest = total_ = (*this)[0];
    for_each_tap([&](int64_t tap) ORTGRAD_INLINE_LAMBDA {
      prefetch<1, Cache::kSecond>(first, run.taps[tap] + run.ahead);
      if (tap == 0) return;
      largest = larger_or_second((*this)[tap], largest);
      total_ += (*this)[tap];
    });
  }

  template <class Body>
  ORTGRAD_INLINE void for_each_tap(Body body) const {
    if constexpr (kTaps > 0) {
      ORTGRAD_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) body(tap);
    } else {
      for (int64_t tap = 0; tap < run_.tap_count; ++tap) body(tap);
    }
  }

  ORTGRAD_INLINE Floats operator[](int64_t tap) const { return kTaps ? held_[tap] : load_tap(tap); }

  // Corrects `largest` in the lanes that hold a NaN, and returns false if there is certainly none.
  // The sum of the taps detects them cheaply.
  ORTGRAD_INLINE bool settle_nans() {
    if (__builtin_expect(!any_nan(total_), true)) return false;
    for (int64_t tap = 0; tap < run_.tap_count; ++tap) {
      const Floats values = load_tap(tap);
      largest = values != values ? values : largest;
    }
    return true;
  }

  Floats largest;

 private:
  ORTGRAD_INLINE Floats load_tap(int64_t tap) const {
    return load_some(first_ + run_.taps[tap], count_, static_cast<const T*>(run_.x_end));
  }

  const WindowRun& run_;
  const T* const first_;
  const int64_t count_;
  Floats held_[kTaps + 1], total_;
};

// Calls `body(window, index, first, count)` for each vector of channels of each window.
template <class T, int kTaps, class Body>
ORTGRAD_INLINE void for_each_window(const WindowRun& run, Body body) {
  const T* x = static_cast<const T*>(run.x);
  for (int64_t index = 0; index < run.count; ++index, x += run.x_step) {
    int64_t first = 0;
    for (; first + kLanes <= run.length; first += kLanes) {
      body(Window<T, kTaps>(run, x + first, kLanes), index, first, kLanes);
    }
    const int64_t rest = run.length - first;
    if (rest > 0) body(Window<T, 0>(run, x + first, rest), index, first, rest);
  }
}

template <class T, int kTaps>
void window_maxima_as(const WindowRun run, T* y) {
  for_each_window<T, kTaps>(
      run, [&](auto&& window, int64_t index, int64_t first, int64_t count) ORTGRAD_INLINE_LAMBDA {
        window.settle_nans();
        store_exact(y + index * run.y_step + first, window.largest, count);
      });
}

// Calls `credit(tap, share)`, where the share is dY for the first maximum and otherwise zero.
template <class Window, class Credit>
ORTGRAD_INLINE void share_out(Window& window, Floats dy, Credit credit) {
  const auto among = [&](auto is_largest) ORTGRAD_INLINE_LAMBDA {
    window.for_each_tap([&](int64_t tap) ORTGRAD_INLINE_LAMBDA {
      const Ints share = (Ints)dy & is_largest(window[tap]);
      dy = (Floats)((Ints)dy ^ share);
      credit(tap, (Floats)share);
    });
  };
  if (window.settle_nans()) {
    among([&](Floats x) ORTGRAD_INLINE_LAMBDA { return (x == window.largest) | (x != x); });
  } else {
    among([&](Floats x) ORTGRAD_INLINE_LAMBDA { return x == window.largest; });
  }
}

template <class T, int kTaps>
void window_maxima_gradient_as(const WindowRun run, const T* dy, const WindowSums sums) {
  T* const dx = static_cast<T*>(sums.dx);
  const auto for_each_share = [&](auto credit) ORTGRAD_INLINE_LAMBDA {
    for_each_window<T, kTaps>(
        run, [&](auto&& window, int64_t index, int64_t first, int64_t count) ORTGRAD_INLINE_LAMBDA {
          prefetch<1>(dy, index * run.y_step + first + kPrefetchDistance<T>);
          share_out(window, load_some(dy + index * run.y_step + first, count),
                    [&](int64_t tap, Floats share)
                        ORTGRAD_INLINE_LAMBDA { credit(index, first, count, tap, share); });
        });
  };
  if (!sums.first) {
    return for_each_share([&](int64_t index, int64_t first, int64_t count, int64_t tap,
                              Floats share) ORTGRAD_INLINE_LAMBDA {
      const int64_t at = index * run.x_step + first + run.taps[tap];
      prefetch<1>(dx, at + kPrefetchDistance<T>);
      store_exact(dx + at, share, count);
    });
  }
  for_each_share(
      [&](int64_t index, int64_t first, int64_t, int64_t tap, Floats share) ORTGRAD_INLINE_LAMBDA {
        if (dx) prefetch<1, Cache::kSecond>(dx, index * run.x_step + first + run.taps[tap]);
        float* sum = sums.first + index * sums.step + first + sums.taps[tap];
        store(sum, load(sum) + share);
      });
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `body(element, taps)`, with a constant for the sizes of window that are worth unrolling.
template <class Body>
ORTGRAD_INLINE void with_window(const WindowRun& run, Body body) {
  with_type(run.type, [&](auto element) {
    if (run.tap_count == 4) return body(element, Constant<4>{});
    if (run.tap_count == 9) return body(element, Constant<9>{});
    body(element, Constant<0>{});
  });
}

void window_maxima(const WindowRun& run, void* y) {
  with_window(run, [&](auto element, auto taps) {
    using T = decltype(element);
    window_maxima_as<T, taps.value>(run, static_cast<T*>(y));
  });
}

void window_maxima_gradient(const WindowRun& run, const void* dy, const WindowSums& sums) {
  with_window(run, [&](auto element, auto taps) {
    using T = decltype(element);
    window_maxima_gradient_as<T, taps.value>(run, static_cast<const T*>(dy), sums);
  });
}

}  // namespace
}  // namespace ortgrad::cpu
