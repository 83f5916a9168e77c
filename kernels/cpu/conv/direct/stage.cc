#include "cpu/conv/direct/stage.h"

namespace ortgrad::cpu {

Pixels Stage::load(const Window& window, Channels channels) {
  if (staging_ == Staging::kNone) return reserve({window.images, {}}, channels);
  const auto& [depths, rows, columns] = window.axes;
  const Pixels patch =
      reserve(window.images.count, {depths.extent, rows.extent, columns.extent}, channels.count);
  images_.for_each_line(window, channels, [&](MatrixView line, int64_t, int64_t staged) {
    const int64_t pitch = patch.strides.axes.back();
    if (staging_ != Staging::kPlanes)
      return simd_.load(line, patch.floats() + staged * pitch, pitch);
    std::swap(line.rows, line.columns);
    std::swap(line.row_stride, line.column_stride);
    simd_.load(line, patch.floats() + staged, patch.strides.channel);
  });
  return patch;
}

Pixels Stage::load(const Tile& tile, Channels channels) {
  const Pixels pixels = reserve(tile, channels);
  if (staging_ != Staging::kNone)
    images_.load_tile(tile, channels, pixels.floats(), pixels.strides.axes.back());
  return pixels;
}

Pixels Stage::reserve(const Tile& tile, Channels channels) {
  if (staging_ == Staging::kNone)
    return {images_.at(tile, channels), images_.type(), images_.strides()};
  const auto& [depths, rows, columns] = tile.axes;
  return reserve(tile.images.count, {depths.count, rows.count, columns.count}, channels.count);
}

// Lines are stored in whole vectors, so each may overrun into the next, which is stored later. The
// buffer has room for the overrun of the last.
Pixels Stage::reserve(int64_t images, const std::array<int64_t, kSpatialAxes>& extents,
                      int64_t channels) {
  const int64_t pitch = staging_ == Staging::kVectors ? pixel_pitch(simd_, channels) : channels;
  Strides strides{staging_ == Staging::kPlanes ? 1 : pitch, {}};
  for (int i = kSpatialAxes - 1; i >= 0; --i) {
    strides.axes[i] = strides.image;
    strides.image *= extents[i];
  }
  int64_t floats = images * strides.image;
  if (staging_ == Staging::kPlanes) {
    constexpr int64_t kLineFloats = kLineBytes / sizeof(float);
    // An odd number of cache lines between planes uses every cache set.
    strides.channel = (ceil_div(floats + simd_.lanes, kLineFloats) | 1) * kLineFloats;
    floats = channels * strides.channel;
  }
  return {memory_.reserve(floats + simd_.lanes), DType::kFloat32, strides};
}

Pixels Stage::aligned(const Pixels& pixels, const Tile& tile, Channels channels) {
  if (reinterpret_cast<uintptr_t>(pixels.data) % (simd_.lanes * sizeof(float)) == 0) return pixels;
  int64_t span = (tile.images.count - 1) * pixels.strides.image + channels.count;
  for (int i = 0; i < kSpatialAxes; ++i) span += (tile.axes[i].count - 1) * pixels.strides.axes[i];
  if (span > 4 * tile.pixels() * channels.count) return pixels;  // Mostly other pixels or channels.
  float* copy = memory_.reserve(span);
  std::copy_n(pixels.floats(), span, copy);
  return {copy, pixels.type, pixels.strides};
}

void Stage::list_prefetches(const Window& window, Channels channels,
                            PrefetchList& prefetches) const {
  images_.for_each_line(window, channels,
                        [&](const MatrixView& line, int64_t, int64_t) { prefetches.add(line); });
}

void Stage::list_prefetches(const Tile& tile, Channels channels, PrefetchList& prefetches) const {
  images_.for_each_line(tile, channels,
                        [&](const MatrixView& line, int64_t, int64_t) { prefetches.add(line); });
}

}  // namespace ortgrad::cpu
