// The contract of the inner loops of operators that memory limits. Plain data only, as in
// microkernels.h. Offsets, steps and strides count elements. No output may overlap an input.
#pragma once

#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu {

// The tensors of a pass over channels. They have one type and one shape, and any may be null.
struct ChannelOperands {
  DType type;
  const void* x;
  const void* dy;
  const void* activation;  // dY reads as zero unless this lies strictly inside the finite bounds.
  void* out;
  float lowest, highest;
  // A word for each vector, if every stretch is whole pairs of vectors. A sum notes there what its
  // gate let pass, so that a map can go without the gate.
  uint16_t* mask_bits = nullptr;
};

constexpr int64_t kMostColumns = 1024;

// `rows` times `planes` stretches of `length` elements. The plane kernels take one channel for each
// plane, of at least two vectors. The column kernels take one plane, and a channel for each of its
// at most kMostColumns elements.
struct ChannelBlock {
  int64_t offset;
  int64_t rows, row_stride;
  int64_t planes, plane_stride;
  int64_t length;
};

// One value for each channel: out = (x - center) * gain + offset + dy * dy_gain. Without a gate or
// its notes, the bounds clamp that. A NaN among these values must have no payload.
struct ChannelMap {
  const float *center, *gain, *offset, *dy_gain;
  bool non_temporal;  // What use_non_temporal_stores says of `out`.
};

// With v = x - center, and u = dy or else v, adds Σu and Σuv to each channel's two sums. The dY
// that was summed goes to `out`.
using SumChannels = void(const ChannelOperands&, const ChannelBlock&, const float* center,
                         double* sums, double* products);
using MapChannels = void(const ChannelOperands&, const ChannelBlock&, const ChannelMap&);

// One output is Σ weight * source[base + offset], over `count` taps from the `first` on.
struct WeightedTap {
  int64_t offset;
  float weight;
};
struct TapList {
  int64_t base, first, count;
};
struct TapTable {
  const TapList* lists;
  const WeightedTap* taps;
};

// Consecutive lines of an output. Each draws on a weighted sum of lines of the source, which
// `table` lists for one plane. `source` is the plane of the first, and that is line `first` of it.
struct OutputLines {
  DType type;
  const void *source, *source_end;
  TapTable table;
  int64_t first, count, per_plane, plane_stride;
  void* out;
  int64_t out_stride;
  bool non_temporal;  // What use_non_temporal_stores says of `out`.
};

// Part of a line: `count` cells, `step` apart, of `length` elements that share their taps.
struct Cells {
  TapTable table;
  int64_t count, length, step;
};

// Up to a vector of outputs, whose sources lie within two vectors from `base`. Each tap is a vector
// of positions among those, with a vector of weights, of which a zero ignores its source.
struct Shuffle {
  int64_t base, outputs, first_tap, taps;
};
struct Shuffles {
  const Shuffle* list;
  int64_t count;
  const int32_t* positions;
  const float* weights;
  bool pairs;  // Output i sums elements 2i and 2i + 1, both with the first weight.
};

// `count` windows, `x_step` apart. Each holds the cells at `taps`, of `length` elements.
struct WindowRun {
  DType type;
  const void *x, *x_end;
  const int64_t* taps;
  int64_t tap_count;
  int64_t count, x_step, y_step, length;
  int64_t ahead;  // From a window to one that will be read soon.
};

// The sums of a max pooling's gradient: one cell, of whole vectors, for each cell of a WindowRun.
// `dx`, if given, is laid out like X. With no `first`, each of its cells takes its only term.
struct WindowSums {
  void* dx;
  float* first;
  const int64_t* taps;
  int64_t step;
};

struct StreamingKernels {
  SumChannels *sum_planes, *sum_columns;
  MapChannels *map_planes, *map_columns;

  void (*sum_cells)(const OutputLines& lines, const Cells& cells);
  // Slower, but accurate for any number of terms. `out_type` is the source's, or float32.
  void (*sum_long_cells)(const OutputLines& lines, const Cells& cells, DType out_type);
  void (*sum_shuffled)(const OutputLines& lines, const Shuffles& shuffles);

  // A NaN is the maximum of its window.
  void (*window_maxima)(const WindowRun& run, void* y);
  // Adds each dY to the sum for the first maximum of its window.
  void (*window_maxima_gradient)(const WindowRun& run, const void* dy, const WindowSums& sums);
};

}  // namespace ortgrad::cpu
