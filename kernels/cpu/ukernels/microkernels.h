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
struct Epilogue {
  const float* bias;  // Null, or column j's is `bias[j * bias_step]`. Padded by a panel.
  int64_t bias_step;
  const void* residual;  // Null, or a matrix with the type and strides of the one being stored.
  float lowest, highest;
};

// A stretch of the reduction: `length` steps, at least one, which start at offsets `a` and `b`.
struct Segment {
  int64_t a, b, length;
};

// A register tile of half a panel or less is this tall, or it would wait for its own few sums.
constexpr int kNarrowMr = 9;
constexpr int kDepthwiseMr = 5;

constexpr int64_t kLineBytes = 64, kChunkLines = 4, kChunkBytes = kChunkLines * kLineBytes;

// A few cache lines, `step` bytes apart.
struct Chunk {
  const char* first;
  int64_t step;
};

// Memory to bring into the cache, `each_segment` chunks at a time. The list is padded to that.
struct PrefetchCursor {
  const Chunk *next, *end;
  int64_t each_segment;
};

// For each row i and column j, with s running over the segments and t over their steps:
//   sum = Σ a[a_rows[i] + s.a + t * a_step] * b[s.b + t * b_step + place(j)]
//   c[c_rows[i] + j] = finish(sum + (accumulate ? c[c_rows[i] + j] : 0))
// A panel that starts at column j starts at `j * b_column`, and its columns lie side by side.
// Columns are handled in whole vectors, so b must be padded to that.
struct IgemmArgs {
  const void* a;
  const int64_t* a_rows;
  int64_t a_step;
  const float* b;
  int64_t b_step, b_column;
  const Segment* segments;
  int64_t segment_count;
  void* c;
  const int64_t* c_rows;
  int64_t rows, columns;
  DType a_type = DType::kFloat32;  // Only `igemm_depthwise` takes another.
  DType c_type = DType::kFloat32;
  // Needed for any other c_type, or if c is not padded. It takes a finish, and cannot accumulate.
  bool trims;
  bool accumulate;
  bool non_temporal;  // Writes c without reading it into the cache. It must be float32, in whole
                      // lines.
  const Epilogue* epilogue;  // May be null. Its addend is like c, and its bias is dense.
  PrefetchCursor* prefetch_cursor;
};

constexpr int kPlanes = 4;

// The same pixels of a few planes. Tap t of pixel p reads `p + shifts[t]`, if bit p of its mask is
// set.
struct Planes {
  const void* source;
  DType type;
  int64_t tensor_size;
  // In the source and in tensors like it. The last of `count` is repeated.
  int64_t starts[kPlanes];
  int64_t count;
  int64_t first_pixel, end_pixel;
  int64_t ahead;  // What is needed next lies so many elements further on.
  int64_t taps;
  const int64_t* shifts;
  int64_t farthest_shift;
  const uint8_t* masks;
  int64_t mask_bytes;
};

struct PlaneFilter {
  const float* weights;  // Those of the planes lie side by side.
  int64_t tap_step;
  bool non_temporal;  // As in a Product.
};

// Each family of inner loops has a table, and a header, of its own.
struct PointwiseKernels;
struct StreamingKernels;
struct WinogradKernels;

struct Microkernels {
  const char* name;
  int64_t lanes;   // Floats in a vector.
  int64_t nr, mr;  // Of a register tile.

  // Widens a matrix into rows of floats, each filled with zeros up to a whole vector. Rows that
  // follow each other without a gap count as one.
  void (*load)(const MatrixView& from, float* to, int64_t to_stride);
  // Rounds such rows into a matrix.
  void (*store)(const float* from, int64_t from_stride, const MatrixView& to);
  // The same, after a convolution's epilogue.
  void (*store_with_epilogue)(const float* from, int64_t from_stride, const Epilogue& epilogue,
                              const MatrixView& to);
  // Rounds a whole number of vectors to the values that `type` can hold.
  void (*round)(float* values, int64_t count, DType type);

  void (*igemm)(const IgemmArgs& args);
  // The same, but column j reads `a` j elements further on: a depthwise convolution.
  void (*igemm_depthwise)(const IgemmArgs& args);
  // The same for fewer columns than lanes, with no finish. Each step is the dot product of a whole
  // vector of `a` and one of `b`, where column j lies at `j * b_column`.
  void (*igemm_dots)(const IgemmArgs& args);

  // The finish has a bias for each plane, and its addend is a whole tensor, like the result.
  void (*correlate_planes)(const Planes& planes, const PlaneFilter& filter,
                           const Epilogue& epilogue, void* result);
  // Adds the products with dY to a vector of totals for each tap and each of kPlanes.
  void (*sum_planes)(const Planes& planes, const void* dy, float* totals);

  const PointwiseKernels& pointwise;
  const StreamingKernels& streaming;
  const WinogradKernels& winograd;
};

}  // namespace ortgrad::cpu
