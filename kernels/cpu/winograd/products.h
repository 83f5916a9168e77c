// All three directions are one matrix product for each point, between two spread factors. This
// cuts those products into blocks that stay in the cache from spreading to gathering.
#pragma once

#include "cpu/winograd/factors.h"

namespace ortgrad::cpu::winograd {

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
};

// The memory of a block of matrices.
struct BlockLayout {
  int64_t pitch, point_step, floats;

  BlockLayout(const Microkernels& simd, int64_t points, int64_t items, int64_t channels);
  Matrices at(float* data) const { return {data, point_step, pitch}; }
};

using Spread = std::function<void(Transformer&, const Piece&, const Matrices&)>;
using Gather = std::function<void(Transformer&, const Matrices&, const Piece&, int64_t slice)>;

void multiply_blocks(Runtime& runtime, const Tiles& tiles, const Blocking& blocking,
                     const Spread& left, const Spread& right, const Gather& gather);

}  // namespace ortgrad::cpu::winograd
