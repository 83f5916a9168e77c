// Measures each pixel's peak, its largest magnitude over a group's channels, one band at a time.
#pragma once

#include "cpu/conv/images.h"
#include "cpu/conv/winograd/tiles.h"
#include "cpu/runtime/runtime.h"

namespace ortgrad::cpu::winograd {

// Cuts each image into boxes of tiles, which are the tasks of a screening.
class Bands {
 public:
  // A pixel of the source has `channels` channels in all.
  Bands(const Tiles& tiles, int64_t channels);

  int64_t count() const { return images_ * axes_[0].count() * axes_[1].count() * axes_[2].count(); }
  // The band's ranges count tiles.
  Tile operator[](int64_t index) const;

 private:
  int64_t images_;
  std::array<Blocks, kSpatialAxes> axes_;
};

// Holds one float for each pixel of a box in an image. Coordinates are those of the image.
class PixelMap {
 public:
  explicit PixelMap(Runtime& runtime) : simd_(runtime.simd()), memory_(runtime) {}

  // Covers a box with zeros.
  void clear(const Tile& box);
  // Covers a box inside the tensor with the peaks of its pixels. A NaN counts as infinity.
  void measure(const Images& tensor, const Tile& box, Channels channels);

  const Tile& box() const { return box_; }
  float* begin() const { return memory_.data(); }
  float* end() const { return begin() + box_.pixels(); }
  float* at(int64_t depth, int64_t row, int64_t column) const {
    const auto& [depths, rows, columns] = box_.axes;
    return begin() + ((depth - depths.first) * rows.count + row - rows.first) * columns.count +
           column - columns.first;
  }
  float largest() const;

  // Reduces a strip of the box to one row: each column becomes `initial` combined with its values.
  template <class Combine>
  void fold_columns(Range depths, Range rows, float initial, Combine combine,
                    std::vector<float>& folded) const {
    const Range columns = box_.axes[2];
    folded.assign(columns.count, initial);
    for (int64_t depth = depths.first; depth < depths.end(); ++depth) {
      for (int64_t row = rows.first; row < rows.end(); ++row) {
        std::transform(folded.begin(), folded.end(), at(depth, row, columns.first), folded.begin(),
                       combine);
      }
    }
  }

 private:
  void cover(const Tile& box);

  const Microkernels& simd_;
  Workspace memory_;
  Tile box_{};
};

}  // namespace ortgrad::cpu::winograd
