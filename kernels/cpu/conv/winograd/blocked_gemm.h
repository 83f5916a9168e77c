// All three directions are one matrix product for each point, between two spread factors. This
// cuts those products into blocks that stay in the cache from spreading to gathering.
#pragma once

#include "cpu/conv/filter_cache.h"
#include "cpu/conv/winograd/tiled_tensor.h"

namespace ortgrad::cpu::winograd {

constexpr int64_t kNearFloats = 225 << 10;  // What a core's own cache is trusted to keep.

// Rows are tiles and the depth is channels, or the reverse in a weight gradient.
struct Blocking {
  int64_t groups;
  Blocks rows, columns, depth;
  bool left_transposed;
  // A task takes one block of rows, a band of the column blocks and a slice of the depth blocks.
  Blocks bands, slices;
  // A shared factor is spread whole beforehand. Otherwise each task spreads the blocks it needs.
  bool shares_left, shares_right;

  int64_t tasks() const { return groups * rows.count() * bands.count() * slices.count(); }
  // If a spread block of rows serves just one product, the sums take its place in the cache.
  bool overwrites_left() const {
    return !left_transposed && !shares_left && slices.size == 1 && bands.size == 1;
  }
  // What a worker holds for each point.
  int64_t held_floats() const {
    const int64_t left = shares_left ? 0 : rows.size * depth.size, sums = rows.size * columns.size;
    const int64_t right = shares_right ? 0 : depth.size * columns.size;
    return (overwrites_left() ? std::max(left, sums) : left + sums) + right;
  }
};

struct GemmOperands {
  const TiledTensor &left, &right, &product;
  FilterCache* right_cache;  // Null unless `right` is a constant.
};

void run_blocked_gemm(Runtime& runtime, const Tiles& tiles, const Blocking& blocking,
                      const GemmOperands& operands);

}  // namespace ortgrad::cpu::winograd
