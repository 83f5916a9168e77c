// Cuts a convolution into Winograd tiles. Code beyond this need not know about strides, padding or
// the direction.
#pragma once

#include "cpu/conv/window.h"
#include "cpu/ukernels/winograd_kernels.h"

namespace ortgrad::cpu::winograd {

// Returns the part of a range that lies in an axis of `size` cells.
inline Range clipped(Range range, int64_t size) {
  const int64_t first = std::clamp<int64_t>(0, range.first, range.end());
  return {first, std::clamp(size, first, range.end()) - first};
}

// Selects one of the three operands of a scheme: the source, the filter or the result.
using Operand = Transform Scheme::*;

// One axis of the problem as a correlation. The data gradient is one too, with the filter reversed
// and dY spaced out by zeros.
struct Correlation {
  Sampling sampling;
  int64_t sources, results;
  int64_t padding;  // The zeros before the first source cell. A negative number skips cells.

  static Correlation along(const ConvAxis& axis, Direction direction);
  bool suits(const Scheme& scheme) const;
  // Returns the source cells that a result reads, less the padding.
  Range window(int64_t result) const;
};

struct TiledAxis {
  Correlation correlation;
  const Scheme* scheme;

  int64_t tiles() const { return ceil_div(correlation.results, scheme->result.cells); }
  // Returns the cells from one tile to the next.
  int64_t step(Operand operand) const {
    const int64_t results = scheme->result.cells;
    if (operand == &Scheme::result) return results;
    return scheme->sampling.up > 1 ? results / scheme->sampling.up
                                   : results * scheme->sampling.down;
  }
  // Returns the cells that some tiles cover, which may lie outside the tensor.
  Range cells(Operand operand, Range tiles) const {
    const int64_t padding = operand == &Scheme::source ? correlation.padding : 0;
    return {tiles.first * step(operand) - padding,
            (tiles.count - 1) * step(operand) + (scheme->*operand).cells};
  }
  // Returns those of them that lie inside it.
  Range cells_inside(Operand operand, Range tiles) const {
    return clipped(cells(operand, tiles), size(operand));
  }
  int64_t size(Operand operand) const {
    return operand == &Scheme::source ? correlation.sources : correlation.results;
  }
};

// Tiles are numbered image by image, the last axis fastest.
struct Tiles {
  int64_t images;
  std::array<TiledAxis, kSpatialAxes> axes;

  int64_t count() const { return images * axes[0].tiles() * axes[1].tiles() * axes[2].tiles(); }
  // Returns the axis that an input transform takes first, and an output transform last. It is never
  // the last axis, which always has a pass of its own.
  int outer_axis() const { return axes[0].scheme->points > 1 ? 0 : 1; }
  int64_t points() const {
    return axes[0].scheme->points * axes[1].scheme->points * axes[2].scheme->points;
  }
  int64_t results() const {
    return axes[0].scheme->result.cells * axes[1].scheme->result.cells *
           axes[2].scheme->result.cells;
  }
  // These return the cells that a box of tiles covers, as those of an axis do.
  Tile cells(Operand operand, const Tile& box) const {
    return {box.images,
            {axes[0].cells(operand, box.axes[0]), axes[1].cells(operand, box.axes[1]),
             axes[2].cells(operand, box.axes[2])}};
  }
  Tile cells_inside(Operand operand, const Tile& box) const {
    return clipped(operand, cells(operand, box));
  }
  // Returns the part of a box of cells that lies inside the tensor.
  Tile clipped(Operand operand, const Tile& cells) const {
    const auto along = [&](int i) {
      return winograd::clipped(cells.axes[i], axes[i].size(operand));
    };
    return {cells.images, {along(0), along(1), along(2)}};
  }
};

}  // namespace ortgrad::cpu::winograd
