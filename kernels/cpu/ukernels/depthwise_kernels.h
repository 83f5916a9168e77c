// The interface of the microkernels of channels-last depthwise convolution. Plain data only, as in
// microkernels.h. Offsets and strides count elements.
#pragma once

#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu {

// A row of the source that a row of results reads, and the row of the filter that meets it.
struct FilterRow {
  int64_t source, weights;
};

// One row of results, in a block of channels. Along the row, tap t of result j reads the source at
// `j * stride + t - pad`. If `transposed`, it is source j that goes to that place in the results.
struct DepthwiseRow {
  DType type;
  const void* source;
  const FilterRow* rows;
  int64_t row_count;
  int64_t source_width, result_width;
  int64_t taps, stride, pad;
  bool transposed;
  int64_t channels;      // A whole number of vectors.
  int64_t pixel_stride;  // The source and the results have the same.
  int64_t tap_stride;    // This leads from one weight to the next along the row.
  // The distances to what the next row of results will read first, and to that row itself.
  int64_t source_ahead, result_ahead;
};

// Both need 3, 5 or 7 taps, and a stride of 1 or 2.
struct DepthwiseKernels {
  // `transposed` requires a stride of 2. The epilogue's residual is laid out like `result`.
  void (*correlate)(const DepthwiseRow& row, const float* weights, const Epilogue& epilogue,
                    void* result);
  // Adds the products of the source with a row of dY to `totals`, which is laid out like weights.
  void (*add_products)(const DepthwiseRow& row, const void* dy, float* totals);
};

}  // namespace ortgrad::cpu
