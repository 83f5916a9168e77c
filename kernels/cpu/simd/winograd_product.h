// The matrix products at Winograd's points. They are fast because a tile of sums stays in
// registers, and because what is needed next is fetched meanwhile, at an even pace.
#pragma once

#include "cpu/simd/hints.h"
#include "cpu/winograd_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int kTileRows = ORTGRAD_TILE_ROWS;
constexpr int kTileVectors = ORTGRAD_TILE_VECTORS;
constexpr int kNarrowRows = 8;  // More would need too many registers for their addresses.
constexpr int64_t kChunkFloats = kChunkBytes / sizeof(float);
constexpr int kStride = 4;  // Steps that are unrolled. Memory could not keep up with more fetches.

// What to fetch during one point: the next point's matrices, and then a part of a list.
struct Fetcher {
  static constexpr int kSpans = 3;
  struct {
    const float *next, *end;
  } spans[kSpans];
  const Chunk *listed, *listed_end;

  ORTGRAD_INLINE void aim(int span, const float* first, int64_t floats) {
    spans[span] = {first, first + floats};
  }

  ORTGRAD_INLINE void fetch_chunk() {
    ORTGRAD_UNROLL
    for (auto& span : spans) {
      if (span.next >= span.end) continue;
      fetch({reinterpret_cast<const char*>(span.next), kLineBytes});
      span.next += kChunkFloats;
      return;
    }
    if (listed < listed_end) fetch(*listed++);
  }
};

// One run of the sum for one panel of columns, from some row on.
struct Panel {
  const float *left, *right;
  float* product;
  int64_t left_pitch, right_step, product_row, steps;
  bool accumulate;
  int64_t pause;  // The steps from one fetch to the next.
  Fetcher fetcher;
};

// A tile's rows of the left factor. Constant offsets need fewer registers and instructions.
template <int kRows, bool kTransposed>
struct LeftRows {
  static constexpr int kPointers = kTransposed ? 1 : kRows;
  const float* rows[kPointers];
  int64_t pitch;

  ORTGRAD_INLINE LeftRows(const float* first, int64_t row_pitch) : pitch(row_pitch) {
    ORTGRAD_UNROLL
    for (int i = 0; i < kPointers; ++i, first += pitch) rows[i] = opaque(first);
  }
  ORTGRAD_INLINE float at(int row, int step) const {
    return kTransposed ? rows[0][row + step * pitch] : rows[row][step];
  }
  ORTGRAD_INLINE void advance(int steps) {
    ORTGRAD_UNROLL
    for (int i = 0; i < kPointers; ++i)
      rows[i] = opaque(rows[i] + steps * (kTransposed ? pitch : 1));
  }
};

// Calls `body(sum, its place in the product)` for each vector of a tile.
template <int kRows, int kVectors, class Body>
ORTGRAD_INLINE void for_each_sum(const Panel& panel, Floats (&sums)[kRows][kVectors], Body body) {
  const int64_t pitch = panel.product_row;
  float* row = panel.product;
  ORTGRAD_UNROLL
  for (int i = 0; i < kRows; ++i, row = opaque(row + pitch)) {
    ORTGRAD_UNROLL
    for (int j = 0; j < kVectors; ++j) body(sums[i][j], row + j * kLanes);
  }
}

template <int kRows, int kVectors, bool kTransposed>
ORTGRAD_INLINE void multiply_tile(Panel& panel) {
  Floats sums[kRows][kVectors] = {};
  LeftRows<kRows, kTransposed> left(panel.left, panel.left_pitch);
  const float* right = panel.right;
  const int64_t right_step = panel.right_step;
  const auto multiply = [&](int step) ORTGRAD_INLINE_LAMBDA {
    Floats factors[kVectors];
    ORTGRAD_UNROLL
    for (int j = 0; j < kVectors; ++j) factors[j] = load(right + j * kLanes);
    right = opaque(right + right_step);
    ORTGRAD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      ORTGRAD_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] += splat(left.at(i, step)) * factors[j];
    }
  };
  if (kTransposed && panel.accumulate) {  // Earlier sums have left the L1 cache.
    for_each_sum(panel, sums, [](Floats, const float* place) ORTGRAD_INLINE_LAMBDA {
      __builtin_prefetch(place, 1);
    });
  }
  int64_t steps = panel.steps;
  while (steps >= kStride) {
    panel.fetcher.fetch_chunk();
    const int64_t stop = steps > panel.pause ? steps - panel.pause : 0;
    do {
      ORTGRAD_UNROLL
      for (int step = 0; step < kStride; ++step) {
        multiply(kTransposed ? 0 : step);
        if (kTransposed) left.advance(1);
      }
      if (!kTransposed) left.advance(kStride);
    } while ((steps -= kStride) >= stop + kStride);
  }
  for (; steps > 0; --steps) multiply(0), left.advance(1);

  if (panel.accumulate) {
    for_each_sum(panel, sums, [](Floats& sum, const float* earlier) ORTGRAD_INLINE_LAMBDA {
      sum += load(earlier);
    });
  }
  for_each_sum(panel, sums, [](Floats sum, float* to) ORTGRAD_INLINE_LAMBDA { store(to, sum); });
  panel.left += kRows * (kTransposed ? 1 : panel.left_pitch);
  panel.product += kRows * panel.product_row;
}

