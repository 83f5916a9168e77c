// The clamp that ends a fused operator. An absent bound is infinite, and NaN passes through.
#pragma once

#include "common.cuh"

struct Clamp {
  float lowest, highest;

  DEVICE float operator()(float value) const {
    return value < lowest ? lowest : value > highest ? highest : value;
  }
};
