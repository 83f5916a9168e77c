// The contract of the inner loops, which alone are compiled once for each instruction set.
// This header declares plain data only: an inline function here could be compiled with AVX-512
// and then be chosen by the linker for every caller.
#pragma once

#include <cstdint>

#include "problem/dtype.h"

namespace ortgrad::cpu {

// A strided matrix in a tensor. Strides count elements. Nothing at or after `end` is touched.
struct MatrixView {
  void* data;
  const void* end;
  DType type;
  int64_t rows, columns;
  int64_t row_stride, column_stride;
};

// What happens to a matrix of sums as it is stored: + bias, + addend, then the clamp.
struct Finish {
  const float* bias;  // Null, or column j's is `bias[j * bias_step]`. Padded by a panel.
  int64_t bias_step;
  const void* addend;  // Null, or a matrix with the type and strides of the one being stored.
  float lowest, highest;
};

// A stretch of the reduction: `length` steps, which start at offsets `a` and `b`.
struct Segment {
  int64_t a, b, length;
};

// For each row i and column j, with s running over the segments and t over their steps:
//   sum = Σ a[a_rows[i] + s.a + t * a_step] * b[s.b + t * b_step + j]
//   c[c_rows[i] + j] = sum + (start ? start[j] : c[c_rows[i] + j])
// Columns are handled in whole vectors, so b, c and start must be padded to that.
struct Product {
  const float* a;
  const int64_t* a_rows;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  const Segment* segments;
  int64_t segment_count;
  float* c;
  const int64_t* c_rows;
  int64_t rows;
  int64_t columns;  // At most one panel.
  const float* start;
};

// Each family of inner loops has a table, and a header, of its own.
struct PointwiseKernels;
struct StreamingKernels;
struct WinogradKernels;

struct Microkernels {
  const char* name;
  int64_t lanes;  // Floats in a vector.
  int64_t panel;  // Columns in a register tile.

  // Widens a matrix into rows of floats, each filled with zeros up to a whole vector.
  void (*load)(const MatrixView& from, float* to, int64_t to_stride);
  // Rounds such rows into a matrix.
  void (*store)(const float* from, int64_t from_stride, const MatrixView& to);
  // The same, after a convolution's epilogue.
  void (*finish)(const float* from, int64_t from_stride, const Finish& finish,
                 const MatrixView& to);
  // Rounds a whole number of vectors to the values that `type` can hold.
  void (*round)(float* values, int64_t count, DType type);
  bool (*all_finite)(const void* values, int64_t count, DType type);

  void (*multiply)(const Product& product);
  // The same, but column j reads `a` j elements further on: a depthwise convolution.
  void (*multiply_lanes)(const Product& product);

  const PointwiseKernels& pointwise;
  const StreamingKernels& streaming;
  const WinogradKernels& winograd;
};

}  // namespace ortgrad::cpu
