// The multiply-add loops of direct convolution. They are fast because a whole tile of sums stays in
// registers, because they read overlapping windows in place through offsets, and because the next
// operands arrive from memory meanwhile.
#pragma once

#include "cpu/simd/copy.h"
#include "cpu/simd/hints.h"
#include "cpu/simd/traffic.h"

namespace ortgrad::cpu {
namespace {

constexpr int kTileRows = ORTGRAD_TILE_ROWS;
constexpr int kTileVectors = ORTGRAD_TILE_VECTORS;
constexpr int kDotRows = kTileRows * 2 / 3;  // With three columns, as many sums as a narrow tile.

// Calls `step(offset into a row of a, b)` for each step of the reduction.
template <class Step>
ORTGRAD_INLINE void for_each_step(const Product& product, int64_t column, Step step) {
  const int64_t a_step = product.a_step, b_step = product.b_step;
  const float* panel = product.b + column * product.b_column;
  const Segment* end = product.segments + product.segment_count;
  for (const Segment* segment = product.segments; segment != end; ++segment) {
    fetch_some(*product.fetches);
    int64_t at = segment->a;
    const float* b = panel + segment->b;
    const float* stop = b + segment->length * b_step;
    do {
      step(at, b);
      at = opaque(at + a_step), b = opaque(b + b_step);
    } while (b != stop);
  }
}

// Calls `body(sum, its place)` for each vector of a tile, in a matrix laid out like c.
template <int kRows, int kVectors, class T, class Body>
ORTGRAD_INLINE void for_each_sum(Floats (&sums)[kRows][kVectors], T* matrix, const int64_t* rows,
                                 Body body) {
  ORTGRAD_UNROLL
  for (int i = 0; i < kRows; ++i) {
    T* row = opaque(matrix + rows[i]);
    ORTGRAD_UNROLL
    for (int j = 0; j < kVectors; ++j) body(sums[i][j], row + j * kLanes);
  }
}

// One copy serves every shape of tile, which keeps the code small.
__attribute__((noinline)) void store_trimmed(const Product& product, const Floats* sums,
                                             int64_t row, int64_t rows, int64_t column,
                                             int64_t vectors) {
  const Finish finish = *product.finish;
  const int64_t columns = smaller(vectors * kLanes, product.columns - column);
  with_type(product.c_type, [&](auto element) ORTGRAD_INLINE_LAMBDA {
    auto* c = static_cast<decltype(element)*>(product.c);
    for (const int64_t end = row + rows; row < end; ++row, sums += vectors) {
      const int64_t start = product.c_rows[row] + column;
      for_each_vector(columns, [&](int64_t j, int64_t count) ORTGRAD_INLINE_LAMBDA {
        const Floats sum = sums[static_cast<uint64_t>(j) / kLanes];
        finish_some(finish, finish.bias ? sum + load(finish.bias + column + j) : sum, c, start + j,
                    count);
      });
    }
  });
}

template <int kRows, int kVectors>
ORTGRAD_INLINE void store_tile(const Product& product, Floats (&sums)[kRows][kVectors], int64_t row,
                               int64_t column) {
  constexpr int64_t kSameRow[kRows] = {};
  if (product.trims) {
    Floats spilled[kRows * kVectors];
    ORTGRAD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      ORTGRAD_UNROLL
      for (int j = 0; j < kVectors; ++j) spilled[i * kVectors + j] = sums[i][j];
    }
    return store_trimmed(product, spilled, row, kRows, column, kVectors);
  }
  const int64_t* rows = opaque(product.c_rows + row);
  const auto add = [](Floats& sum, const float* term) ORTGRAD_INLINE_LAMBDA { sum += load(term); };
  float* c = static_cast<float*>(product.c) + column;
  if (product.accumulate) for_each_sum(sums, c, rows, add);
  if (product.finish) {
    const Finish finish = *product.finish;
    if (finish.bias) for_each_sum(sums, finish.bias + column, kSameRow, add);
    if (finish.addend) {
      for_each_sum(sums, static_cast<const float*>(finish.addend) + column, rows, add);
    }
    for_each_sum(sums, c, kSameRow,
                 [&](Floats& sum, float*) ORTGRAD_INLINE_LAMBDA { sum = clamped(finish, sum); });
  }
  if (product.past_cache) {
    for_each_sum(sums, c, rows,
                 [](Floats sum, float* to) ORTGRAD_INLINE_LAMBDA { write_uncached(to, sum); });
  } else {
    for_each_sum(sums, c, rows,
                 [](Floats sum, float* to) ORTGRAD_INLINE_LAMBDA { store(to, sum); });
  }
}

// Points at rows of a, from `offset` on.
template <int kRows, class T>
ORTGRAD_INLINE void find_rows(const Product& product, int64_t row, int64_t offset,
                              const T* (&a)[kRows]) {
  const int64_t* rows = opaque(product.a_rows + row);
  const T* first = static_cast<const T*>(product.a) + offset;
  ORTGRAD_UNROLL
  for (int i = 0; i < kRows; ++i) a[i] = opaque(first + rows[i]);
}

template <class T, bool kPerLane, int kVectors>
struct VectorTile {
  static constexpr int kMostRows = kPerLane                       ? kDepthwiseTileRows
                                   : 2 * kVectors <= kTileVectors ? kNarrowTileRows
                                                                  : kTileRows;
  static constexpr int kColumns = kVectors * kLanes;

