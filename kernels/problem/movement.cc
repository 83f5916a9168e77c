#include "problem/movement.h"

#include <algorithm>
#include <numeric>

#include "problem/error.h"

namespace ortgrad {
namespace {

// Builds one move that writes the output in order, while `from` steps through the input with the
// shape `walk`.
Movement gather(const Shape& y, const Shape& walk, View from) {
  check_shape("the output's shape", y);
  return {{y}, {{0, 0, walk, std::move(from), dense_view(walk)}}};
}

Movement regroup(const Shape& cells, const Shape& order, const Shape& y) {
  check_shape("the shape in blocks", cells);
  return {{y}, transpose(cells, order).moves};
}

void check_blocks(const Shape& x, int64_t block) {
  require(x.size() == 4, "the input must have 4 axes, but has shape ", x);
  require(block > 0, "blocksize must be positive, not ", block);
  check_shape("the block", {block, block});
}

// Returns the first index and the length of a slice, by the clamping rules of ONNX Slice.
std::pair<int64_t, int64_t> span(int64_t size, int64_t start, int64_t end, int64_t step) {
  if (size == 0) return {0, 0};
  const int64_t backwards = step < 0;
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size - backwards);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, -backwards, size - backwards);
  if (backwards ? end >= start : end <= start) return {0, 0};
  return {start, (end - start + (backwards ? 1 : -1)) / step + 1};
}

}  // namespace

View dense_view(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return {0, std::move(strides)};
}

size_t checked_axis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  require(-count <= axis && axis < count, "axis ", axis, " is out of range for ", rank, " axes");
  return axis < 0 ? axis + count : axis;
}

std::vector<size_t> checked_axes(const Shape& axes, size_t rank, size_t count) {
  std::vector<size_t> places;
  for (size_t i = 0; i < (axes.empty() ? count : axes.size()); ++i) {
    const size_t place = checked_axis(axes.empty() ? static_cast<int64_t>(i) : axes[i], rank);
    require(!std::count(places.begin(), places.end(), place), "axes ", axes,
            " names an axis twice");
    places.push_back(place);
  }
  return places;
}

Movement transpose(const Shape& x, Shape order) {
  if (order.empty()) {
    order.resize(x.size());
    std::iota(order.rbegin(), order.rend(), 0);
  }
  require(order.size() == x.size(), "perm ", order, " does not fit shape ", x);
  const Shape strides = dense_view(x).strides;
  Shape y;
  View from{};
  for (size_t axis : checked_axes(order, x.size(), 0)) {
    y.push_back(x[axis]);
    from.strides.push_back(strides[axis]);
  }
  return gather(y, y, std::move(from));
}

Movement depth_to_space(const Shape& x, int64_t block, bool channels_lead) {
  check_blocks(x, block);
  require(x[1] % (block * block) == 0, "blocks of ", block, " do not divide the channels of ", x);
  const int64_t channels = x[1] / (block * block);
  check_shape("the output's shape", {x[2], block, x[3], block});
  const Shape y{x[0], channels, x[2] * block, x[3] * block};
  return channels_lead ? regroup({x[0], channels, block, block, x[2], x[3]}, {0, 1, 4, 2, 5, 3}, y)
                       : regroup({x[0], block, block, channels, x[2], x[3]}, {0, 3, 4, 1, 5, 2}, y);
}

Movement space_to_depth(const Shape& x, int64_t block, bool channels_lead) {
  check_blocks(x, block);
  require(x[2] % block == 0 && x[3] % block == 0, "blocks of ", block, " do not divide ", x);
  check_shape("the output's shape", {x[1], block, block});
  const int64_t height = x[2] / block, width = x[3] / block;
  return regroup({x[0], x[1], height, block, width, block},
                 channels_lead ? Shape{0, 1, 3, 5, 2, 4} : Shape{0, 3, 5, 1, 2, 4},
                 {x[0], x[1] * block * block, height, width});
}

