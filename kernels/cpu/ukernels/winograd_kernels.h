// The interface of the microkernels of Winograd convolution. Plain data only, as in microkernels.h.
//
// A cell is a spatial position in a tensor, and a point is an interpolation point: a position in
// the transformed tile. An input transform maps cells to points, for any operand of the GEMM, the
// filter included. An output transform is its transpose, and maps the GEMM's result back to cells.
#pragma once

#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu {

constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

// Addresses the lines that a transform runs along. Element e of line (o, i) is a run of floats at
// `data + o * outer + i * inner + e * element`.
struct Lines {
  float* data;
  int64_t element, outer, inner;
};

// One transform along one axis, between the cells of a tile and its points. It may work in place.
// Each element has `length` floats, which are handled in whole vectors.
struct Pass {
  Lines cells, points;
  int64_t outer, inner, length;
};

// The cells of a pass when they lie in a channels-last tensor. The Pass then gives only their
// steps.
struct TensorCells {
  void* data;  // Cell `first` of the first line.
  DType type;
  int64_t first, end;  // The cells outside these are read as zeros, and are not written.
  Epilogue epilogue;   // This applies to an output transform. Its bias is dense.
};

// The transforms of one operand along one axis. Those that no direction needs are null.
struct Transform {
  int64_t cells;
  int64_t operations;  // The vector instructions for one line, without loads and stores.
  void (*transform_input)(const Pass&);   // Maps cells to points.
  void (*transform_output)(const Pass&);  // Maps points to cells, by the transposed matrix.
  void (*transform_input_tensor)(const Pass&, const TensorCells&);
  void (*transform_output_tensor)(const Pass&, const TensorCells&);
};

// The filter size and stride that a scheme serves. Result i of a tile reads source cell
// `(i * down + t - parity) / up` through tap t, if that is a whole number.
struct Sampling {
  int64_t taps, down, up, parity;
};

constexpr int kMostTaps = 7;

// The variance of a scheme's rounding error on random data, over that of a direct sum.
struct NoiseGain {
  // For a filter w of norm one, it is at most the sum of `by_taps[i][j] * |w[i] * w[j]|`.
  double by_taps[kMostTaps][kMostTaps];
  double typical;     // With a random filter.
  double worst_even;  // With taps of one size, and the worst signs.
};

// One of Winograd's algorithms for correlation along one axis, with one product for each point.
// With Y, W and X as the input transforms of y, w and x:
//   Σ y[i] w[t] x[cell(i, t)] = Σ Y[p] W[p] X[p]
// So the output transform of the products of any two gives the gradient with respect to the third.
// That is how one scheme serves all three directions.
struct Scheme {
  Sampling sampling;
  int64_t points;
  NoiseGain noise;
  Transform source, filter, result;
};

// One matrix for each point. Rows are `pitch` apart, and padded to whole vectors.
struct Matrices {
  float* data;
  int64_t point_step, pitch;
};

// A GEMM for each point in turn: `product` is set to left · right, or that is added to it. It may
// overwrite the `left` of earlier points.
struct BatchedGemm {
  Matrices left, right, product;
  int64_t points, rows, columns, depth;
  bool left_transposed, accumulate;
  // Set to prefetch a matrix that is not in the core's cache.
  bool left_far, right_far, product_far;
  PrefetchCursor* prefetch_cursor;  // Lists other memory to prefetch meanwhile.
};

// A GEMM is summed in runs of this many steps, which keeps its rounding error small.
constexpr int64_t kRunSteps = 64;

struct WinogradKernels {
  const Scheme* schemes;
  int64_t scheme_count;
  // The rows of a register tile that is NR wide, and of any narrower one.
  int64_t mr, narrow_mr;
  void (*batched_gemm)(const BatchedGemm& products);

  // Writes each row's largest magnitude, with infinity for a NaN. `to` is padded to whole vectors.
  void (*row_peaks)(const MatrixView& matrix, float* to);
  // Writes each column's sum of squares. Rows are contiguous, and `to` is padded likewise.
  void (*column_energies)(const MatrixView& matrix, float* to);
  float (*dot)(const float* a, const float* b, int64_t count);
};

}  // namespace ortgrad::cpu
