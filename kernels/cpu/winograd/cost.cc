#include "cpu/winograd/cost.h"

namespace ortgrad::cpu::winograd {
namespace {

double transform_cycles(const Tiles& tiles, Factor factor) {
  double cycles = 0, done = 1;
  const auto cells = [&](int axis) {
    const bool overlaps = axis == kSpatialAxes - 1 && factor == &Scheme::source;
    return overlaps ? tiles.axes[axis].step(factor) : (tiles.axes[axis].scheme->*factor).cells;
  };
  double waiting = cells(0) * cells(1) * cells(2);
  cycles += 2 * waiting;
  for (int axis = 0; axis < kSpatialAxes; ++axis) {
    const Scheme& scheme = *tiles.axes[axis].scheme;
    waiting /= cells(axis);
    if (scheme.points > 1 || axis == kSpatialAxes - 1) {
      cycles += done * waiting * std::max<double>(scheme.points, (scheme.*factor).operations / 2.0);
    }
    done *= scheme.points;
  }
  return cycles;
}

double step_cycles(const Microkernels& simd, int64_t rows, int64_t columns) {
  const int64_t tiles = ceil_div(rows, simd.winograd.tile_rows);
  const auto panel = [&](int64_t width) {
    const double height = static_cast<double>(rows) / tiles, vectors = ceil_div(width, simd.lanes);
    return tiles * std::max({height * vectors / 2, (height + vectors + 1) / 2, 4.0});
  };
  return columns / simd.panel * panel(simd.panel) +
         (columns % simd.panel ? panel(columns % simd.panel) : 0);
}

template <class Cost>
double sum_over(const Blocks& blocks, Cost cost) {
  return (blocks.count() - 1) * cost(blocks.size) + cost(blocks[blocks.count() - 1].count);
}

}  // namespace

CostModel::CostModel(const Microkernels& simd, const Tiles& tiles, const Extents& extents)
    : simd_(simd),
      extents_(extents),
      points_(tiles.points()),
      left_(transform_cycles(tiles, &Scheme::source)),
      right_(transform_cycles(tiles, extents.weight_gradient ? &Scheme::result : &Scheme::filter)),
      sums_(transform_cycles(tiles, extents.weight_gradient ? &Scheme::filter : &Scheme::result)) {}

double CostModel::least_cycles() const {
  const double rows = extents_.rows, columns = extents_.columns, depth = extents_.depth;
  const double transforms = rows * depth * (left_ + points_) +
                            depth * columns * (right_ + points_) +
                            rows * columns * (sums_ + points_);
  return extents_.groups * (points_ * depth * step_cycles(simd_, extents_.rows, extents_.columns) +
                            transforms / simd_.lanes);
}

std::vector<double> CostModel::features(const Blocking& b) const {
  const double rows = extents_.rows, columns = round_up(extents_.columns, simd_.lanes),
               depth = extents_.depth, P = points_;
  const double steps = sum_over(b.rows, [&](int64_t h) {
    return sum_over(b.columns, [&](int64_t w) { return step_cycles(simd_, h, w); });
  });
  const double runs = sum_over(b.depth, [](int64_t d) { return double(ceil_div(d, kRunSteps)); });
  const double L = rows * depth / simd_.lanes, R = depth * columns / simd_.lanes,
               S = rows * columns / simd_.lanes;
  const bool held = b.slices.size == 1;
  const double nl = b.shares_left ? 1 : held ? b.bands.count() : b.columns.count();
  const double nr = b.shares_right ? 1 : b.rows.count(), ns = b.slices.count();
  const double bl = P * b.rows.size * b.depth.size, br = P * b.depth.size * b.columns.size,
               bs = P * b.rows.size * b.columns.size;
  const double miss = std::clamp((bl + br + bs) / 131072 - 0.5, 0.0, 1.5) / 1.5;
  std::vector<double> f{
      P * depth * steps,
      P * runs * steps,
      P * runs * b.rows.count() * ceil_div(extents_.columns, simd_.panel),
      nl * L * left_,
      nr * R * right_,
      ns * S * sums_,
      miss * P * ((b.shares_left ? 0 : nl * L) + (b.shares_right ? 0 : nr * R)),
      miss * P * ns * S,
      P * (b.shares_left * L + b.shares_right * R),
      P * (b.shares_left * L * b.columns.count() + b.shares_right * R * b.rows.count()),
      miss * P * S * (b.depth.count() - ns),
      b.left_transposed ? nl * depth * b.rows.count() * left_ : nl * rows * b.depth.count() * left_,
      nr * depth * b.columns.count() * right_,
      ns * rows * b.columns.count() * sums_};
  for (double& x : f) x *= b.groups;
  return f;
}

double CostModel::cycles(const Blocking& blocking) const {
  static const double w[] = {1, 4, 30, 1, 1, 1, 2, 2, 4, 1, 1, .5, .5, .5};
  const auto f = features(blocking);
  double sum = 0;
  for (size_t i = 0; i < f.size(); ++i) sum += w[i] * f[i];
  return sum * (1 + 2.0 / blocking.tasks());
}

double direct_cycles(const Microkernels& simd, const ConvProblem& problem) {
  double pixels = problem.batch, taps = 1;
  for (const ConvAxis& axis : problem.axes) {
    pixels *= axis.output;
    taps *= std::min(axis.kernel, axis.input + (axis.output - 1) * axis.stride);
  }
  const double vectors = static_cast<double>(problem.out_channels) / simd.lanes;
  return (pixels * 0.55 + 4) * taps * vectors * (problem.in_channels / problem.groups);
}

}  // namespace ortgrad::cpu::winograd
