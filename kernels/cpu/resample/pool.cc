// Max pooling has a kernel of its own. Average pooling and its gradient are separable, so they run
// as weighted sums with a table for each axis.
#include "cpu/resample/pool.h"

#include "cpu/resample/max_pool.h"
#include "cpu/resample/weighted_sums.h"

namespace ortgrad::cpu {
namespace {

float share(const PoolProblem& problem, const PoolAxis& axis, int64_t window) {
  return 1.0 / (problem.count_include_pad ? axis.padded_taps(window) : axis.window(window).count);
}

Taps averages(const PoolProblem& problem, const PoolAxis& axis) {
  Taps taps(axis.input);
  for (int64_t o = 0; o < axis.output; ++o) {
    const PoolWindow window = axis.window(o);
    const float weight = share(problem, axis, o);
    for (int64_t i = 0; i < window.count; ++i) taps.add(window.first + i * axis.dilation, weight);
    taps.end_output();
  }
  return taps;
}

// Returns the transpose of `averages`. It is built directly, because sorting all the taps of long
// windows would take much memory.
Taps shares(const PoolProblem& problem, const PoolAxis& axis) {
  Taps taps(axis.output);
  for (int64_t i = 0; i < axis.input; ++i) {
    const Range windows = windows_over(axis, {i, 1});
    for (int64_t o = windows.first; o < windows.end(); ++o) {
      const bool on_a_tap = (i + axis.pad - o * axis.stride) % axis.dilation == 0;
      if (on_a_tap) taps.add(o, share(problem, axis, o));
    }
    taps.end_output();
  }
  return taps;
}

std::vector<Taps> tables(const PoolProblem& problem,
                         Taps (*make)(const PoolProblem&, const PoolAxis&)) {
  std::vector<Taps> axes{Taps::copying(problem.batch)};
  for (const PoolAxis& axis : problem.axes) {
    const bool copies = axis.kernel == 1 && axis.stride == 1;
    axes.push_back(copies ? Taps::copying(axis.input) : make(problem, axis));
  }
  axes.insert(problem.channels_last ? axes.end() : axes.begin() + 1,
              Taps::copying(problem.channels));
  return axes;
}

}  // namespace

void pool(Runtime& runtime, const PoolProblem& problem, const Tensor& x, const Tensor& y) {
  if (y.size() == 0) return;
  if (problem.kind == PoolKind::kMax) return max_pool(runtime, problem, x, y);
  weighted_sums(runtime, tables(problem, averages), x, y);
}

void pool_grad(Runtime& runtime, const PoolProblem& problem, const Tensor& dy, const Tensor& x,
               const Tensor& dx) {
  if (dx.size() == 0) return;
  if (problem.kind == PoolKind::kMax) return max_pool_grad(runtime, problem, dy, x, dx);
  weighted_sums(runtime, tables(problem, shares), dy, dx);
}

}  // namespace ortgrad::cpu
