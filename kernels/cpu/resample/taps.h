// Linear maps that act on each axis of a tensor separately, as tables of weighted sources.
#pragma once

#include <vector>

#include "cpu/runtime/blocks.h"
#include "cpu/ukernels/streaming_kernels.h"

namespace ortgrad::cpu {

// For each output along an axis, the inputs that it sums. Neighbours whose taps differ only by a
// shift share them, so long windows take little room.
class Taps {
 public:
  explicit Taps(int64_t inputs) : inputs_(inputs) {}
  // An axis that is left as it is. It has no table.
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
  // The map of this axis and the one that follows it, seen as one.
  Taps joined(const Taps& inner) const;
  // Counts inputs in elements, of which each has `stride`.
  void scale(int64_t stride);

 private:
  int64_t inputs_, longest_ = 0;
  bool copies_ = false;
  std::vector<TapList> lists_;
  std::vector<WeightedTap> taps_;
  size_t open_ = 0;  // Where the taps of the output that is being built start.
};

// A tensor as planes of lines of cells. Lines run along the last axis that changes. Planes count
// the axes that are copied before the first that changes, and a cell holds those after the last.
struct LineLayout {
  explicit LineLayout(std::vector<Taps> axes);

  int64_t planes = 1, cell = 1;
  // Both tables have scaled inputs, and neither is a mere copy.
  Taps lines{1}, cells{1};
};

// Cuts the lines of an output into tasks. A line has `units` of `unit_size` elements, and making an
// element moves `weight`.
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
