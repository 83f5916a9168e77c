// The GEMM microkernel of Winograd convolution, which runs one GEMM for each point. It is fast
// because an MR × NR tile of sums stays in registers, and because it prefetches the next operands
// meanwhile, at an even pace.
#pragma once

#include "cpu/ukernels/winograd/register_tiles.h"
#include "cpu/ukernels/winograd_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int kMr = ORTGRAD_MR;
constexpr int kNrVectors = ORTGRAD_NR_VECTORS;
constexpr int kWinogradNarrowMr =
    8;  // More rows would need too many registers for their addresses.
constexpr int64_t kChunkFloats = kChunkBytes / sizeof(float);
// The steps that are unrolled. Memory could not keep up with more frequent prefetches.
constexpr int kStride = 4;

// Prefetches during one point's GEMM: first the next point's matrices, then a part of a list.
struct PointPrefetcher {
  static constexpr int kSpans = 3;
  struct {
    const float *next, *end;
  } spans[kSpans];
  const Chunk *listed, *listed_end;

  ORTGRAD_INLINE void aim(int span, const float* first, int64_t floats) {
    spans[span] = {first, first + floats};
  }

  ORTGRAD_INLINE void prefetch_next() {
    ORTGRAD_UNROLL
    for (auto& span : spans) {
      if (span.next >= span.end) continue;
      prefetch_chunk({reinterpret_cast<const char*>(span.next), kLineBytes});
      span.next += kChunkFloats;
      return;
    }
    if (listed < listed_end) prefetch_chunk(*listed++);
  }
};

// One run of the sum for one panel of columns, from some row on.
struct Panel {
  const float *left, *right;
  float* product;
  int64_t left_pitch, right_step, product_row, steps;
  bool accumulate;
  int64_t pause;  // The steps from one prefetch to the next.
  PointPrefetcher prefetcher;
};

// Calls `body(row, vector, place)` for each vector of a tile of the product.
template <int kRows, int kVectors, class Body>
ORTGRAD_INLINE void for_each_place(const Panel& panel, Body body) {
  float* first = panel.product;
  const int64_t pitch = panel.product_row;
  ORTGRAD_UNROLL
  for (int i = 0; i < kRows; ++i, first = opaque(first + pitch)) {
    ORTGRAD_UNROLL
    for (int j = 0; j < kVectors; ++j) body(i, j, first + j * kLanes);
  }
}

template <int kRows, int kVectors, bool kTransposed>
ORTGRAD_INLINE void gemm_tile(Panel& panel) {
  Sums<kRows, kVectors, kTransposed> sums;
  Operands<kRows, kTransposed> operands(panel.left, panel.left_pitch, panel.right,
                                        panel.right_step);
  panel.left += kRows * (kTransposed ? 1 : panel.left_pitch);
  if (kTransposed && panel.accumulate) {  // A weight gradient's earlier sums have left L1.
    for_each_place<kRows, kVectors>(panel, [](int, int vector, float* place) ORTGRAD_INLINE_LAMBDA {
      if (vector * kLanes % kLineFloats == 0) __builtin_prefetch(place);
    });
  }
  int64_t steps = panel.steps;
  while (steps >= kStride) {
    panel.prefetcher.prefetch_next();
    const int64_t stop = steps > panel.pause ? steps - panel.pause : 0;
    do {
      sums.template add<kStride>(operands);
      operands.end_steps(kStride);
    } while ((steps -= kStride) >= stop + kStride);
  }
  for (; steps > 0; --steps, operands.end_steps(1)) sums.template add<1>(operands);

  if (panel.accumulate) {
    for_each_place<kRows, kVectors>(panel, [&](int i, int j, float* place) ORTGRAD_INLINE_LAMBDA {
      store(place, load(place) + sums.total(i, j));
    });
  } else {
    for_each_place<kRows, kVectors>(panel, [&](int i, int j, float* place) ORTGRAD_INLINE_LAMBDA {
      store(place, sums.total(i, j));
    });
  }
  panel.product += kRows * panel.product_row;
}

