// Linear maps that act on each axis of a tensor separately, as tables of weighted sources.
#pragma once

#include <vector>

#include "cpu/runtime/blocks.h"
#include "cpu/ukernels/streaming_kernels.h"

namespace ortgrad::cpu {

// Lists the weighted inputs that each output along an axis sums. Neighbouring outputs whose taps
// differ only by a shift share one list, so long windows take little memory.
class Taps {
 public:
  explicit Taps(int64_t inputs) : inputs_(inputs) {}
  // Returns the identity map of an axis, which has no table.
  static Taps copying(int64_t size);

  // Adds an input to the output that is being built. Inputs must come in rising order.
  void add(int64_t input, float weight);
  void end_output();

  bool copies() const { return copies_; }
  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return copies_ ? inputs_ : static_cast<int64_t>(lists_.size()); }
  int64_t longest() const { return longest_; }
  TapTable table(int64_t first_output = 0) const {
    return {lists_.data() + first_output, taps_.data()};
  }

  // Calls `visit(input, weight)` for each tap of an output.
  template <class Visit>
  void for_each_tap(int64_t output, Visit visit) const {
    if (copies_) return visit(output, 1.0f);
    const TapList& list = lists_[output];
    for (int64_t i = list.first; i < list.first + list.count; ++i) {
      visit(list.base + taps_[i].offset, taps_[i].weight);
    }
  }

  Taps transposed() const;
  // Returns the map of this axis and the next, flattened into one axis.
  Taps joined(const Taps& inner) const;
  // Converts input indices into offsets, given that inputs are `stride` elements apart.
  void scale(int64_t stride);

 private:
  int64_t inputs_, longest_ = 0;
  bool copies_ = false;
  std::vector<TapList> lists_;
  std::vector<WeightedTap> taps_;
  size_t open_ = 0;  // The first tap of the output that is being built.
};

// Views a tensor as [planes, lines, cells, cell]. A line runs along the last axis that is
// resampled. The copied axes before the first resampled one make the planes, and those after the
// last make a cell.
struct LineLayout {
  explicit LineLayout(std::vector<Taps> axes);

  int64_t planes = 1, cell = 1;
  // Both tables give offsets in elements, and both are explicit even if they only copy.
  Taps lines{1}, cells{1};
};

// Cuts the lines of an output into tasks. A line has `units` pieces of `unit_size` elements, and
// each output element reads about `weight` inputs.
class LineTasks {
 public:
  struct Task {
    Range lines, units, elements;  // `elements` is a part of a unit that is too large for one task.
  };

  LineTasks(const LineLayout& layout, int64_t units, int64_t unit_size, int64_t weight);
  int64_t count() const { return elements_.count() * units_.count() * lines_.count(); }
  Task operator[](int64_t index) const;

 private:
  Blocks elements_, units_, lines_;
};

}  // namespace ortgrad::cpu