Movement expand(const Shape& x, const Shape& target) {
  const size_t rank = std::max(x.size(), target.size());
  Shape own = x, y = target;
  own.insert(own.begin(), rank - x.size(), 1);
  y.insert(y.begin(), rank - target.size(), 1);
  View from = dense_view(own);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (y[axis] == 1) y[axis] = own[axis];
    if (own[axis] == 1) from.strides[axis] = 0;
    require(own[axis] == 1 || own[axis] == y[axis], "cannot expand ", x, " to ", target);
  }
  return gather(y, y, std::move(from));
}

Movement tile(const Shape& x, const Shape& repeats) {
  require(repeats.size() == x.size(), "repeats ", repeats, " does not fit shape ", x);
  const Shape strides = dense_view(x).strides;
  Shape y, walk;
  View from{};
  for (size_t axis = 0; axis < x.size(); ++axis) {
    walk.insert(walk.end(), {repeats[axis], x[axis]});
    check_shape("the shape in tiles", walk);
    from.strides.insert(from.strides.end(), {0, strides[axis]});
    y.push_back(repeats[axis] * x[axis]);
  }
  return gather(y, walk, std::move(from));
}

Movement slice(const Shape& x, const Shape& starts, const Shape& ends, const Shape& axes,
               const Shape& steps) {
  const size_t count = starts.size();
  const auto fits = [&](const Shape& list) { return list.empty() || list.size() == count; };
  require(ends.size() == count && fits(axes) && fits(steps),
          "starts, ends, axes and steps must have one length");
  const std::vector<size_t> places = checked_axes(axes, x.size(), count);
  Shape y = x;
  View from = dense_view(x);
  for (size_t i = 0; i < count; ++i) {
    const int64_t step = steps.empty() ? 1 : steps[i];
    require(step != 0, "a step cannot be 0");
    const auto [first, length] = span(x[places[i]], starts[i], ends[i], step);
    y[places[i]] = length;
    from.offset += first * from.strides[places[i]];
    if (length > 1) from.strides[places[i]] *= step;
  }
  return gather(y, y, std::move(from));
}

Movement concat(const std::vector<Shape>& parts, int64_t axis) {
  // As in ORT, the other sizes of an empty part do not matter.
  const auto filled = std::find_if(parts.begin(), parts.end(), element_count);
  const Shape& model = filled == parts.end() ? parts[0] : *filled;
  const size_t place = checked_axis(axis, model.size());
  Shape y = model;
  y[place] = 0;
  Movement movement;
  for (size_t i = 0; i < parts.size(); ++i) {
    Shape others = parts[i];
    if (others.size() == model.size()) others[place] = model[place];
    if (others != model && element_count(parts[i]) == 0) continue;
    require(others == model, "cannot join ", model, " and ", parts[i], " along axis ", axis);
    movement.moves.push_back(
        {static_cast<int>(i), 0, parts[i], dense_view(parts[i]), {y[place], {}}});
    y[place] += parts[i][place];
    check_shape("the output's shape", y);
  }
  const Shape strides = dense_view(y).strides;
  for (Move& move : movement.moves) move.to = {move.to.offset * strides[place], strides};
  movement.outputs = {y};
  return movement;
}

Movement split(const Shape& x, int64_t axis, Shape sizes, int64_t count, bool ragged) {
  const size_t place = checked_axis(axis, x.size());
  if (sizes.empty()) {
    sizes.assign(count, ceil_div(x[place], count));
    if (ragged) sizes.back() = x[place] - (count - 1) * sizes[0];
  }
  require(static_cast<int64_t>(sizes.size()) == count, "split ", sizes, " does not fit ", count,
          " outputs");
  Movement movement;
  View from = dense_view(x);
  int64_t left = x[place];
  for (int64_t size : sizes) {
    const bool last = movement.outputs.size() + 1 == sizes.size();
    require(last ? size == left : 0 <= size && size <= left, "cannot split axis ", axis, " of ", x,
            " into ", sizes);
    Shape y = x;
    y[place] = size;
    movement.moves.push_back(
        {0, static_cast<int>(movement.outputs.size()), y, from, dense_view(y)});
    movement.outputs.push_back(y);
    from.offset += size * from.strides[place];
    left -= size;
  }
  return movement;
}

}  // namespace ortgrad
