// The standard operators that only move data, each as its output shapes and some strided copies.
// Every function fails on settings that do not fit the shapes.
#pragma once

#include "problem/tensor.h"

namespace ortgrad {

// A strided view of a tensor. The offset and the strides count elements.
struct View {
  int64_t offset;
  Shape strides;
};

constexpr int kFill = -1;

struct Move {
  int input, output;  // The input is kFill for a move that writes a constant.
  Shape shape;
  View from, to;
};

// The outputs of a node and the moves that fill them, which write each element exactly once.
struct Movement {
  std::vector<Shape> outputs;
  std::vector<Move> moves;
};

View dense_view(const Shape& shape);
// Returns the axis as a number from 0 to rank - 1. A negative axis counts from the end.
size_t checked_axis(int64_t axis, size_t rank);
// Does the same for several axes, which must differ. An empty list means the first `count` axes.
std::vector<size_t> checked_axes(const Shape& axes, size_t rank, size_t count);

// These keep the order of the elements. They are in reshaping.cc.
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
// Without `sizes` the parts are equal, except that `ragged` allows a shorter last one.
Movement split(const Shape& x, int64_t axis, Shape sizes, int64_t count, bool ragged);

// In padding.cc.
enum class PadMode { kConstant, kReflect, kEdge, kWrap };
Movement pad(const Shape& x, const Shape& pads, const Shape& axes, PadMode mode);

}  // namespace ortgrad
