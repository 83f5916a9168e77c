#include "problem/reduction.h"

#include <algorithm>

#include "problem/error.h"

namespace ortgrad {

ReducedShapes reduce_over_axes(const Shape& full, const Shape& axes, bool keepdims) {
  constexpr int64_t kReduced = -1;
  const auto rank = static_cast<int64_t>(full.size());
  Shape kept = axes.empty() ? Shape(rank, kReduced) : full;
  for (int64_t axis : axes) {
    require(-rank <= axis && axis < rank, "axis ", axis, " is out of range for ", rank, " axes");
    int64_t& size = kept[axis < 0 ? axis + rank : axis];
    require(size != kReduced, "axes ", axes, " names an axis twice");
    size = kReduced;
  }
  Shape output;
  output.reserve(rank);
  for (int64_t& size : kept) {
    if (size != kReduced || keepdims) output.push_back(size == kReduced ? 1 : size);
    if (size == kReduced) size = 1;
  }
  return {std::move(kept), std::move(output)};
}

ReducedShapes reduce_to_shape(const Shape& full, const Shape& target) {
  const auto fits = [](int64_t own, int64_t size) { return own == 1 || own == size; };
  require(target.size() <= full.size() &&
              std::equal(target.rbegin(), target.rend(), full.rbegin(), fits),
          "shape ", target, " does not broadcast to ", full);
  return {target, target};
}

}  // namespace ortgrad
