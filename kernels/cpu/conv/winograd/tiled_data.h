// The input and output transforms of X, Y or a gradient of one. Each tile is a row of the GEMM's
// matrices.
#pragma once

#include "cpu/conv/results.h"
#include "cpu/conv/winograd/tiled_tensor.h"

namespace ortgrad::cpu::winograd {

class TiledData final : public TiledTensor {
 public:
  // Each group has `channels` channels. The output transform needs `results`.
  TiledData(const Microkernels& simd, const Tiles& tiles, Operand operand, const Tensor& tensor,
            int64_t channels, bool channels_last, const Results* results = nullptr);

  void transform_input(Transformer& transformer, const Piece& piece,
                       const Matrices& to) const override;
  void transform_output(Transformer& transformer, const Matrices& from,
                        const Piece& piece) const override;
  void list_prefetches(const Piece& piece, PrefetchList& prefetches) const override;

 private:
  struct Strip;
  struct OuterPass;
  template <class Body>
  void for_each_row(Range items, int64_t most_tiles, Body body) const;
  template <class Body>
  void for_each_strip(Transformer& transformer, const Piece& piece, const Matrices& matrices,
                      Body body) const;
  OuterPass outer_pass(const Strip& strip) const;
  void clear_padding(const Strip& strip) const;

  const Microkernels& simd_;
  const Tiles& tiles_;
  Operand operand_;
  const Tensor& tensor_;
  Images images_;
  int64_t channels_;
  bool channels_last_;
  const Results* results_;
};

}  // namespace ortgrad::cpu::winograd
