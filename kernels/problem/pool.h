// One checked description of a pooling, shared by its two directions and by every device.
#pragma once

#include "problem/conv.h"

namespace ortgrad {

enum class PoolKind { kMax, kAverage };

struct PoolAttributes {
  PoolKind kind = PoolKind::kMax;
  ConvAttributes window;  // The kernel, its placement and the layout are as in convolution.
  bool ceil_mode = false, count_include_pad = false;

  // Checks all that can be checked before shapes are known.
  void check() const;
};

// The taps of one window that fall on the input: `count` cells from `first` on, a dilation apart.
struct PoolWindow {
  int64_t first, count;
};

struct PoolAxis : ConvAxis {
  int64_t pad_end = 0;

  // Returns the taps of output `index` that fall on the input. There is always at least one.
  PoolWindow window(int64_t index) const;
  // How many taps fall on the input or its padding. A last window may overhang both.
  int64_t padded_taps(int64_t index) const;
};

struct PoolProblem {
  PoolKind kind;
  bool channels_last, count_include_pad;
  int64_t batch, channels;
  std::array<PoolAxis, kSpatialAxes> axes;  // A lower rank has leading axes of size one.
  Shape y_shape;
};

PoolProblem make_pool_problem(const PoolAttributes& attributes, const Shape& x);

}  // namespace ortgrad
