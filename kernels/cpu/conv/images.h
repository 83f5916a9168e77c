// Copies boxes of pixels between tensors and scratch memory. The copies are always float32 and
// channels-last, so code beyond this need not know about element types or layouts.
#pragma once

#include <functional>

#include "cpu/conv/window.h"
#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu {

// The channels `first + i * step`.
struct Channels {
  int64_t first, step, count;
};

// Returns the floats from one staged pixel to the next. That is whole vectors, and never a large
// power of two, which would send all pixels to the same few cache sets.
int64_t pixel_pitch(const Microkernels& simd, int64_t channels);

// The elements from one image to the next, along each axis, and from one channel to the next.
struct Strides {
  int64_t image;
  std::array<int64_t, kSpatialAxes> axes;
  int64_t channel = 1;
};

class Images {
 public:
  Images(const Microkernels& simd, const Tensor& tensor, bool channels_last);

  Strides strides() const;
  // Returns the offset of the tile's first pixel, in the first of the channels.
  int64_t offset_of(const Tile& tile, Channels channels) const;
  void* at(const Tile& tile, Channels channels) const {
    return tensor_.at(offset_of(tile, channels));
  }
  DType type() const { return tensor_.type; }

  // Cells outside the tensor are staged as zeros.
  void load_patch(const Window& window, Channels channels, float* to, int64_t pitch) const;
  void load_tile(const Tile& tile, Channels channels, float* to, int64_t pitch) const;

  // A visitor receives evenly spaced pixels, their offset in the tensor, and the number of the
  // first in the tile.
  using LineVisitor = std::function<void(const MatrixView&, int64_t offset, int64_t staged)>;
  void for_each_line(const Tile& tile, Channels channels, const LineVisitor& visit) const;
  // Does the same for a patch, and skips its cells that lie outside the tensor.
  void for_each_line(const Window& window, Channels channels, const LineVisitor& visit) const;

 private:
  // Evenly spaced pixels of the tensor, and the staged pixel at which they start.
  struct Line {
    int64_t offset, step, count, staged;
  };
  template <class Move>
  class LineJoiner;

  template <class Visit, class Pad>
  void walk_patch(const Window& window, Channels channels, Visit visit, Pad visit_padding) const;
  int64_t offset(int64_t image, int64_t depth, int64_t row, int64_t column) const;
  MatrixView view(const Line& line, Channels channels) const;

  const Microkernels& simd_;
  const Tensor& tensor_;
  const void* end_;
  std::array<int64_t, kSpatialAxes> sizes_{1, 1, 1};
  int64_t image_stride_, pixel_stride_, channel_stride_;
};

}  // namespace ortgrad::cpu
