// How a convolution is cut into Winograd's tiles. Strides, padding and the direction end here.
#pragma once

#include "cpu/conv/window.h"
#include "cpu/winograd_kernels.h"

namespace ortgrad::cpu::winograd {

// One of the three factors of a scheme.
using Factor = Transform Scheme::*;

// The data gradient is a correlation too: with the filter reversed, over dY spaced out by zeros.
struct Correlation {
  Sampling sampling;
  int64_t sources, results;
  int64_t padding;  // Source cells before the first. A negative number skips some.

  static Correlation along(const ConvAxis& axis, Direction direction);
  bool suits(const Scheme& scheme) const;
};

struct TiledAxis {
  Correlation correlation;
  const Scheme* scheme;

  int64_t tiles() const { return ceil_div(correlation.results, scheme->result.cells); }
  // The cells from one tile to the next.
  int64_t step(Factor factor) const;
  // The cells that some tiles cover, which may lie outside the tensor.
  Range cells(Factor factor, Range tiles) const;
};

// Tiles are numbered image by image, the last axis fastest.
struct Tiles {
  int64_t images;
  std::array<TiledAxis, kSpatialAxes> axes;

  int64_t count() const { return images * axes[0].tiles() * axes[1].tiles() * axes[2].tiles(); }
  // The first to be spread and the last to be gathered. The last axis always has a later pass.
  int outer_axis() const { return axes[0].scheme->points > 1 ? 0 : 1; }
  int64_t points() const {
    return axes[0].scheme->points * axes[1].scheme->points * axes[2].scheme->points;
  }
};

}  // namespace ortgrad::cpu::winograd
