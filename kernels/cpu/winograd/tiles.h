// How a convolution is cut into Winograd's tiles. Strides, padding and the direction end here.
#pragma once

#include "cpu/conv/window.h"
#include "cpu/winograd_kernels.h"

namespace ortgrad::cpu::winograd {

// Returns the part of a range that lies in an axis of `size` cells.
inline Range clipped(Range range, int64_t size) {
  const int64_t first = std::clamp<int64_t>(0, range.first, range.end());
  return {first, std::clamp(size, first, range.end()) - first};
}

// One of the three factors of a scheme.
using Factor = Transform Scheme::*;

// The data gradient is a correlation too: with the filter reversed, over dY spaced out by zeros.
struct Correlation {
  Sampling sampling;
  int64_t sources, results;
  int64_t padding;  // Source cells before the first. A negative number skips some.

  static Correlation along(const ConvAxis& axis, Direction direction);
  bool suits(const Scheme& scheme) const;
  // Returns the source cells that a result reads, less the padding.
  Range window(int64_t result) const;
};

struct TiledAxis {
  Correlation correlation;
  const Scheme* scheme;

  int64_t tiles() const { return ceil_div(correlation.results, scheme->result.cells); }
  // The cells from one tile to the next.
  int64_t step(Factor factor) const {
    const int64_t results = scheme->result.cells;
    if (factor == &Scheme::result) return results;
    return scheme->sampling.up > 1 ? results / scheme->sampling.up
                                   : results * scheme->sampling.down;
  }
  // The cells that some tiles cover, which may lie outside the tensor.
  Range cells(Factor factor, Range tiles) const {
    const int64_t padding = factor == &Scheme::source ? correlation.padding : 0;
    return {tiles.first * step(factor) - padding,
            (tiles.count - 1) * step(factor) + (scheme->*factor).cells};
  }
  // Returns those of them that lie inside it.
  Range cells_inside(Factor factor, Range tiles) const {
    return clipped(cells(factor, tiles), size(factor));
  }
  int64_t size(Factor factor) const {
    return factor == &Scheme::source ? correlation.sources : correlation.results;
  }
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
  int64_t results() const {
    return axes[0].scheme->result.cells * axes[1].scheme->result.cells *
           axes[2].scheme->result.cells;
  }
  // These return the cells that a box of tiles covers, as those of an axis do.
  Tile cells(Factor factor, const Tile& box) const {
    return {box.images,
            {axes[0].cells(factor, box.axes[0]), axes[1].cells(factor, box.axes[1]),
             axes[2].cells(factor, box.axes[2])}};
  }
  Tile cells_inside(Factor factor, const Tile& box) const {
    return clipped(factor, cells(factor, box));
  }
  // Returns the part of a box of cells that lies inside the tensor.
  Tile clipped(Factor factor, const Tile& cells) const {
    const auto along = [&](int i) {
      return winograd::clipped(cells.axes[i], axes[i].size(factor));
    };
    return {cells.images, {along(0), along(1), along(2)}};
  }
};

}  // namespace ortgrad::cpu::winograd
