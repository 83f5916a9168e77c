// The matrix products at Winograd's points. They are fast because a tile of sums stays in
// registers, and because the next point's matrices are fetched meanwhile, a line at each step.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/winograd_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int kTileRows = ORTGRAD_TILE_ROWS;
constexpr int kTileVectors = ORTGRAD_TILE_VECTORS;
constexpr int64_t kLineFloats = 16;

// Hands out stretches of three matrices to prefetch, and then `idle`.
class Lookahead {
 public:
  void aim(int index, const float* first, int64_t count) {
    spans_[index] = {first, first + count};
    index_ = 0;
  }

  ORTGRAD_INLINE const float* take(int64_t lines, const float* idle) {
    if (index_ == kSpans) return idle;
    const float* first = spans_[index_].first;
    spans_[index_].first += lines * kLineFloats;
    index_ += spans_[index_].first >= spans_[index_].end;
    return first;
  }

 private:
  static constexpr int kSpans = 3;
  struct {
    const float *first, *end;
  } spans_[kSpans];
  int index_ = kSpans;
};

// One run of the sum for one panel of columns, from some row on.
struct Panel {
  const float *left, *right;
  float* product;
  int64_t left_row, left_step, right_step, product_row, steps;
  bool accumulate;
  Lookahead lookahead;
};

template <int kRows, int kVectors>
ORTGRAD_INLINE void multiply_tile(Panel& panel) {
  const float* left[kRows];
  ORTGRAD_UNROLL
  for (int i = 0; i < kRows; ++i) left[i] = panel.left + i * panel.left_row;
  const float* right = panel.right;
  const float* ahead = panel.lookahead.take(panel.steps, panel.left);
  const float* const last = ahead + panel.steps * kLineFloats;
  const int64_t left_step = panel.left_step, right_step = panel.right_step;

  Floats sums[kRows][kVectors] = {};
  int64_t at = 0;
  do {
    __builtin_prefetch(ahead, 0, 2);
    Floats factors[kVectors];
    ORTGRAD_UNROLL
    for (int j = 0; j < kVectors; ++j) factors[j] = load(right + j * kLanes);
    ORTGRAD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      ORTGRAD_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] += splat(left[i][at]) * factors[j];
    }
    at += left_step;
    right += right_step;
    ahead += kLineFloats;
  } while (ahead != last);

  float* product = panel.product;
  const int64_t product_row = panel.product_row;
  if (panel.accumulate) {
    ORTGRAD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      ORTGRAD_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] += load(product + i * product_row + j * kLanes);
    }
  }
  ORTGRAD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    ORTGRAD_UNROLL
    for (int j = 0; j < kVectors; ++j) store(product + i * product_row + j * kLanes, sums[i][j]);
  }
  panel.left += kRows * panel.left_row;
  panel.product += kRows * product_row;
}

// Covers the rows with `tiles` tiles of nearly equal height: a very low one would wait on itself.
template <int kVectors, int kRows = kTileRows>
__attribute__((noinline)) void multiply_rows(Panel& panel, int64_t rows, int64_t tiles) {
  for (; rows > tiles * (kRows - 1); rows -= kRows, --tiles) multiply_tile<kRows, kVectors>(panel);
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_rows<kVectors, kRows - 1>(panel, rows, tiles);
  }
}

template <int kVectors = kTileVectors>
ORTGRAD_INLINE void multiply_panel(Panel& panel, int64_t rows, int64_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) {
      return multiply_panel<kVectors - 1>(panel, rows, columns);
    }
  }
  multiply_rows<kVectors>(panel, rows, (rows + kTileRows - 1) / kTileRows);
}

void multiply_points(const PointProducts& job) {
  Panel panel{};
  panel.left_row = job.left_transposed ? 1 : job.left.pitch;
  panel.left_step = job.left_transposed ? job.left.pitch : 1;
  panel.right_step = job.right.pitch;
  panel.product_row = job.product.pitch;
  for (int64_t point = 0; point < job.points; ++point) {
    const float* left = job.left.data + point * job.left.point_step;
    const float* right = job.right.data + point * job.right.point_step;
    float* product = job.product.data + point * job.product.point_step;
    panel.lookahead.aim(0, right + job.right.point_step, job.depth * job.right.pitch);
    panel.lookahead.aim(1, left + job.left.point_step,
                        (job.left_transposed ? job.depth : job.rows) * job.left.pitch);
    panel.lookahead.aim(2, product + job.product.point_step, job.rows * job.product.pitch);
    for (int64_t step = 0; step < job.depth; step += kRunSteps) {
      panel.steps = smaller(kRunSteps, job.depth - step);
      panel.accumulate = job.accumulate || step > 0;
      for (int64_t column = 0; column < job.columns; column += kTileVectors * kLanes) {
        panel.left = left + step * panel.left_step;
        panel.right = right + step * panel.right_step + column;
        panel.product = product + column;
        multiply_panel(panel, job.rows, job.columns - column);
      }
    }
  }
}

}  // namespace
}  // namespace ortgrad::cpu