// Covers the rows with `tiles` tiles of nearly equal height: a very low one would wait on itself.
template <bool kTransposed, int kVectors, int kRows>
__attribute__((noinline)) void multiply_rows(Panel& panel, int64_t rows, int64_t tiles) {
  for (; rows > tiles * (kRows - 1); rows -= kRows, --tiles)
    multiply_tile<kRows, kVectors, kTransposed>(panel);
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_rows<kTransposed, kVectors, kRows - 1>(panel, rows, tiles);
  }
}

template <bool kTransposed, int kVectors = kTileVectors>
ORTGRAD_INLINE void multiply_panel(Panel& panel, int64_t rows, int64_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) {
      return multiply_panel<kTransposed, kVectors - 1>(panel, rows, columns);
    }
  }
  constexpr int kRows = kVectors == kTileVectors ? kTileRows : kNarrowRows;
  multiply_rows<kTransposed, kVectors, kRows>(panel, rows, (rows + kRows - 1) / kRows);
}

// Spreads the fetches of one point over its steps.
int64_t choose_pause(const PointProducts& job, int64_t chunks) {
  constexpr int64_t kWidth = kTileVectors * kLanes;
  const int64_t height = job.columns < kWidth ? kNarrowRows : kTileRows;
  const int64_t tiles = (job.rows + height - 1) / height * ((job.columns + kWidth - 1) / kWidth);
  int64_t pause = kRunSteps;
  while (pause > kStride && tiles * ((job.depth + pause - 1) / pause) < chunks) pause /= 2;
  return pause;
}

void multiply_points(const PointProducts& job) {
  const int64_t left_rows = job.left_transposed ? job.depth : job.rows;
  const int64_t far_left = job.left_far ? left_rows * job.left.pitch : 0;
  const int64_t far_right = job.right_far ? job.depth * job.right.pitch : 0;
  const int64_t far_product = job.product_far ? job.rows * job.product.pitch : 0;
  const Fetches list = *job.fetches;
  const int64_t share = (list.end - list.next + job.points - 1) / job.points;
  Panel panel{};
  panel.left_pitch = job.left.pitch;
  panel.right_step = job.right.pitch;
  panel.product_row = job.product.pitch;
  panel.pause = choose_pause(job, (far_left + far_right + far_product) / kChunkFloats + share);
  Fetcher& fetcher = panel.fetcher;
  fetcher.listed = fetcher.listed_end = list.next;
  for (int64_t point = 0; point < job.points; ++point) {
    const float* left = job.left.data + point * job.left.point_step;
    const float* right = job.right.data + point * job.right.point_step;
    float* product = job.product.data + point * job.product.point_step;
    fetcher.aim(0, right + job.right.point_step, far_right);
    fetcher.aim(1, left + job.left.point_step, far_left);
    fetcher.aim(2, product + job.product.point_step, far_product);
    fetcher.listed_end += smaller(share, list.end - fetcher.listed_end);
    for (int64_t column = 0; column < job.columns; column += kTileVectors * kLanes) {
      for (int64_t step = 0; step < job.depth; step += kRunSteps) {
        panel.steps = smaller(kRunSteps, job.depth - step);
        panel.accumulate = job.accumulate || step > 0;
        panel.left = left + step * (job.left_transposed ? job.left.pitch : 1);
        panel.right = right + step * panel.right_step + column;
        panel.product = product + column;
        if (job.left_transposed) {
          multiply_panel<true>(panel, job.rows, job.columns - column);
        } else {
          multiply_panel<false>(panel, job.rows, job.columns - column);
        }
      }
    }
  }
}

}  // namespace
}  // namespace ortgrad::cpu
