// The interface of the microkernels, the only code that is compiled once for each instruction set.
// This header declares plain data only: an inline function here could be compiled with AVX-512 and
// then be chosen by the linker for every caller.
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

// What is applied to a matrix of sums as it is stored: the bias, the residual, then the clamp.
struct Epilogue {
  // May be null. Column j has `bias[j * bias_step]`. The array is padded by NR values.
  const float* bias;
  int64_t bias_step;
  const void* residual;  // May be null. It has the type and strides of the matrix being stored.
  float lowest, highest;
};

// A part of a GEMM's reduction: `length` steps, at least one, which start at offsets `a` and `b`.
struct Segment {
  int64_t a, b, length;
};

// A microkernel keeps a tile of MR rows by NR columns in registers. These are the MR of a tile that
// is at most NR / 2 wide, and of a depthwise tile. A narrow tile must be taller, or it would have
// too few independent sums to hide the latency of a multiply-add.
constexpr int kNarrowMr = 9;
constexpr int kDepthwiseMr = 5;

constexpr int64_t kLineBytes = 64, kChunkLines = 4, kChunkBytes = kChunkLines * kLineBytes;

// The unit of prefetching: kChunkLines cache lines, `step` bytes apart.
struct Chunk {
  const char* first;
  int64_t step;
};

// The chunks that a microkernel still has to prefetch, `each_segment` of them before each segment.
// The list is padded so that the last group is whole.
struct PrefetchCursor {
  const Chunk *next, *end;
  int64_t each_segment;
};

// The arguments of an indirect GEMM (IGEMM), whose rows are found through lists of offsets. For
// each row i and column j, with s running over the segments and t over their steps:
//   sum = Σ a[a_rows[i] + s.a + t * a_step] * b[s.b + t * b_step + place(j)]
//   c[c_rows[i] + j] = epilogue(sum + (accumulate ? c[c_rows[i] + j] : 0))
// b is packed in panels of NR adjacent columns, and the panel that starts at column j lies at
// `j * b_column`. Columns are handled in whole vectors, so b must be padded to that.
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
  DType a_type = DType::kFloat32;  // Only `igemm_depthwise` accepts another type.
  DType c_type = DType::kFloat32;
  // Stores exactly `columns` values in c_type. It is needed unless c is float32 and padded to whole
  // vectors. It requires an epilogue, and cannot be combined with `accumulate`.
  bool trims;
  bool accumulate;
  bool non_temporal;  // Writes c with non-temporal stores. c must be float32, in whole cache lines.
  const Epilogue* epilogue;  // May be null. Its residual is laid out like c, and its bias is dense.
  PrefetchCursor* prefetch_cursor;
};

constexpr int kPlanes = 4;

// The same range of pixels in up to kPlanes channels-first planes. Tap t of pixel p reads
// `p + shifts[t]`, if bit p of that tap's mask is set.
struct Planes {
  const void* source;
  DType type;
  int64_t tensor_size;
  // Each plane's offset in the source and in tensors of its shape. Entries past `count` repeat the
  // last plane.
  int64_t starts[kPlanes];
  int64_t count;
  int64_t first_pixel, end_pixel;
  int64_t ahead;  // The prefetch distance, in elements.
  int64_t taps;
  const int64_t* shifts;
  int64_t farthest_shift;
  const uint8_t* masks;
  int64_t mask_bytes;
};

struct PlaneFilter {
  const float* weights;  // The planes' weights for one tap are adjacent.
  int64_t tap_step;
  bool non_temporal;  // Writes the result with non-temporal stores, as in IgemmArgs.
};

// Each family of inner loops has a table, and a header, of its own.
struct DepthwiseKernels;
struct PointwiseKernels;
struct StreamingKernels;
struct WinogradKernels;

struct Microkernels {
  const char* name;
  int64_t lanes;   // The floats in a vector.
  int64_t nr, mr;  // The columns and rows of a GEMM microkernel's register tile.

  // Widens a matrix into rows of floats, each padded with zeros to a whole vector. Rows that are
  // contiguous on both sides are treated as one row.
  void (*load)(const MatrixView& from, float* to, int64_t to_stride);
  // Rounds such rows into a matrix.
  void (*store)(const float* from, int64_t from_stride, const MatrixView& to);
  // Does the same after applying a convolution's epilogue.
  void (*store_with_epilogue)(const float* from, int64_t from_stride, const Epilogue& epilogue,
                              const MatrixView& to);
  // Rounds a whole number of vectors to the values that `type` can hold.
  void (*round)(float* values, int64_t count, DType type);

  // The GEMM microkernel of direct convolution.
  void (*igemm)(const IgemmArgs& args);
  // The depthwise form, in which column j reads `a` j elements further on.
  void (*igemm_depthwise)(const IgemmArgs& args);
  // The form for fewer columns than lanes, which takes no epilogue. Each step is the dot product of
  // a whole vector of `a` and one of `b`, where column j lies at `j * b_column`.
  void (*igemm_dots)(const IgemmArgs& args);

  // Computes a depthwise convolution of planes. The epilogue has a bias for each plane, and its
  // residual is a whole tensor, like the result.
  void (*correlate_planes)(const Planes& planes, const PlaneFilter& filter,
                           const Epilogue& epilogue, void* result);
  // Adds the planes' products with dY to `totals`, which has a vector for each tap and each of
  // kPlanes. These make the depthwise weight gradient.
  void (*sum_planes)(const Planes& planes, const void* dy, float* totals);

  const PointwiseKernels& pointwise;
  const StreamingKernels& streaming;
  const WinogradKernels& winograd;
  const DepthwiseKernels& depthwise;
};

}  // namespace ortgrad::cpu
