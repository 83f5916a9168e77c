#include "cpu/conv/winograd/tiles.h"

namespace ortgrad::cpu::winograd {

Correlation Correlation::along(const ConvAxis& axis, Direction direction) {
  if (direction == Direction::kForward) {
    return {{axis.kernel, axis.stride, 1, 0}, axis.input, axis.output, axis.pad};
  }
  const int64_t padding = axis.kernel - 1 - axis.pad;
  const int64_t parity = (padding % axis.stride + axis.stride) % axis.stride;
  return {{axis.kernel, 1, axis.stride, parity},
          axis.output,
          axis.input,
          (padding - parity) / axis.stride};
}

bool Correlation::suits(const Scheme& scheme) const {
  const Sampling& other = scheme.sampling;
  return sampling.taps == other.taps && sampling.down == other.down && sampling.up == other.up &&
         sampling.parity == other.parity;
}

Range Correlation::window(int64_t result) const {
  const auto& [taps, down, up, parity] = sampling;
  const int64_t start = result * down - parity;
  if (up == 1) return clipped({start - padding, taps}, sources);
  const int64_t first = ceil_div(start, up), last = (start + taps - 1) / up;
  return clipped({first - padding, last + 1 - first}, sources);
}

}  // namespace ortgrad::cpu::winograd
