// Moves pieces of the data and of the filter between their tensors and the points' matrices, in
// portions that stay in the L1 cache.
#pragma once

#include "cpu/conv/contraction.h"
#include "cpu/conv/results.h"
#include "cpu/winograd/transformer.h"

namespace ortgrad::cpu::winograd {

// The rows and columns of a block of matrices. Items are tiles, or the filter's depth channels.
struct Piece {
  int64_t group;
  Range items, channels;
};

class TiledData {
 public:
  // Each group has `channels` channels.
  TiledData(const Microkernels& simd, const Tiles& tiles, Factor factor, int64_t channels,
            bool channels_last);

  void spread(Transformer& transformer, const Images& from, const Piece& piece,
              const Matrices& to) const;
  void gather(Transformer& transformer, const Matrices& from, const Piece& piece,
              const Results& to) const;

 private:
  struct Strip;
  template <class Body>
  void for_each_strip(Transformer& transformer, const Piece& piece, const Matrices& matrices,
                      Body body) const;

  const Microkernels& simd_;
  const Tiles& tiles_;
  Factor factor_;
  int64_t channels_, most_channels_;
};

class TiledFilter {
 public:
  TiledFilter(const Microkernels& simd, const Tiles& tiles, const Contraction& contraction,
              bool reversed)
      : simd_(simd), tiles_(tiles), contraction_(contraction), reversed_(reversed) {}

  // Values are rounded to `data_type` first, which is how a float32 master weight is used.
  void spread(Transformer& transformer, const Tensor& from, DType data_type, const Piece& piece,
              const Matrices& to) const;
  void gather(Transformer& transformer, const Matrices& from, const Piece& piece,
              const Tensor& to) const;

 private:
  template <class Body>
  void for_each_portion(Transformer& transformer, const Piece& piece, const Matrices& matrices,
                        Body body) const;

  const Microkernels& simd_;
  const Tiles& tiles_;
  const Contraction& contraction_;
  bool reversed_;
};

}  // namespace ortgrad::cpu::winograd
