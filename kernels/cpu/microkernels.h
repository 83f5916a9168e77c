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

// A stretch of the reduction: `length` steps, at least one, which start at offsets `a` and `b`.
struct Segment {
  int64_t a, b, length;
};

constexpr int64_t kChunkBytes = 256;

// Memory to bring into the cache, `each_segment` chunks at a time. The list is padded to that.
struct Fetches {
  const char *const *next, *const *end;
  int64_t each_segment;
};

// For each row i and column j, with s running over the segments and t over their steps:
//   sum = Σ a[a_rows[i] + s.a + t * a_step] * b[s.b + t * b_step + place(j)]
//   c[c_rows[i] + j] = finish(sum + (accumulate ? c[c_rows[i] + j] : 0))
// A panel that starts at column j starts at `j * b_column`, and its columns lie side by side.
// Columns are handled in whole vectors, so b and c must be padded to that.
struct Product {
  const float* a;
  const int64_t* a_rows;
  int64_t a_step;
  const float* b;
  int64_t b_step, b_column;
  const Segment* segments;
  int64_t segment_count;
  float* c;
  const int64_t* c_rows;
  int64_t rows, columns;
  bool accumulate;
  const Finish* finish;  // May be null. Its addend is float32, and its bias is dense.
  Fetches* fetches;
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

  void (*multiply)(const Product& product);
  // The same, but column j reads `a` j elements further on: a depthwise convolution.
  void (*multiply_lanes)(const Product& product);
  // The same for fewer columns than lanes, with no finish. Each step is the dot product of a whole
  // vector of `a` and one of `b`, where column j lies at `j * b_column`.
  void (*multiply_dots)(const Product& product);

  const PointwiseKernels& pointwise;
  const StreamingKernels& streaming;
  const WinogradKernels& winograd;
};

}  // namespace ortgrad::cpu
