// X, Y or a gradient of one, whose items are its tiles.
#pragma once

#include "cpu/conv/results.h"
#include "cpu/winograd/tiled_tensor.h"

namespace ortgrad::cpu::winograd {

class TiledData final : public TiledTensor {
 public:
  // Each group has `channels` channels. Only what has `results` can be gathered.
  TiledData(const Microkernels& simd, const Tiles& tiles, Factor factor, const Tensor& tensor,
            int64_t channels, bool channels_last, const Results* results = nullptr);

  void spread(Transformer& transformer, const Piece& piece, const Matrices& to) const override;
  void gather(Transformer& transformer, const Matrices& from, const Piece& piece) const override;
  void foresee(const Piece& piece, Lookahead& lookahead) const override;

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
  Factor factor_;
  const Tensor& tensor_;
  Images images_;
  int64_t channels_;
  bool channels_last_;
  const Results* results_;
};

}  // namespace ortgrad::cpu::winograd
