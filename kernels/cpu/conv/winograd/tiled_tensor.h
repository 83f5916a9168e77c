// The interface of a convolution's three tensors as operands of the Winograd GEMM, each of which is
// a matrix at every point.
#pragma once

#include "cpu/conv/prefetch_list.h"
#include "cpu/conv/winograd/transformer.h"

namespace ortgrad::cpu::winograd {

// The rows and columns of a block of matrices. Items are tiles, or the filter's depth channels.
struct Piece {
  int64_t group;
  Range items, channels;
  int64_t slice = 0;  // The split-K slice, for a weight gradient.
};

class TiledTensor {
 public:
  // These transform a piece to or from its matrices, in portions that stay in the L1 cache.
  virtual void transform_input(Transformer& transformer, const Piece& piece,
                               const Matrices& to) const = 0;
  virtual void transform_output(Transformer& transformer, const Matrices& from,
                                const Piece& piece) const = 0;
  // Lists for prefetching the memory of the tensor that either transform will touch.
  virtual void list_prefetches(const Piece& piece, PrefetchList& prefetches) const = 0;

 protected:
  ~TiledTensor() = default;

  static Matrices from_cell(const Matrices& matrices, int64_t row, int64_t column) {
    return {matrices.data + row * matrices.pitch + column, matrices.point_step, matrices.pitch};
  }
};

}  // namespace ortgrad::cpu::winograd
