// The inner loops with which data is screened before a Winograd convolution.
#pragma once

#include "cpu/ukernels/conv/epilogue.h"

namespace ortgrad::cpu {
namespace {

// Magnitudes are compared as integers, which order like the floats and put NaN above infinity.
ORTGRAD_INLINE Ints magnitude(Floats values) { return (Ints)values & 0x7fffffff; }
ORTGRAD_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
ORTGRAD_INLINE Floats without_nan(Ints peaks) {
  const Ints infinity = Ints{} + 0x7f800000;
  return (Floats)(peaks < infinity ? peaks : infinity);
}

// Reduces a square of vectors to one, whose lane i is the largest lane of `rows[i]`.
template <int kHalf = kLanes / 2, int... kLane>
ORTGRAD_INLINE Ints fold_rows(Ints* rows, std::integer_sequence<int, kLane...> lanes) {
  ORTGRAD_UNROLL
  for (int i = 0; i < kHalf; ++i) {
    const Floats a = (Floats)rows[i], b = (Floats)rows[i + kHalf];
    rows[i] = larger((Ints)shuffle<(kLane & kHalf ? kLanes + kLane - kHalf : kLane)...>(a, b),
                     (Ints)shuffle<(kLane & kHalf ? kLanes + kLane : kLane + kHalf)...>(a, b));
  }
  if constexpr (kHalf > 1) fold_rows<kHalf / 2>(rows, lanes);
  return rows[0];
}

// Reads a matrix whose rows are contiguous, such as the pixels of a channels-last tensor.
template <class T>
void peaks_along_rows(const MatrixView view, float* to) {
  const T *data = static_cast<const T*>(view.data), *end = static_cast<const T*>(view.end);
  for_each_vector(view.rows, [&](int64_t first, int64_t rows) ORTGRAD_INLINE_LAMBDA {
    Ints peaks[kLanes] = {};
    ORTGRAD_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (row >= rows) break;
      const T* from = data + (first + row) * view.row_stride;
      for_each_vector(view.columns, [&](int64_t column, int64_t count) ORTGRAD_INLINE_LAMBDA {
        peaks[row] = larger(peaks[row], magnitude(load_some(from + column, count, end)));
      });
    }
    store_some(to + first, without_nan(fold_rows(peaks, LaneIndices{})), rows);
  });
}

// Reads any other matrix a few columns at a time, so that planes stream from memory side by side.
template <class T>
void peaks_across_columns(const MatrixView view, float* to) {
  constexpr int kStreams = 4;
  const T *data = static_cast<const T*>(view.data), *end = static_cast<const T*>(view.end);
  for (int64_t column = 0; column < view.columns; column += kStreams) {
    const T* streams[kStreams];
    for (int i = 0; i < kStreams; ++i) {
      streams[i] = data + smaller(column + i, view.columns - 1) * view.column_stride;
    }
    for_each_vector(view.rows, [&](int64_t first, int64_t rows) ORTGRAD_INLINE_LAMBDA {
      Ints peaks = column == 0 ? Ints{} : (Ints)load(to + first);
      ORTGRAD_UNROLL
      for (const T* stream : streams) {
        const T* from = stream + first * view.row_stride;
        peaks =
            larger(peaks, magnitude(view.row_stride == 1 ? load_some(from, rows, end)
                                                         : gather(from, view.row_stride, rows)));
      }
      store(to + first, without_nan(peaks));
    });
  }
}

void row_peaks(const MatrixView& view, float* to) {
  with_type(view.type, [&](auto element) {
    using T = decltype(element);
    view.column_stride == 1 ? peaks_along_rows<T>(view, to) : peaks_across_columns<T>(view, to);
  });
}

void column_energies(const MatrixView& given, float* to) {
  constexpr int kStreams = 4;
  const MatrixView view = given;
  with_type(view.type, [&](auto element) {
    const auto* data = static_cast<const decltype(element)*>(view.data);
    for (int64_t row = 0; row < view.rows; row += kStreams, data += kStreams * view.row_stride) {
      const int64_t rows = view.rows - row;
      for_each_vector(view.columns, [&](int64_t first, int64_t count) ORTGRAD_INLINE_LAMBDA {
        Floats sums = row == 0 ? Floats{} : load(to + first);
        ORTGRAD_UNROLL
        for (int i = 0; i < kStreams; ++i) {
          if (i >= rows) break;
          const Floats values = load_some(data + i * view.row_stride + first, count);
          sums += values * values;
        }
        store(to + first, sums);
      });
    }
  });
}

float dot(const float* a, const float* b, int64_t count) {
  constexpr int kSums = 4;
  Floats sums[kSums] = {};
  int64_t done = 0;
  for (; done + kSums * kLanes <= count; done += kSums * kLanes) {
    ORTGRAD_UNROLL
    for (int i = 0; i < kSums; ++i) {
      sums[i] += load(a + done + i * kLanes) * load(b + done + i * kLanes);
    }
  }
  Floats sum = sums[0] + sums[1] + sums[2] + sums[3];
  for_each_vector(count - done, [&](int64_t first, int64_t lanes) ORTGRAD_INLINE_LAMBDA {
    sum += load_some(a + done + first, lanes) * load_some(b + done + first, lanes);
  });
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  return total;
}

}  // namespace
}  // namespace ortgrad::cpu
