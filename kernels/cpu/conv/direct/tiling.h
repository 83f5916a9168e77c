// Cuts a convolution's result into boxes of pixels.
#pragma once

#include "cpu/conv/window.h"

namespace ortgrad::cpu {

class Tiling {
 public:
  Tiling() = default;
  // Cuts the result into tiles of at most `pixels` pixels.
  Tiling(const ConvProblem& problem, Direction direction, int64_t pixels);

  // Replaces the tiles with a list, which must outlive the tiling. The estimates do not change.
  void replace_by(const std::vector<Tile>& tiles) { listed_ = &tiles; }

  int64_t count() const;
  int64_t tile_pixels() const;
  double patch_pixels() const { return patch_pixels_; }
  // Estimates how many phases a tile has.
  double phases() const { return phases_; }
  Tile operator[](int64_t index) const;

 private:
  const std::vector<Tile>* listed_ = nullptr;
  Blocks images_;
  std::array<Blocks, kSpatialAxes> axes_;
  double patch_pixels_ = 0, phases_ = 1;
};

}  // namespace ortgrad::cpu
