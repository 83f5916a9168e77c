// Works out which source cells a tile of results needs, and where each tap finds them. A cell is a
// spatial position in a tensor, and a tap is one in the filter. Code beyond this need not know
// about strides, dilation, padding or the direction.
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

// The results along one axis of a tile that use the same taps. Results beside the padding have
// phases of their own, and so has each remainder of a data gradient's stride. So no multiply-add is
// wasted on a zero, and padding is never multiplied by Inf or NaN.
struct Phase {
  Run results;  // These are counted from the tile's first result.
  Run taps;     // These are positions along this axis of the filter, as it is stored.
  Run cells;    // Where each of those taps finds the source of the first result.
};

// One axis of the patch, which is the part of the source that a tile reads.
struct AxisWindow {
  std::vector<Run> runs;  // These runs of the source, laid end to end, make up the patch.
  int64_t extent = 0;     // The length of the patch.
  std::vector<Phase> phases;
  int64_t cell_step = 1;  // The cells from one result of a phase to the next.

  // Computes the runs and phases for some results. Cells are numbered within the patch if it is
  // `staged`, and otherwise within the source itself.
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

// Estimates the length of the patch for `results` results along an axis.
int64_t patch_extent(const ConvAxis& axis, Direction direction, int64_t results);

}  // namespace ortgrad::cpu
