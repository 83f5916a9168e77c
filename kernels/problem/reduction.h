// Which axes a Reduce node removes, and how.
#pragma once

#include "problem/tensor.h"

namespace ortgrad {

enum class ReduceKind { kSum, kMean, kMax };

struct ReducedShapes {
  Shape kept;    // Broadcasts to the full shape: 1, or absent, on every reduced axis.
  Shape output;  // The shape of the output, which has the same elements as `kept`.
};

// An empty list of axes reduces all of them.
ReducedShapes reduce_over_axes(const Shape& full, const Shape& axes, bool keepdims);
ReducedShapes reduce_to_shape(const Shape& full, const Shape& target);

}  // namespace ortgrad