  template <int kRows>
  static ORTGRAD_INLINE void multiply(const Product& product, int64_t row, int64_t column) {
    const T* a[kRows];
    find_rows(product, row, kPerLane ? column : 0, a);
    Floats sums[kRows][kVectors] = {};
    for_each_step(product, column, [&](int64_t at, const float* b) ORTGRAD_INLINE_LAMBDA {
      Floats factors[kVectors];
      ORTGRAD_UNROLL
      for (int j = 0; j < kVectors; ++j) factors[j] = in_register(load(b + j * kLanes));
      ORTGRAD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        ORTGRAD_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          if constexpr (kPerLane) {
            sums[i][j] += load(a[i] + at + j * kLanes) * factors[j];
          } else {
            sums[i][j] += a[i][at] * factors[j];
          }
        }
      }
    });
    store_tile(product, sums, row, column);
  }
};

using Quad = float __attribute__((vector_size(16)));

// The totals of up to three vectors, followed by zeros.
template <int kCount>
ORTGRAD_INLINE Quad add_lanes(const Floats (&sums)[kCount]) {
  const auto sum = [&](int i) ORTGRAD_INLINE_LAMBDA { return i < kCount ? sums[i] : Floats{}; };
  const auto fold = [](Floats a, Floats b) ORTGRAD_INLINE_LAMBDA {
    return zip<0>(a, b, LaneIndices{}) + zip<1>(a, b, LaneIndices{});
  };
  const Floats quads = fold(fold(sum(0), sum(2)), fold(sum(1), Floats{}));
  Quad total{quads[0], quads[1], quads[2], quads[3]};
  ORTGRAD_UNROLL
  for (int i = 4; i < kLanes; i += 4)
    total += Quad{quads[i], quads[i + 1], quads[i + 2], quads[i + 3]};
  return total;
}

template <int kCount>
struct DotTile {
  static constexpr int kMostRows = kDotRows, kColumns = kCount;

  template <int kRows>
  static ORTGRAD_INLINE void multiply(const Product& product, int64_t row, int64_t column) {
    const float* a[kRows];
    find_rows(product, row, 0, a);
    const int64_t b_column = product.b_column;
    Floats sums[kRows][kColumns] = {};
    for_each_step(product, column, [&](int64_t at, const float* b) ORTGRAD_INLINE_LAMBDA {
      Floats factors[kColumns];
      ORTGRAD_UNROLL
      for (int j = 0; j < kColumns; ++j) factors[j] = in_register(load(b + j * b_column));
      ORTGRAD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats values = in_register(load(a[i] + at));
        ORTGRAD_UNROLL
        for (int j = 0; j < kColumns; ++j) sums[i][j] += values * factors[j];
      }
    });
    ORTGRAD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* c = static_cast<float*>(product.c) + product.c_rows[row + i] + column;
      const Quad totals = add_lanes(sums[i]);
      ORTGRAD_UNROLL
      for (int j = 0; j < kColumns; ++j) c[j] = product.accumulate ? c[j] + totals[j] : totals[j];
    }
  }
};

// Covers some columns, a whole number of tiles wide, and the rows from `row` on with `tiles` tiles.
// Their heights are evened out, because a low tile has too few sums to keep the multipliers busy.
template <class Tile, int kRows = Tile::kMostRows>
__attribute__((noinline)) void multiply_rows(const Product& product, int64_t first_column,
                                             int64_t end_column, int64_t row, int64_t tiles) {
  for (; tiles > 0 && product.rows - row > tiles * (kRows - 1); row += kRows, --tiles) {
    for (int64_t column = first_column; column < end_column; column += Tile::kColumns) {
      Tile::template multiply<kRows>(product, row, column);
    }
  }
  if constexpr (kRows > 1) {
    if (tiles > 0) multiply_rows<Tile, kRows - 1>(product, first_column, end_column, row, tiles);
  }
}

template <class Tile>
ORTGRAD_INLINE int64_t multiply_columns(const Product& product, int64_t first, int64_t end) {
  const int64_t covered = first + (end - first) / Tile::kColumns * Tile::kColumns;
  const int64_t tiles = (product.rows + Tile::kMostRows - 1) / Tile::kMostRows;
  if (covered > first) multiply_rows<Tile>(product, first, covered, 0, tiles);
  return covered;
}

// Whole panels first, and then one narrower tile.
template <class T, bool kPerLane, int kVectors = kTileVectors>
ORTGRAD_INLINE void multiply_vectors_from(const Product& product, int64_t column) {
  const int64_t end = (product.columns + kLanes - 1) / kLanes * kLanes;
  column = multiply_columns<VectorTile<T, kPerLane, kVectors>>(product, column, end);
  if constexpr (kVectors > 1) multiply_vectors_from<T, kPerLane, kVectors - 1>(product, column);
}

void multiply(const Product& product) { multiply_vectors_from<float, false>(product, 0); }

void multiply_lanes(const Product& product) {
  with_type(product.a_type,
            [&](auto element) { multiply_vectors_from<decltype(element), true>(product, 0); });
}

void multiply_dots(const Product& product) {
  int64_t column = multiply_columns<DotTile<3>>(product, 0, product.columns);
  column = multiply_columns<DotTile<2>>(product, column, product.columns);
  multiply_columns<DotTile<1>>(product, column, product.columns);
}

}  // namespace
}  // namespace ortgrad::cpu
