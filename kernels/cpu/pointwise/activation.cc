#include "cpu/pointwise/activation.h"

#include "cpu/pointwise/pointwise.h"

namespace ortgrad::cpu {

Activation::Activation(Runtime& runtime, const Program& program, const Tensor& tensor)
    : kernels_(runtime.simd().pointwise),
      result_(program.results[0]),
      tensors_{tensor},
      inputs_{tensors_.data(), nullptr, tensor.shape},
      grid_(program, inputs_, inputs_.shape),
      schedule_(kernels_, program, inputs_, grid_, tensors_.data()),
      interpreter_(runtime, schedule_, grid_, inputs_, tensors_.data()) {}

void Activation::apply(int64_t offset, int64_t rows, int64_t row_stride, int64_t length) {
  if (row_stride == length) length *= rows, rows = 1;
  const Tensor& tensor = tensors_[0];
  for (int64_t row = 0; row < rows; ++row, offset += row_stride) {
    for (int64_t done = 0; done < length; done += grid_.block_size()) {
      Block block;
      block.rows = block.size = std::min(grid_.block_size(), length - done);
      block.offsets[0] = block.offsets[kResult] = offset + done;
      interpreter_.run_cached(block);
      const float* values = interpreter_.value(result_, block);
      void* to = tensor.at(offset + done);
      if (values != to) kernels_.narrow(values, block.size, tensor.type, to);
    }
  }
}

void activate(Runtime& runtime, const Program& program, const Tensor& tensor) {
  const std::array<Tensor, kMostInputs> tensors{tensor};
  pointwise(runtime, program, {tensors.data(), nullptr, tensor.shape}, &tensor);
}

}  // namespace ortgrad::cpu
