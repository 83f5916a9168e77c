#include "cpu/conv/results.h"

namespace ortgrad::cpu {

Results::Results(const Microkernels& simd, const CorrelateOperands& operands, bool channels_last)
    : simd_(simd), epilogue_(operands.epilogue), images_(simd, operands.result, channels_last) {
  const Tensor& bias = epilogue_.bias;
  if (!bias) return;
  bias_.resize(bias.size() + simd.panel);
  simd.load({bias.data, bias.at(bias.size()), bias.type, 1, bias.size(), 0, 1}, bias_.data(), 0);
}

void Results::store_tile(const Tile& tile, Channels channels, const float* sums,
                         int64_t pitch) const {
  images_.for_each_line(tile, channels, [&](const MatrixView& to, int64_t offset, int64_t staged) {
    simd_.finish(sums + staged * pitch, pitch, finish_at(offset, channels.first, channels.step),
                 to);
  });
}

Finish Results::finish_at(int64_t offset, int64_t channel, int64_t channel_step) const {
  return {bias_.empty() ? nullptr : &bias_[channel], channel_step,
          epilogue_.addend ? epilogue_.addend.at(offset) : nullptr, epilogue_.clamp.lowest,
          epilogue_.clamp.highest};
}

}  // namespace ortgrad::cpu
