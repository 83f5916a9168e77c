#include "cpu/conv/stage.h"

namespace ortgrad::cpu {

Pixels Stage::load(const Window& window, Channels channels) {
  if (!staged_) return {images_.floats_at({window.images, {}}, channels), images_.strides()};
  const auto& [depths, rows, columns] = window.axes;
  const Pixels patch =
      reserve(window.images.count, {depths.extent, rows.extent, columns.extent}, channels.count);
  images_.load_patch(window, channels, patch.data, patch.strides.axes.back());
  return patch;
}

Pixels Stage::load(const Tile& tile, Channels channels) {
  const Pixels pixels = reserve(tile, channels);
  if (staged_) images_.load_tile(tile, channels, pixels.data, pixels.strides.axes.back());
  return pixels;
}

Pixels Stage::reserve(const Tile& tile, Channels channels) {
  if (!staged_) return {images_.floats_at(tile, channels), images_.strides()};
  const auto& [depths, rows, columns] = tile.axes;
  return reserve(tile.images.count, {depths.count, rows.count, columns.count}, channels.count);
}

// A few channels lie densely, so that a row of taps is one segment. The vector that is stored for
// each pixel then runs into the next, which is stored later, and the last one needs room.
Pixels Stage::reserve(int64_t images, const std::array<int64_t, kSpatialAxes>& extents,
                      int64_t channels) {
  Strides strides{padded_ || channels >= simd_.lanes ? pixel_pitch(simd_, channels) : channels, {}};
  for (int i = kSpatialAxes - 1; i >= 0; --i) {
    strides.axes[i] = strides.image;
    strides.image *= extents[i];
  }
  return {memory_.reserve(images * strides.image + simd_.lanes), strides};
}

void Stage::fetch(const Window& window, Channels channels, Lookahead& lookahead) const {
  images_.for_each_line(window, channels,
                        [&](const MatrixView& line, int64_t, int64_t) { lookahead.add(line); });
}

void Stage::fetch(const Tile& tile, Channels channels, Lookahead& lookahead) const {
  images_.for_each_line(tile, channels,
                        [&](const MatrixView& line, int64_t, int64_t) { lookahead.add(line); });
}

}  // namespace ortgrad::cpu
