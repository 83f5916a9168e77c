#include "cpu/conv/direct/tiling.h"

namespace ortgrad::cpu {
namespace {

// Under a tall filter, a flatter tile would stage mostly its halo.
constexpr int64_t kLeastRows = 3;

// Estimates a tile's phases along one axis: one for each remainder of a data gradient's stride, and
// one for each result whose window reaches the padding.
double phases_along(const ConvAxis& axis, Direction direction, const Blocks& tiles) {
  const bool forward = direction == Direction::kForward;
  const int64_t after = (axis.output - 1) * axis.stride + axis.reach() - axis.pad - axis.input;
  const int64_t padded =
      ceil_div(axis.pad, axis.stride) + ceil_div(std::max<int64_t>(after, 0), axis.stride);
  const double edges = std::min(forward ? padded : axis.reach() - 1, 2 * axis.kernel);
  return std::min<double>((forward ? 1 : axis.stride) + edges / tiles.count(), tiles.size);
}

}  // namespace

// The innermost axis is filled first, because it is the contiguous one.
Tiling::Tiling(const ConvProblem& problem, Direction direction, int64_t pixels) {
  const auto extent = [&](int i) {
    return direction == Direction::kForward ? problem.axes[i].output : problem.axes[i].input;
  };
  for (int i = kSpatialAxes - 1; i >= 0; --i) {
    const bool overlaps_above = i > 0 && problem.axes[i - 1].reach() > problem.axes[i - 1].stride;
    const int64_t kept = overlaps_above ? std::min(kLeastRows, extent(i - 1)) : 1;
    axes_[i] = Blocks::balanced(extent(i), pixels / kept);
    pixels = std::max<int64_t>(1, pixels / axes_[i].size);
  }
  images_ = Blocks::balanced(problem.batch, pixels);
  patch_pixels_ = images_.size;
  for (int i = 0; i < kSpatialAxes; ++i) {
    patch_pixels_ *= patch_extent(problem.axes[i], direction, axes_[i].size);
    phases_ *= phases_along(problem.axes[i], direction, axes_[i]);
  }
}

int64_t Tiling::count() const {
  if (listed_) return listed_->size();
  return images_.count() * axes_[0].count() * axes_[1].count() * axes_[2].count();
}

int64_t Tiling::tile_pixels() const {
  return images_.size * axes_[0].size * axes_[1].size * axes_[2].size;
}

Tile Tiling::operator[](int64_t index) const {
  if (listed_) return (*listed_)[index];
  Digits digits(index);
  Tile tile;
  for (int i = kSpatialAxes - 1; i >= 0; --i) tile.axes[i] = digits.next(axes_[i]);
  tile.images = digits.next(images_);
  return tile;
}

}  // namespace ortgrad::cpu
