// Cuts a convolution's result into boxes of pixels.
#pragma once

#include "cpu/conv/window.h"

namespace ortgrad::cpu {

class Tiling {
 public:
  Tiling() = default;
  // Tiles of at most `pixels`.
  Tiling(const ConvProblem& problem, Direction direction, int64_t pixels);

  int64_t count() const;
  int64_t tile_pixels() const;
  double patch_pixels() const { return patch_pixels_; }
  // About how many phases a tile has.
  double phases() const { return phases_; }
  Tile operator[](int64_t index) const;

 private:
  Blocks images_;
  std::array<Blocks, kSpatialAxes> axes_;
  double patch_pixels_ = 0, phases_ = 1;
};

}  // namespace ortgrad::cpu
