#include "problem/resize.h"

#include <algorithm>
#include <cmath>

#include "problem/error.h"

namespace ortgrad {
namespace {

constexpr float kTieWidth = 1e-6f;

// Maps an output index to a position in the input. Every step rounds to float32, as it does in
// ORT's Resize.
float coordinate(CoordinateMode mode, float index, float scale, float input, float output) {
  switch (mode) {
    case CoordinateMode::kAsymmetric:
      return index / scale;
    case CoordinateMode::kTfHalfPixelForNn:
      return (index + 0.5f) / scale;
    case CoordinateMode::kAlignCorners:
      return output == 1 ? 0 : index * (input - 1) / (output - 1);
    case CoordinateMode::kHalfPixelSymmetric: {
      const float offset = input / 2 * (1 - output / (scale * input));
      return static_cast<float>(offset + (index + 0.5) / scale - 0.5);
    }
    case CoordinateMode::kPytorchHalfPixel:
      if (output == 1) return 0;
      break;
    case CoordinateMode::kHalfPixel:
      break;
  }
  return (index + 0.5f) / scale - 0.5f;
}

float round_coordinate(NearestMode mode, float position) {
  const float below = std::floor(position);
  if (mode == NearestMode::kFloor) return below;
  if (mode == NearestMode::kCeil) return std::ceil(position);
  if (std::fabs(position - below - 0.5f) > kTieWidth) return std::round(position);
  return mode == NearestMode::kRoundPreferFloor ? below : below + 1;
}

void check_input(const Shape& x) {
  require(!x.empty(), "X must have at least one axis");
  check_shape("the shape of X", x);
}

}  // namespace

bool ResizeProblem::copies(size_t axis) const {
  return x_shape == y_shape || (scales[axis] == 1 && x_shape[axis] == y_shape[axis]);
}

ResizeSource ResizeProblem::source(size_t axis, int64_t output_index) const {
  const int64_t input = x_shape[axis], output = y_shape[axis];
  if (scales[axis] == 1 || x_shape == y_shape) return {std::min(output_index, input - 1), 0};
  float position = coordinate(attributes.coordinates, output_index, scales[axis], input, output);
  if (attributes.rounding) position = round_coordinate(*attributes.rounding, position);
  if (!(position > 0)) return {0, 0};
  const auto index = static_cast<int64_t>(position);
  return index < input - 1 ? ResizeSource{index, position - std::floor(position)}
                           : ResizeSource{input - 1, 0};
}

ResizeProblem resize_from_scales(ResizeAttributes attributes, const Shape& x,
                                 const std::vector<float>& scales) {
  check_input(x);
  require(scales.size() == x.size(), "scales ", scales, " must have one value for each axis of X ",
          x);
  Shape y(x.size());
  for (size_t axis = 0; axis < x.size(); ++axis) {
    require(std::isfinite(scales[axis]) && scales[axis] > 0, "scales ", scales,
            " must be positive and finite");
    const float size = scales[axis] * static_cast<float>(x[axis]);
    require(size <= static_cast<float>(kMaxElements), "scales ", scales, " make Y too large");
    y[axis] = static_cast<int64_t>(size);
  }
  check_shape("the output shape", y);
  return {attributes, x, y, scales};
}

ResizeProblem resize_from_sizes(ResizeAttributes attributes, const Shape& x, const char* y_name,
                                const Shape& y) {
  check_input(x);
  require(y.size() == x.size(), y_name, " ", y, " must have the rank of X ", x);
  check_shape(y_name, y);
  std::vector<float> scales(x.size(), 1);
  for (size_t axis = 0; axis < x.size(); ++axis) {
    require(x[axis] > 0 || y[axis] == 0, "X ", x, " has an empty axis that ", y_name, " ", y,
            " would fill");
    if (x[axis] > 0) scales[axis] = static_cast<float>(y[axis]) / static_cast<float>(x[axis]);
  }
  return {attributes, x, y, scales};
}

}  // namespace ortgrad