// Covers the rows with `tiles` tiles of nearly equal height, because a very low tile has too few
// independent sums to hide the latency of a multiply-add.
template <bool kTransposed, int kVectors, int kRows>
__attribute__((noinline)) void gemm_rows(Panel& panel, int64_t rows, int64_t tiles) {
  for (; rows > tiles * (kRows - 1); rows -= kRows, --tiles)
    gemm_tile<kRows, kVectors, kTransposed>(panel);
  if constexpr (kRows > 1) {
    if (rows > 0) gemm_rows<kTransposed, kVectors, kRows - 1>(panel, rows, tiles);
  }
}

template <bool kTransposed, int kVectors = kNrVectors>
ORTGRAD_INLINE void gemm_panel(Panel& panel, int64_t rows, int64_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) {
      return gemm_panel<kTransposed, kVectors - 1>(panel, rows, columns);
    }
  }
  constexpr int kRows = kVectors == kNrVectors ? kMr : kWinogradNarrowMr;
  gemm_rows<kTransposed, kVectors, kRows>(panel, rows, (rows + kRows - 1) / kRows);
}

// Returns the steps between prefetches at which `chunks` of them fit into one point's GEMM.
int64_t choose_pause(const BatchedGemm& job, int64_t chunks) {
  constexpr int64_t kWidth = kNrVectors * kLanes;
  const int64_t height = job.columns < kWidth ? kWinogradNarrowMr : kMr;
  const int64_t tiles = (job.rows + height - 1) / height * ((job.columns + kWidth - 1) / kWidth);
  int64_t pause = kRunSteps;
  while (pause > kStride && tiles * ((job.depth + pause - 1) / pause) < chunks) pause /= 2;
  return pause;
}

void batched_gemm(const BatchedGemm& job) {
  const int64_t left_rows = job.left_transposed ? job.depth : job.rows;
  const int64_t far_left = job.left_far ? left_rows * job.left.pitch : 0;
  const int64_t far_right = job.right_far ? job.depth * job.right.pitch : 0;
  const int64_t far_product = job.product_far ? job.rows * job.product.pitch : 0;
  const PrefetchCursor list = *job.prefetch_cursor;
  const int64_t share = (list.end - list.next + job.points - 1) / job.points;
  Panel panel{};
  panel.left_pitch = job.left.pitch;
  panel.right_step = job.right.pitch;
  panel.product_row = job.product.pitch;
  panel.pause = choose_pause(job, (far_left + far_right + far_product) / kChunkFloats + share);
  PointPrefetcher& prefetcher = panel.prefetcher;
  prefetcher.listed = prefetcher.listed_end = list.next;
  for (int64_t point = 0; point < job.points; ++point) {
    const float* left = job.left.data + point * job.left.point_step;
    const float* right = job.right.data + point * job.right.point_step;
    float* product = job.product.data + point * job.product.point_step;
    prefetcher.aim(0, right + job.right.point_step, far_right);
    prefetcher.aim(1, left + job.left.point_step, far_left);
    prefetcher.aim(2, product + job.product.point_step, far_product);
    prefetcher.listed_end += smaller(share, list.end - prefetcher.listed_end);
    for (int64_t column = 0; column < job.columns; column += kNrVectors * kLanes) {
      for (int64_t step = 0; step < job.depth; step += kRunSteps) {
        panel.steps = smaller(kRunSteps, job.depth - step);
        panel.accumulate = job.accumulate || step > 0;
        panel.left = left + step * (job.left_transposed ? job.left.pitch : 1);
        panel.right = right + step * panel.right_step + column;
        panel.product = product + column;
        if (job.left_transposed) {
          gemm_panel<true>(panel, job.rows, job.columns - column);
        } else {
          gemm_panel<false>(panel, job.rows, job.columns - column);
        }
      }
    }
  }
}

}  // namespace
}  // namespace ortgrad::cpu
