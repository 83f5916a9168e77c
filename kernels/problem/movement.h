// The standard operators that only move data, each as its output shapes and some strided copies.
// Every function fails on settings that do not fit the shapes.
#pragma once

#include "problem/tensor.h"

namespace ortgrad {

// Where the elements of a walk lie in a tensor. Both count elements.
struct View {
  int64_t offset;
  Shape strides;
};

constexpr int kFill = -1;

struct Move {
  int input, output;  // The input may be kFill.
  Shape shape;
  View from, to;
};

// The moves write each element of each output once.
struct Movement {
  std::vector<Shape> outputs;
  std::vector<Move> moves;
};

View dense_view(const Shape& shape);
// From 0 to rank - 1. A negative one counts from the end.
size_t checked_axis(int64_t axis, size_t rank);
// The same for several, which must differ. None means the first `count`.
std::vector<size_t> checked_axes(const Shape& axes, size_t rank, size_t count);

// In reshaping.cc: these keep the order of the elements.
Movement reshape(const Shape& x, Shape target, bool allow_zero);
Movement flatten(const Shape& x, int64_t axis);
Movement squeeze(const Shape& x, const Shape& axes);
Movement unsqueeze(const Shape& x, const Shape& axes);

Movement transpose(const Shape& x, Shape order);
Movement depth_to_space(const Shape& x, int64_t block, bool channels_lead);
Movement space_to_depth(const Shape& x, int64_t block, bool channels_lead);
Movement expand(const Shape& x, const Shape& target);
Movement tile(const Shape& x, const Shape& repeats);
Movement slice(const Shape& x, const Shape& starts, const Shape& ends, const Shape& axes,
               const Shape& steps);
Movement concat(const std::vector<Shape>& parts, int64_t axis);
// Without `sizes`, the parts are equal, but for a shorter last one if `ragged`.
Movement split(const Shape& x, int64_t axis, Shape sizes, int64_t count, bool ragged);

// In padding.cc.
enum class PadMode { kConstant, kReflect, kEdge, kWrap };
Movement pad(const Shape& x, const Shape& pads, const Shape& axes, PadMode mode);

}  // namespace ortgrad
