#include "cpu/winograd/tiles.h"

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

int64_t TiledAxis::step(Factor factor) const {
  if (factor == &Scheme::result) return scheme->result.cells;
  return scheme->result.cells * scheme->sampling.down / scheme->sampling.up;
}

Range TiledAxis::cells(Factor factor, Range tiles) const {
  const int64_t padding = factor == &Scheme::source ? correlation.padding : 0;
  return {tiles.first * step(factor) - padding,
          (tiles.count - 1) * step(factor) + (scheme->*factor).cells};
}

}  // namespace ortgrad::cpu::winograd
