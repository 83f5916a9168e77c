// Transforms staged tiles along every axis, with one pass for each.
#pragma once

#include "cpu/conv/winograd/tiles.h"
#include "cpu/runtime/runtime.h"

namespace ortgrad::cpu::winograd {

// Some items in scratch memory: adjacent tiles of an image, or the filters of some channels. A row
// is all the data at one position of the first two axes, and consists of equal runs of floats.
struct Staged {
  float* data;
  std::array<int64_t, kSpatialAxes> cell_steps;
  int64_t items, item_step, channels;
  int64_t runs, run_length;  // There is one run, or one for each item.
  bool reversed;             // Set if the cells are in the opposite order along every axis.
  bool outer_transformed;    // Set if the data is in the transformed domain along the outer axis.
};

// A worker's scratch memory for transforms.
class Transformer {
 public:
  Transformer(Runtime& runtime, const Tiles& tiles)
      : tiles_(tiles), staged_(runtime), planes_(runtime), rows_(runtime) {}

  // Returns memory in which to stage an operand's cells, with rows of `row_floats`.
  float* stage(Operand operand, int64_t row_floats);
  Window& window() { return window_; }

  // Item i becomes row i of every point's matrix, and the staged cells are overwritten. The output
  // transform does the reverse.
  void transform_input(Operand operand, const Staged& cells, const Matrices& matrices);
  void transform_output(Operand operand, const Matrices& matrices, const Staged& cells);

 private:
  class Passes;

  int64_t points(int axis) const { return tiles_.axes[axis].scheme->points; }

  const Tiles& tiles_;
  Workspace staged_, planes_, rows_;
  Window window_;
};

}  // namespace ortgrad::cpu::winograd
