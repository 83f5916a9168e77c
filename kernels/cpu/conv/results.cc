#include "cpu/conv/results.h"

namespace ortgrad::cpu {

Results::Results(const Microkernels& simd, const CorrelateOperands& operands, bool channels_last)
    : simd_(simd), epilogue_(operands.epilogue), images_(simd, operands.result, channels_last) {
  const Tensor& bias = epilogue_.bias;
  if (!bias) return;
  bias_.resize(bias.size() + simd.nr);
  simd.load({bias.data, bias.at(bias.size()), bias.type, 1, bias.size(), 0, 1}, bias_.data(), 0);
}

void Results::store_tile(const Tile& tile, Channels channels, const float* sums,
                         int64_t pitch) const {
  images_.for_each_line(tile, channels, [&](const MatrixView& to, int64_t offset, int64_t staged) {
    simd_.store_with_epilogue(sums + staged * pitch, pitch,
                              epilogue_at(offset, channels.first, channels.step), to);
  });
}

Epilogue Results::epilogue_at(int64_t offset, int64_t channel, int64_t channel_step) const {
  return {bias_.empty() ? nullptr : &bias_[channel], channel_step,
          epilogue_.residual ? epilogue_.residual.at(offset) : nullptr, epilogue_.clamp.lowest,
          epilogue_.clamp.highest};
}

}  // namespace ortgrad::cpu
