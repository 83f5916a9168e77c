// The movement operators that change a tensor's shape, and keep the order of its elements.
#include <algorithm>

#include "problem/error.h"
#include "problem/movement.h"

namespace ortgrad {
namespace {

Movement in_same_order(const Shape& y) {
  return {{y}, {{0, 0, {element_count(y)}, {0, {1}}, {0, {1}}}}};
}

}  // namespace

Movement reshape(const Shape& x, Shape target, bool allow_zero) {
  const Shape given = target;
  int64_t* open = nullptr;
  for (size_t axis = 0; axis < target.size(); ++axis) {
    if (target[axis] == 0 && !allow_zero) {
      require(axis < x.size(), "shape ", given, " copies an axis that ", x, " does not have");
      target[axis] = x[axis];
    } else if (target[axis] == -1) {
      require(!open, "shape ", given, " has more than one -1");
      *(open = &target[axis]) = 1;
    }
  }
  check_shape("shape", target);
  if (open) {
    require(element_count(target) > 0, "shape ", given, " is empty, so its -1 could be any size");
    *open = element_count(x) / element_count(target);
  }
  require(element_count(target) == element_count(x), "cannot reshape ", x, " to ", given);
  return in_same_order(target);
}

Movement flatten(const Shape& x, int64_t axis) {
  const bool last = axis == static_cast<int64_t>(x.size());
  const auto cut = last ? x.end() : x.begin() + checked_axis(axis, x.size());
  return in_same_order({element_count({x.begin(), cut}), element_count({cut, x.end()})});
}

Movement squeeze(const Shape& x, const Shape& axes) {
  constexpr int64_t kDropped = -1;
  Shape y = x;
  for (int64_t axis : axes) {
    const size_t place = checked_axis(axis, x.size());
    require(x[place] == 1, "axis ", axis, " of ", x, " is not of size 1");
    y[place] = kDropped;
  }
  y.erase(std::remove(y.begin(), y.end(), axes.empty() ? 1 : kDropped), y.end());
  return in_same_order(y);
}

Movement unsqueeze(const Shape& x, const Shape& axes) {
  std::vector<size_t> places = checked_axes(axes, x.size() + axes.size(), 0);
  std::sort(places.begin(), places.end());
  Shape y = x;
  for (size_t place : places) y.insert(y.begin() + place, 1);
  return in_same_order(y);
}

}  // namespace ortgrad
