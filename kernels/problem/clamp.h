// The clamp that ends a fused operator. NaN passes through it. Its gradient passes only where the
// output lies strictly inside each bound that is present.
#pragma once

#include <limits>

#include "problem/error.h"

namespace ortgrad {

// An absent bound is infinite. The struct has no member functions, so that code compiled for any
// instruction set may use it without sharing an inline function.
struct Clamp {
  static constexpr float kUnbounded = std::numeric_limits<float>::infinity();

  float lowest = -kUnbounded, highest = kUnbounded;
};

inline bool is_bounded(const Clamp& clamp) {
  return clamp.lowest != -Clamp::kUnbounded || clamp.highest != Clamp::kUnbounded;
}

template <class Attributes>
Clamp read_clamp(Attributes& node) {
  const Clamp clamp{node.real("lowest", -Clamp::kUnbounded),
                    node.real("highest", Clamp::kUnbounded)};
  require(clamp.lowest <= clamp.highest, "lowest must be at most highest, but ", clamp.lowest,
          " exceeds ", clamp.highest);
  return clamp;
}

}  // namespace ortgrad
