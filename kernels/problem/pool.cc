#include "problem/pool.h"

#include <algorithm>

#include "problem/error.h"

namespace ortgrad {
namespace {

bool pads_to_same(AutoPad mode) {
  return mode == AutoPad::kSameUpper || mode == AutoPad::kSameLower;
}

// Returns an axis with the fields that follow from the attributes alone.
PoolAxis attributed_axis(const ConvAttributes& window, size_t index) {
  const size_t rank = window.kernel_shape.size();
  const auto item = [](const char* name, const Shape& values, size_t count, size_t i,
                       int64_t none) {
    require(values.empty() || values.size() == count, name, " ", values, " must have ", count,
            " values");
    return values.empty() ? none : values[i];
  };
  PoolAxis axis;
  axis.kernel = window.kernel_shape[index];
  axis.stride = item("strides", window.strides, rank, index, 1);
  axis.dilation = item("dilations", window.dilations, rank, index, 1);
  axis.pad = item("pads", window.pads, 2 * rank, index, 0);
  axis.pad_end = item("pads", window.pads, 2 * rank, rank + index, 0);
  return axis;
}

void place_windows(PoolAxis& axis, const PoolAttributes& attributes) {
  require(axis.input > 0, "X has an empty spatial axis");
  if (pads_to_same(attributes.window.auto_pad)) {
    const int64_t total = axis.kernel - 1 - (axis.input - 1) % axis.stride;
    axis.pad = attributes.window.auto_pad == AutoPad::kSameUpper ? total / 2 : total - total / 2;
    axis.pad_end = total - axis.pad;
  }
  const int64_t padded = axis.pad + axis.input + axis.pad_end, slack = padded - axis.reach();
  // As in ORT, a lone window may overhang by less than a stride.
  require(slack > -axis.stride, "the window spans ", axis.reach(), " cells of only ", padded);
  const int64_t rounding = attributes.ceil_mode ? axis.stride - 1 : 0;
  axis.output = (std::max<int64_t>(slack, 0) + rounding) / axis.stride + 1;
  if ((axis.output - 1) * axis.stride >= axis.pad + axis.input) --axis.output;
  for (int64_t o = 0; axis.dilation > axis.input && o < axis.output; ++o) {
    require(axis.window(o).count > 0, "a dilated window covers nothing but padding");
  }
}

}  // namespace

void PoolAttributes::check() const {
  window.check();
  const size_t rank = window.kernel_shape.size();
  require(rank > 0, "attribute kernel_shape is required");
  require(rank <= kSpatialAxes, "kernel_shape ", window.kernel_shape, " must have 1 to 3 values");
  for (size_t i = 0; i < rank; ++i) {
    const PoolAxis axis = attributed_axis(window, i);
    require(std::max(axis.pad, axis.pad_end) < axis.kernel,
            "pads must be smaller than kernel_shape");
    require(!pads_to_same(window.auto_pad) || (axis.dilation == 1 && axis.stride <= axis.kernel),
            "SAME padding takes no dilation, and no stride beyond the kernel");
  }
}

PoolWindow PoolAxis::window(int64_t index) const {
  const int64_t start = index * stride - pad;
  if (start >= 0 && start + reach() <= input) return {start, kernel};
  const int64_t skipped = start < 0 ? ceil_div(-start, dilation) : 0;
  return {start + skipped * dilation,
          std::min(kernel, ceil_div(input - start, dilation)) - skipped};
}

int64_t PoolAxis::padded_taps(int64_t index) const {
  return std::min(kernel, ceil_div(pad + input + pad_end - index * stride, dilation));
}

PoolProblem make_pool_problem(const PoolAttributes& attributes, const Shape& x) {
  const size_t rank = attributes.window.kernel_shape.size();
  require(x.size() == rank + 2, "X ", x, " must have rank ", rank + 2);
  const bool last = attributes.window.channels_last;
  PoolProblem problem{
      attributes.kind, last, attributes.count_include_pad, x[0], last ? x.back() : x[1], {}, x};
  for (size_t i = 0; i < rank; ++i) {
    PoolAxis& axis = problem.axes[kSpatialAxes - rank + i] = attributed_axis(attributes.window, i);
    const size_t index = i + (last ? 1 : 2);
    axis.input = x[index];
    place_windows(axis, attributes);
    problem.y_shape[index] = axis.output;
  }
  check_shape("the output shape", problem.y_shape);
  return problem;
}

}  // namespace ortgrad
