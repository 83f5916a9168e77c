// Which input cells each output cell of a resize reads. docs/operators.md states the rule.
#pragma once

#include <optional>

#include "problem/tensor.h"

namespace ortgrad {

enum class CoordinateMode {
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kAlignCorners,
  kAsymmetric,
  kTfHalfPixelForNn,
};
enum class NearestMode { kRoundPreferFloor, kRoundPreferCeil, kFloor, kCeil };

struct ResizeAttributes {
  CoordinateMode coordinates = CoordinateMode::kHalfPixel;
  std::optional<NearestMode> rounding;  // This is empty for a linear resize.
};

// An output lies at input `index` plus the fraction `beyond`, which is zero for a nearest resize.
struct ResizeSource {
  int64_t index;
  float beyond;
};

struct ResizeProblem {
  ResizeAttributes attributes;
  Shape x_shape, y_shape;
  std::vector<float> scales;

  // True if every cell of the axis maps to itself.
  bool copies(size_t axis) const;
  ResizeSource source(size_t axis, int64_t output_index) const;
};

ResizeProblem resize_from_scales(ResizeAttributes attributes, const Shape& x,
                                 const std::vector<float>& scales);
// `y_name` is what errors call the resized shape.
ResizeProblem resize_from_sizes(ResizeAttributes attributes, const Shape& x, const char* y_name,
                                const Shape& y);

}  // namespace ortgrad
