// For a tile of results: which source cells it needs, and where each tap finds them. Strides,
// dilation, padding and the direction all end here.
#pragma once

#include <array>
#include <vector>

#include "cpu/runtime/blocks.h"
#include "problem/conv.h"

namespace ortgrad::cpu {

// Forward reads X to make Y. Backward reads dY to make dX.
enum class Direction { kForward, kBackward };

// The coordinates `first + i * step`.
struct Run {
  int64_t first, step, count;
};

// Results of a tile that meet the same taps. Results beside the padding have phases of their own,
// as has each remainder of a data gradient's stride, so no product is ever wasted on a zero, and
// padding is never multiplied by Inf or NaN.
struct Phase {
  Run results;  // Counted from the tile's first.
  Run taps;     // Along this axis of the filter, as it is stored.
  Run cells;    // Where each of those taps finds the source of the first result.
};

struct AxisWindow {
  std::vector<Run> runs;  // Of the source. Laid end to end, they make up this axis of the patch.
  int64_t extent = 0;     // Of the patch.
  std::vector<Phase> phases;
  int64_t cell_step = 1;  // From one result of a phase to the next.

  // Cells are counted in the patch if it is `staged`, and otherwise in the source itself.
  void cover(const ConvAxis& axis, Direction direction, bool flip_filter, Range results,
             bool staged);

 private:
  void list_phases(const ConvAxis& axis, Direction direction, Range results);
  void lay_out_patch(bool staged);
};

struct Tile {
  Range images;
  std::array<Range, kSpatialAxes> axes;

  int64_t pixels() const { return images.count * axes[0].count * axes[1].count * axes[2].count; }
};

using Phases = std::array<const Phase*, kSpatialAxes>;

struct Window {
  Range images;
  std::array<AxisWindow, kSpatialAxes> axes;

  void cover(const ConvProblem& problem, Direction direction, const Tile& tile, bool staged);
  int64_t pixels() const { return images.count * axes[0].extent * axes[1].extent * axes[2].extent; }

  template <class Body>
  void for_each_phase(Body body) const {
    for (const Phase& depth : axes[0].phases) {
      for (const Phase& row : axes[1].phases) {
        for (const Phase& column : axes[2].phases) body(Phases{&depth, &row, &column});
      }
    }
  }
};

// About how long the patch is for `results` results along an axis.
int64_t patch_extent(const ConvAxis& axis, Direction direction, int64_t results);

}  // namespace ortgrad::cpu
