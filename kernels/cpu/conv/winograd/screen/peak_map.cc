#include "cpu/conv/winograd/screen/peak_map.h"

namespace ortgrad::cpu::winograd {
namespace {

constexpr int64_t kMostPixels = 16384;   // The maps of a band stay in the L2 cache.
constexpr int64_t kLeastFloats = 32768;  // Reading less would not repay a task.
constexpr int64_t kBandsWanted = 4;

}  // namespace

// Bands are as large as the limits allow, because neighbours read their common cells twice.
Bands::Bands(const Tiles& tiles, int64_t channels) : images_(tiles.images) {
  int64_t tile_pixels = 1;
  for (const TiledAxis& axis : tiles.axes) tile_pixels *= axis.step(&Scheme::source);
  const int64_t shared_out =
      std::max(tiles.count() / kBandsWanted, kLeastFloats / (tile_pixels * channels));
  int64_t room = std::min(shared_out, kMostPixels / tile_pixels);
  for (int axis = kSpatialAxes - 1; axis >= 0; --axis) {
    axes_[axis] = Blocks::balanced(tiles.axes[axis].tiles(), room);
    room /= axes_[axis].size;
  }
}

Tile Bands::operator[](int64_t index) const {
  Digits digits(index);
  const Range columns = digits.next(axes_[2]), rows = digits.next(axes_[1]);
  const Range depths = digits.next(axes_[0]);
  return {{digits.rest(), 1}, {depths, rows, columns}};
}

void PixelMap::cover(const Tile& box) {
  box_ = box;
  memory_.reserve(box.pixels() + simd_.lanes);
}

void PixelMap::clear(const Tile& box) {
  cover(box);
  std::fill(begin(), end(), 0.0f);
}

void PixelMap::measure(const Images& tensor, const Tile& box, Channels channels) {
  cover(box);
  if (box.pixels() == 0) return;
  tensor.for_each_line(box, channels, [&](const MatrixView& line, int64_t, int64_t first) {
    simd_.winograd.row_peaks(line, begin() + first);
  });
}

float PixelMap::largest() const {
  if (box_.pixels() == 0) return 0;
  float peak[kLineFloats];
  simd_.winograd.row_peaks({begin(), end(), DType::kFloat32, 1, box_.pixels(), 0, 1}, peak);
  return peak[0];
}

}  // namespace ortgrad::cpu::winograd
