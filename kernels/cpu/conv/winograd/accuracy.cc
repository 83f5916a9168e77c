#include "cpu/conv/winograd/accuracy.h"

#include <cmath>
#include <numeric>

namespace ortgrad::cpu::winograd {
namespace {

constexpr double kPromise = 1e-5;
// A plan may expect this much with a random filter, which leaves room for uneven data.
constexpr double kMostError = kPromise / 2;
// It may expect this much with the worst even filter, which leaves room for a nearly even one.
constexpr double kMostWorstError = kPromise * 0.9;

constexpr double kRoundingError = 2.6e-8;   // The root mean square of one float32 rounding.
constexpr double kTransformRoundings = 10;  // What the transforms add, in roundings of a sum.

// A sum of n random terms is as wrong as n / 2 roundings of its result.
double typical_error(Summation sum, double noise_gain) {
  return kRoundingError *
         std::sqrt(noise_gain * ((sum.run_steps + sum.runs) / 2.0 + kTransformRoundings));
}

// If the first term outweighs the rest, all n roundings are of that size.
double worst_error(Summation sum, double noise_gain) {
  return kRoundingError * std::sqrt(noise_gain * (sum.run_steps + sum.runs + kTransformRoundings));
}

}  // namespace

bool is_accurate(const Request& request, const Tiles& tiles, Summation sum) {
  double gain = 1, worst_gain = 1;
  for (const TiledAxis& axis : tiles.axes) {
    gain *= axis.scheme->noise.typical;
    worst_gain *= axis.scheme->noise.worst_even;
  }
  return typical_error(sum, gain) <= kMostError &&
         (request.weight_gradient || worst_error(sum, worst_gain) <= kMostWorstError);
}

// Two taps can add no more noise together than if they were equal up to scale in every channel.
bool is_accurate_for(const Plan& plan, const std::vector<double>& tap_energies) {
  const int64_t taps = tap_energies.size();
  std::vector<double> norms(taps);
  for (int64_t tap = 0; tap < taps; ++tap) norms[tap] = std::sqrt(tap_energies[tap]);

  // The quadratic form is a product of one matrix for each axis, which are applied in turn.
  std::vector<double> mapped = norms, next(taps);
  int64_t step = taps;
  for (const TiledAxis& axis : plan.tiles.axes) {
    const int64_t count = axis.scheme->sampling.taps;
    step /= count;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t i = tap / step % count;
      next[tap] = 0;
      for (int64_t j = 0; j < count; ++j) {
        next[tap] += axis.scheme->noise.by_taps[i][j] * mapped[tap + (j - i) * step];
      }
    }
    mapped.swap(next);
  }
  const double gain = std::inner_product(norms.begin(), norms.end(), mapped.begin(), 0.0) /
                      std::accumulate(tap_energies.begin(), tap_energies.end(), 0.0);
  const Blocks& depth = plan.blocking.depth;
  return worst_error(Summation::over(depth, depth.count()), gain) <= kPromise;
}

}  // namespace ortgrad::cpu::winograd
