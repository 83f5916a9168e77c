// The contract of the inner loops of Winograd convolution. Plain data only, as in microkernels.h.
#pragma once

#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu {

constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

// Element `e` of line (o, i) is a stretch of floats at `data + o * outer + i * inner + e *
// element`.
struct Lines {
  float* data;
  int64_t element, outer, inner;
};

// One transform along one axis, between the cells of a tile and its points. The two sides may be
// the same lines. `length` floats are handled in whole vectors.
struct Pass {
  Lines cells, points;
  int64_t outer, inner, length;
};

// The cells of a pass, where they lie in a channels-last tensor. The pass gives only their steps.
struct TensorCells {
  void* data;  // Cell `first` of the first line.
  DType type;
  int64_t first, end;  // The cells outside these are read as zeros, and are not written.
  Epilogue epilogue;   // For writing. Its bias is dense.
};

// Those that no direction needs are null.
struct Transform {
  int64_t cells;
  int64_t operations;  // Vector instructions for one line, without loads and stores.
  void (*transform_input)(const Pass&);   // From cells to points.
  void (*transform_output)(const Pass&);  // Its transpose.
  void (*transform_input_tensor)(const Pass&, const TensorCells&);
  void (*transform_output_tensor)(const Pass&, const TensorCells&);
};

// Result `i` of a tile meets tap `t` at source cell `(i * down + t - parity) / up`, if that is
// whole.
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

// Correlation along one axis with one product for each point:
//   Σ y[i] w[t] x[cell(i, t)] = Σ spread(y)[p] spread(w)[p] spread(x)[p]
// So gathering the products of two spread factors gives the gradient with respect to the third.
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

// For each point in turn, `product` becomes, or gains, left · right. It may overwrite the `left`
// of earlier points.
struct BatchedGemm {
  Matrices left, right, product;
  int64_t points, rows, columns, depth;
  bool left_transposed, accumulate;
  bool left_far, right_far, product_far;  // It is not in the core's own cache.
  PrefetchCursor* prefetch_cursor;        // What else to bring there meanwhile.
};

// A product is summed in runs of this many steps, which keeps its rounding error small.
constexpr int64_t kRunSteps = 64;

struct WinogradKernels {
  const Scheme* schemes;
  int64_t scheme_count;
  int64_t mr, narrow_mr;  // Of a register tile one panel wide, and of the others.
  void (*batched_gemm)(const BatchedGemm& products);

  // Writes each row's largest magnitude, with infinity for a NaN. `to` is padded to whole vectors.
  void (*row_peaks)(const MatrixView& matrix, float* to);
  // Writes each column's sum of squares. Rows are contiguous, and `to` is padded likewise.
  void (*column_energies)(const MatrixView& matrix, float* to);
  float (*dot)(const float* a, const float* b, int64_t count);
};

}  // namespace ortgrad::cpu
