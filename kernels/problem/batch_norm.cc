#include "problem/batch_norm.h"

#include "problem/error.h"

namespace ortgrad {

ChannelLayout channel_layout(const Shape& shape, bool channels_last) {
  require(shape.size() >= 2 && shape.size() <= 5, "X ", shape, " must have rank 2 to 5");
  const auto channels = channels_last ? shape.end() - 1 : shape.begin() + 1;
  return {element_count(Shape(shape.begin(), channels)), *channels,
          element_count(Shape(channels + 1, shape.end()))};
}

void BatchNormAttributes::check() const {
  require(epsilon >= 0, "epsilon must be at least 0, not ", epsilon);
}

}  // namespace ortgrad
