// The filter transform of W, and the output transform that gives dW. Each depth channel is a row of
// the GEMM's matrices.
#pragma once

#include "cpu/conv/contraction.h"
#include "cpu/conv/winograd/tiled_tensor.h"

namespace ortgrad::cpu::winograd {

class TiledFilter final : public TiledTensor {
 public:
  // Values are rounded to `data_type` before the transform, which is how a float32 master weight is
  // used. A weight gradient's slices after the first are written to `later_slices`.
  TiledFilter(const Microkernels& simd, const Tiles& tiles, const Contraction& contraction,
              const Tensor& filter, bool reversed, DType data_type, float* later_slices = nullptr)
      : simd_(simd),
        tiles_(tiles),
        contraction_(contraction),
        filter_(filter),
        reversed_(reversed),
        data_type_(data_type),
        later_slices_(later_slices) {}

  void transform_input(Transformer& transformer, const Piece& piece,
                       const Matrices& to) const override;
  void transform_output(Transformer& transformer, const Matrices& from,
                        const Piece& piece) const override;
  void list_prefetches(const Piece& piece, PrefetchList& prefetches) const override;

 private:
  template <class Body>
  void for_each_portion(Transformer& transformer, const Piece& piece, const Matrices& matrices,
                        Body body) const;
  Tensor slice(int64_t index) const;

  const Microkernels& simd_;
  const Tiles& tiles_;
  const Contraction& contraction_;
  const Tensor& filter_;
  bool reversed_;
  DType data_type_;
  float* later_slices_;
};

}  // namespace ortgrad::cpu::winograd
