// What the sums and the maps over channels share.
#pragma once

#include "cpu/simd/strip.h"
#include "cpu/streaming_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kMostStrips = kMostColumns / kStrip;

template <class T>
struct Operands {
  const T *x, *dy, *gate;
  T* out;
  Floats lowest, highest;
  bool has_lowest, has_highest;

  explicit Operands(const ChannelOperands& given)
      : x(static_cast<const T*>(given.x)),
        dy(static_cast<const T*>(given.dy)),
        gate(static_cast<const T*>(given.gate)),
        out(static_cast<T*>(given.out)),
        lowest(splat(given.lowest)),
        highest(splat(given.highest)),
        has_lowest(given.lowest != -__builtin_inff()),
        has_highest(given.highest != __builtin_inff()) {}

  ORTGRAD_INLINE Strip gated_dy(int64_t at, int64_t count) const {
    Strip s = load_strip(dy + at, count);
    if (!gate) return s;
    const Strip y = load_strip(gate + at, count);
    if (has_lowest) s = {masked(s.a, y.a > lowest), masked(s.b, y.b > lowest)};
    if (has_highest) s = {masked(s.a, y.a < highest), masked(s.b, y.b < highest)};
    return s;
  }
};

template <bool kValue>
struct Flag {
  static constexpr bool value = kValue;
};

// Calls `body` with the operands in their type, and with a Flag that tells whether there is a dY.
template <class Body>
ORTGRAD_INLINE void with_operands(const ChannelOperands& given, Body body) {
  with_type(given.type, [&](auto element) {
    const Operands<decltype(element)> operands(given);
    given.dy ? body(operands, Flag<true>{}) : body(operands, Flag<false>{});
  });
}

}  // namespace
}  // namespace ortgrad::cpu
