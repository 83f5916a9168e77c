// One checked description of a convolution, shared by its three directions and by every device.
#pragma once

#include <array>

#include "problem/tensor.h"

namespace ortgrad {

constexpr int kSpatialAxes = 3;

enum class AutoPad { kNotSet, kValid, kSameUpper, kSameLower };
enum class Math { kFast, kStrict, kTf32 };

// A node's attributes as given. An empty list stands for the default.
struct ConvAttributes {
  Shape strides, pads, dilations, kernel_shape;
  AutoPad auto_pad = AutoPad::kNotSet;
  int64_t group = 1;
  bool channels_last = false, filter_channels_last = false;
  bool flip_filter = false;
  Math math = Math::kFast;

  // Checks all that can be checked before shapes are known.
  void check() const;
};

// One spatial axis. Output `o` reads input `o * stride + tap * dilation - pad`.
struct ConvAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad = 0;

  int64_t reach() const { return (kernel - 1) * dilation + 1; }
};

struct ConvProblem {
  int64_t batch = 0, in_channels = 0, out_channels = 0, groups = 1;
  int spatial_rank = 0;
  std::array<ConvAxis, kSpatialAxes> axes;  // A lower rank has leading axes of size one.
  bool channels_last = false, filter_channels_last = false;
  bool flip_filter = false;
  Math math = Math::kFast;

  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  Shape y_shape() const;
};

// Checks the shapes and resolves the padding. `x_name` is what errors call the shape of X.
ConvProblem make_conv_problem(const ConvAttributes& attributes, const char* x_name, const Shape& x,
                              const Shape& w);

// Returns the shape of dW, which follows from dY, X and `kernel_shape`.
Shape filter_shape(const ConvAttributes& attributes, const Shape& dy, const Shape& x);

}  // namespace ortgrad
