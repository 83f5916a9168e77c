// Holds one operand of the Winograd GEMM after its transform. It is transformed once and shared, or
// by each worker as needed.
#pragma once

#include <optional>

#include "cpu/conv/filter_cache.h"
#include "cpu/conv/winograd/tiled_tensor.h"

namespace ortgrad::cpu::winograd {

// The layout of a transformed block, which has a matrix for each point.
struct BlockLayout {
  int64_t pitch, point_step;

  BlockLayout(const Microkernels& simd, int64_t items, int64_t channels);
  Matrices at(float* data) const { return {data, point_step, pitch}; }
};

class TransformedOperand {
 public:
  TransformedOperand(const Microkernels& simd, const Tiles& tiles, const TiledTensor& tensor,
                     Blocks items, Blocks channels);

  // Transforms every block now, unless `cache` already has them.
  void share(Runtime& runtime, int64_t groups, FilterCache* cache);

  const BlockLayout& layout() const { return layout_; }
  int64_t block(int64_t group, int64_t item_block, int64_t channel_block) const {
    return (group * channels_.count() + channel_block) * items_.count() + item_block;
  }
  Matrices shared_block(int64_t block) const;
  void transform_input(Transformer& transformer, int64_t block, const Matrices& to) const {
    tensor_.transform_input(transformer, piece_of(block), to);
  }
  void list_prefetches(int64_t block, PrefetchList& prefetches) const;

 private:
  Piece piece_of(int64_t block) const;
  void transform_all(Runtime& runtime, int64_t blocks, float* to) const;

  const Tiles& tiles_;
  const TiledTensor& tensor_;
  const Blocks items_, channels_;
  const BlockLayout layout_;
  const int64_t block_floats_;
  std::optional<PackedFloats> shared_;
};

}  // namespace ortgrad::cpu::winograd
