// Depthwise convolution along a row, one vector of channels at a time. It is fast because a tile of
// adjacent pixels and a row of the filter stay in registers, so that each source vector is loaded
// once for all the taps that meet it. Pixels in the padding are skipped, never multiplied.
#pragma once

#include "cpu/ukernels/conv/epilogue.h"
#include "cpu/ukernels/depthwise_kernels.h"
#include "cpu/ukernels/simd/bandwidth.h"
#include "cpu/ukernels/simd/hints.h"

namespace ortgrad::cpu {
namespace {

// With seven taps and a source vector, these fill 16 registers. The first must be even, so that all
// tiles of a transposed row start at the same remainder of the stride.
constexpr int kResultTile = 8, kGradientTile = 7;

// Returns a mask whose bit i is set if pixel `first + i` lies in a row of `width` pixels.
ORTGRAD_INLINE uint32_t pixels_inside(int64_t first, int64_t width) {
  const auto below = [](int64_t count) { return count <= 0 ? 0 : (1u << smaller(count, 31)) - 1; };
  return below(width - first) & ~below(-first);
}

// Calls `body(i, address)` for each pixel i of kCount whose bit is set in `inside`.
template <int kCount, class T, class Body>
ORTGRAD_INLINE void for_each_pixel(T* pixel, int64_t stride, uint32_t inside, Body body) {
  inside = opaque(inside);
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i, pixel = opaque(pixel + stride)) {
    if (__builtin_expect(inside >> i & 1, 1)) body(i, pixel);
  }
}

// Prefetches one cache line of each of kCount pixels, if `channel` starts a line's worth.
template <int kCount, class T>
ORTGRAD_INLINE void prefetch_pixels(const T* pixel, int64_t stride, int64_t channel) {
  if (channel * sizeof(T) % kLineBytes != 0) return;
  ORTGRAD_UNROLL
  for (int i = 0; i < kCount; ++i, pixel = opaque(pixel + stride))
    prefetch<1, Cache::kSecond>(pixel, 0);
}

template <class T, int kTaps, int kStride, bool kTransposed>
void correlate_as(const DepthwiseRow& given, const float* weights, const Epilogue& finish, T* to) {
  // A transposed tile also takes from this many source pixels before its own.
  constexpr int kBefore = (kTaps - 1) / kStride;
  constexpr int kNew = kTransposed ? kResultTile / kStride : kResultTile * kStride;
  constexpr int kRead = kTransposed ? kBefore + kNew : kNew - kStride + kTaps;
  const DepthwiseRow row = given;  // The stores cannot alias these copies.
  const Epilogue epilogue = finish;
  const int64_t stride = row.pixel_stride;
  for (int64_t first = kTransposed ? -(row.pad % kStride) : 0; first < row.result_width;
       first += kResultTile) {
    const int64_t start =
        kTransposed ? (first + row.pad) / kStride - kBefore : first * kStride - row.pad;
    const uint32_t sources = pixels_inside(start, row.source_width);
    const uint32_t results = pixels_inside(first, row.result_width);
    for (int64_t channel = 0; channel < row.channels; channel += kLanes) {
      const T* source = static_cast<const T*>(row.source) + start * stride + channel;
      const int64_t offset = first * stride + channel;
      ORTGRAD_UNROLL
      for (int i = 0; i < (kTransposed ? 1 : kStride); ++i) {
        prefetch_pixels<kNew>(source + row.source_ahead + (i * row.source_width + 1) * stride,
                              stride, channel);
      }
      prefetch_pixels<kResultTile>(to + offset + row.result_ahead, stride, channel);

      Floats sums[kResultTile] = {};
      for (const FilterRow* each = row.rows; each != row.rows + row.row_count; ++each) {
        Floats factors[kTaps];
        const float* weight = weights + each->weights + channel;
        ORTGRAD_UNROLL
        for (int t = 0; t < kTaps; ++t, weight = opaque(weight + row.tap_stride))
          factors[t] = load(weight);
        const auto add = [&](int i, const T* pixel) ORTGRAD_INLINE_LAMBDA {
          const Floats values = in_register(load(pixel));
          ORTGRAD_UNROLL
          for (int t = 0; t < kTaps; ++t) {
            const int j = kTransposed ? (i - kBefore) * kStride + t : (i - t) / kStride;
            const bool meets = kTransposed || (i - t) % kStride == 0;
            if (meets && 0 <= j && j < kResultTile) sums[j] += values * factors[t];
          }
        };
        for_each_pixel<kRead>(source + each->source, stride, sources, add);
      }

      if (epilogue.bias) {
        const Floats bias = load(epilogue.bias + channel);
        ORTGRAD_UNROLL
        for (int j = 0; j < kResultTile; ++j) sums[j] += bias;
      }
      if (epilogue.residual) {
        for_each_pixel<kResultTile>(
            static_cast<const T*>(epilogue.residual) + offset, stride, results,
            [&](int j, const T* pixel) ORTGRAD_INLINE_LAMBDA { sums[j] += load(pixel); });
      }
      for_each_pixel<kResultTile>(
          to + offset, stride, results,
          [&](int j, T* pixel) ORTGRAD_INLINE_LAMBDA { store(pixel, clamped(epilogue, sums[j])); });
    }
  }
}

// Adds the products of dY's pixels from `first` on. Tiles must be whole, since a zero in place of a
// missing pixel would be multiplied by X. So narrower ones finish the row.
template <class T, int kTaps, int kStride, int kTile = kGradientTile>
void add_products_as(const DepthwiseRow& given, const T* dy, float* totals, int64_t first) {
  constexpr int kRead = (kTile - 1) * kStride + kTaps;
  const DepthwiseRow row = given;
  const int64_t stride = row.pixel_stride;
  for (; first + kTile <= row.result_width; first += kTile) {
    const int64_t start = first * kStride - row.pad;
    const uint32_t sources = pixels_inside(start, row.source_width);
    for (int64_t channel = 0; channel < row.channels; channel += kLanes) {
      const T* source = static_cast<const T*>(row.source) + start * stride + channel;
      const T* gradient = dy + first * stride + channel;
      ORTGRAD_UNROLL
      for (int i = 0; i < kStride; ++i) {
        prefetch_pixels<kTile * kStride>(
            source + row.source_ahead + (i * row.source_width + 1) * stride, stride, channel);
      }
      prefetch_pixels<kTile>(gradient + row.result_ahead, stride, channel);

      Floats factors[kTile];
      ORTGRAD_UNROLL
      for (int j = 0; j < kTile; ++j, gradient = opaque(gradient + stride))
        factors[j] = load(gradient);
      for (const FilterRow* each = row.rows; each != row.rows + row.row_count; ++each) {
        Floats sums[kTaps] = {};
        const auto add = [&](int i, const T* pixel) ORTGRAD_INLINE_LAMBDA {
          const Floats values = in_register(load(pixel));
          ORTGRAD_UNROLL
          for (int t = 0; t < kTaps; ++t) {
            const int j = (i - t) / kStride;
            if ((i - t) % kStride == 0 && 0 <= j && j < kTile) sums[t] += values * factors[j];
          }
        };
        for_each_pixel<kRead>(source + each->source, stride, sources, add);
        float* total = totals + each->weights + channel;
        ORTGRAD_UNROLL
        for (int t = 0; t < kTaps; ++t, total = opaque(total + row.tap_stride))
          store(total, load(total) + sums[t]);
      }
    }
  }
  if constexpr (kTile > 1) {
    if (first < row.result_width)
      add_products_as<T, kTaps, kStride, kTile / 2>(given, dy, totals, first);
  }
}

// Calls `body` with a value of the row's element type, and its taps as a constant.
template <class Body>
ORTGRAD_INLINE void with_type_and_taps(const DepthwiseRow& row, Body body) {
  with_type(row.type, [&](auto element) {
    if (row.taps == 3) return body(element, std::integral_constant<int, 3>{});
    if (row.taps == 5) return body(element, std::integral_constant<int, 5>{});
    body(element, std::integral_constant<int, 7>{});
  });
}

void correlate_row(const DepthwiseRow& row, const float* weights, const Epilogue& epilogue,
                   void* result) {
  with_type_and_taps(row, [&](auto element, auto taps) {
    using T = decltype(element);
    constexpr int kTaps = decltype(taps)::value;
    const auto kernel = row.transposed    ? correlate_as<T, kTaps, 2, true>
                        : row.stride == 2 ? correlate_as<T, kTaps, 2, false>
                                          : correlate_as<T, kTaps, 1, false>;
    kernel(row, weights, epilogue, static_cast<T*>(result));
  });
}

void add_row_products(const DepthwiseRow& row, const void* dy, float* totals) {
  with_type_and_taps(row, [&](auto element, auto taps) {
    using T = decltype(element);
    constexpr int kTaps = decltype(taps)::value;
    const auto kernel =
        row.stride == 2 ? add_products_as<T, kTaps, 2> : add_products_as<T, kTaps, 1>;
    kernel(row, static_cast<const T*>(dy), totals, 0);
  });
}

}  // namespace
}  // namespace ortgrad::cpu
