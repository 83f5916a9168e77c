// The contract of the inner loops of operators that memory limits. Plain data only, as in
// microkernels.h.
#pragma once

#include "cpu/microkernels.h"

namespace ortgrad::cpu {

// Part of an [outer, channels, inner] tensor, and the same part of a second one.
struct ChannelBlock {
  DType type;
  const void* x;
  const void* dy;  // May be null.
  int64_t outer, channels, inner;
  int64_t outer_stride, channel_stride;
};

// One value for each channel: out = (x - center) * gain + offset + dy * dy_gain.
struct ChannelMap {
  const float *center, *gain, *offset, *dy_gain;
};

// out[i] = Σ source[rows[r] + t * length + i] over all r and t < repeats, for i < length.
struct RowSum {
  DType type;
  const void* source;
  const int64_t* rows;
  int64_t row_count, repeats, length;
  DType out_type;
  void* out;
};

struct StreamingKernels {
  // With v = x - center, and u = dy or else v, adds Σu and Σuv to each channel's two sums.
  void (*channel_sums)(const ChannelBlock& block, const float* center, double* sums,
                       double* products);
  // `out` has the type and strides of x.
  void (*channel_map)(const ChannelBlock& block, const ChannelMap& map, void* out);

  void (*sum_rows)(const RowSum& sum);
  // out[i] = values[2i] + values[2i + 1], rounded to `type`.
  void (*sum_pairs)(const float* values, int64_t pairs, DType type, void* out);
};

}  // namespace ortgrad::cpu
