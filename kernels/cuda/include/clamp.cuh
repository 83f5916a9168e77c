// The clamp that ends a fused operator. An absent bound is NaN, and a NaN value passes through.
#pragma once

#include "common.cuh"

struct Clamp {
  float lowest, highest;

  DEVICE float operator()(float value) const {
    return value < lowest ? lowest : value > highest ? highest : value;
  }

  // The activation mask: whether the gradient passes through where the clamp gave this result.
  DEVICE bool passes(float result) const {
    return (result > lowest || lowest != lowest) && (result < highest || highest != highest);
  }
};
