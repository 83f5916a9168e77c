// Cuts a convolution's result into boxes of pixels.
#pragma once

#include "cpu/conv/window.h"

namespace ortgrad::cpu {

class Tiling {
 public:
  Tiling() = default;
  // Tiles of at most `pixels`.
  Tiling(const ConvProblem& problem, Direction direction, int64_t pixels);

  // Makes the tiles those of a list, which must outlive the tiling. The estimates stay as they
  // were.
  void replace_by(const std::vector<Tile>& tiles) { listed_ = &tiles; }

  int64_t count() const;
  int64_t tile_pixels() const;
  double patch_pixels() const { return patch_pixels_; }
  // About how many phases a tile has.
  double phases() const { return phases_; }
  Tile operator[](int64_t index) const;

 private:
  const std::vector<Tile>* listed_ = nullptr;
  Blocks images_;
  std::array<Blocks, kSpatialAxes> axes_;
  double patch_pixels_ = 0, phases_ = 1;
};

}  // namespace ortgrad::cpu
