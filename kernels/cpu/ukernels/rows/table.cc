// Layer norm, softmax and their gradients, compiled once for each instruction set. Each makes
// several passes over a row while that is in the first-level cache, so memory is read only once.
// Rows go through each pass in small groups: one row's sum is a chain of dependent additions, and
// the chains of a group overlap.
#include "cpu/ukernels/pointwise/math.h"
#include "cpu/ukernels/row_kernels.h"
#include "cpu/ukernels/simd/hints.h"

namespace ortgrad::cpu {
namespace {

constexpr int kGroup = 4;

template <int kDistance, int... kLane>
ORTGRAD_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

// Combines all the lanes, and returns the result in each of them.
template <int kDistance = kLanes / 2, class Combine>
ORTGRAD_INLINE Floats fold_lanes(Floats x, Combine combine) {
  x = combine(x, swap_lanes<kDistance>(x, LaneIndices{}));
  if constexpr (kDistance > 1) x = fold_lanes<kDistance / 2>(x, combine);
  return x;
}

ORTGRAD_INLINE Floats total(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) ORTGRAD_INLINE_LAMBDA { return a + b; });
}

ORTGRAD_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// One vector of a row. The last may have fewer than kLanes elements.
struct Place {
  int64_t column, count;

  // Replaces the lanes that lie beyond the row.
  ORTGRAD_INLINE Floats inside(Floats values, float otherwise = 0) const {
    if (count >= kLanes) return values;
    return lane_numbers(LaneIndices{}) < static_cast<int32_t>(count) ? values : splat(otherwise);
  }
  ORTGRAD_INLINE Floats of(const float* parameters) const {
    return load_some(parameters + column, count);
  }
};

template <int kRows>
struct Group {
  static constexpr int kCount = kRows;
  int64_t first, width, tensor_size;

  ORTGRAD_INLINE Floats get(const float* tensor, int row, Place at) const {
    return load_some(tensor + first + row * width + at.column, at.count, tensor + tensor_size);
  }
  ORTGRAD_INLINE void put(float* tensor, int row, Place at, Floats values) const {
    store_some(tensor + first + row * width + at.column, values, at.count);
  }

  // Prefetches the same place of the next group, so that memory is read during a pass that
  // computes.
  ORTGRAD_INLINE void prefetch(const float* tensor, int row, Place at) const {
    const int64_t ahead = first + (row + kRows) * width + at.column;  // It may be past the end.
    __builtin_prefetch(
        reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor) + ahead * sizeof(float)));
  }

  template <class Body>
  ORTGRAD_INLINE void each_row(Body body) const {
    ORTGRAD_UNROLL
    for (int row = 0; row < kRows; ++row) body(row);
  }
  template <class Body>
  ORTGRAD_INLINE void each_place(Body body) const {
    for_each_vector(width, [&](int64_t column, int64_t count)
                               ORTGRAD_INLINE_LAMBDA { body(Place{column, count}); });
  }
  template <class Body>
  ORTGRAD_INLINE void each(Body body) const {
    each_place([&](Place at) ORTGRAD_INLINE_LAMBDA {
      each_row([&](int row) ORTGRAD_INLINE_LAMBDA { body(row, at); });
    });
  }

  // Sets each row's result to the sum of `term(row, place)` over that row.
  template <class Term>
  ORTGRAD_INLINE void sum(Floats (&results)[kRows], Term term) const {
    Floats sums[kRows] = {};
    each([&](int row, Place at) ORTGRAD_INLINE_LAMBDA { sums[row] += at.inside(term(row, at)); });
    each_row([&](int row) ORTGRAD_INLINE_LAMBDA { results[row] = total(sums[row]); });
  }
  template <class Term>
  ORTGRAD_INLINE void mean(Floats (&results)[kRows], Term term) const {
    sum(results, term);
    each_row([&](int row) ORTGRAD_INLINE_LAMBDA { results[row] /= static_cast<float>(width); });
  }
};

// Calls `body` with whole groups, and then with single rows.
template <class Body>
ORTGRAD_INLINE void for_each_group(const Rows& rows, Body body) {
  int64_t first = rows.first;
  for (; first + kGroup * rows.width <= rows.end; first += kGroup * rows.width) {
    body(Group<kGroup>{first, rows.width, rows.tensor_size});
  }
  for (; first < rows.end; first += rows.width) body(Group<1>{first, rows.width, rows.tensor_size});
}

// The statistics of a group's rows. The variance is taken around the mean, so nothing cancels.
template <int kRows>
struct Moments {
  Floats mean[kRows], inv_std[kRows];

  ORTGRAD_INLINE Moments(const Group<kRows>& group, const float* x, float epsilon) {
    group.mean(mean,
               [&](int row, Place at) ORTGRAD_INLINE_LAMBDA { return group.get(x, row, at); });
    Floats variance[kRows];
    group.mean(variance, [&](int row, Place at) ORTGRAD_INLINE_LAMBDA {
      const Floats deviation = group.get(x, row, at) - mean[row];
      return deviation * deviation;
    });
    group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
      inv_std[row] = 1.0f / square_root(variance[row] + epsilon);
    });
  }

  ORTGRAD_INLINE Floats normal(Floats x, int row) const { return (x - mean[row]) * inv_std[row]; }
};

void layer_norm(const Rows& rows, const float* x, const float* scale, const float* bias,
                float epsilon, float* y) {
  for_each_group(rows, [=](const auto group) ORTGRAD_INLINE_LAMBDA {
    const Moments moments(group, x, epsilon);
    group.each_place([&](Place at) ORTGRAD_INLINE_LAMBDA {
      const Floats gain = at.of(scale), shift = bias ? at.of(bias) : Floats{};
      group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
        group.put(y, row, at, moments.normal(group.get(x, row, at), row) * gain + shift);
      });
    });
  });
}

// With n the normalized row and g = dY · scale, dX = (g - mean(g) - n · mean(g · n)) / std.
void layer_norm_grad(const Rows& rows, const float* dy, const float* x, const float* scale,
                     float epsilon, float* dx, float* dscale, float* dbias) {
  for_each_group(rows, [=](const auto group) ORTGRAD_INLINE_LAMBDA {
    constexpr int kRows = decltype(group)::kCount;
    const Moments moments(group, x, epsilon);
    Floats level[kRows] = {}, along[kRows] = {};
    group.each_place([&](Place at) ORTGRAD_INLINE_LAMBDA {
      const Floats gain = at.of(scale);
      Floats products = {}, terms = {};
      group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
        group.prefetch(x, row, at), group.prefetch(dy, row, at);
        const Floats term = group.get(dy, row, at);
        const Floats product = at.inside(term * moments.normal(group.get(x, row, at), row));
        level[row] += term * gain, along[row] += product * gain;
        terms += term, products += product;
      });
      store(dscale + at.column, load(dscale + at.column) + products);
      store(dbias + at.column, load(dbias + at.column) + terms);
    });
    group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
      const float width = static_cast<float>(group.width);
      level[row] = total(level[row]) / width, along[row] = total(along[row]) / width;
    });
    group.each_place([&](Place at) ORTGRAD_INLINE_LAMBDA {
      const Floats gain = at.of(scale);
      group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
        const Floats normal = moments.normal(group.get(x, row, at), row);
        const Floats rest = group.get(dy, row, at) * gain - level[row] - normal * along[row];
        group.put(dx, row, at, rest * moments.inv_std[row]);
      });
    });
  });
}

// Replaces each x ≤ 0 by e^x, within 2 ULP. Each stage is done for all the vectors before the
// next, since one long chain would leave the core idle. Results below the normal floats become
// zero: some CPUs are slow with those, and a mask of -100, as Swin has, would make them common.
template <int kRows>
ORTGRAD_INLINE void exponentiate(const Group<kRows>& group, Floats (&x)[kRows]) {
  constexpr float kLeastNormalExponent = -87.3366f;
  // Adding this leaves the biased exponent of the nearest power of two in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1 / kLn2;
  Floats power[kRows], series[kRows];
  group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
    const Floats shifted = x[row] * kLog2E + kRounder, n = shifted - kRounder;
    const Ints vanishes = x[row] < kLeastNormalExponent;
    power[row] = (Floats)((Ints)((Words)shifted << 23) & ~vanishes);
    x[row] = (Floats)((Ints)((x[row] - n * kLn2High) - n * kLn2Low) & ~vanishes);
    series[row] = splat(1 / 5040.f);
  });
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  ORTGRAD_UNROLL
  for (const float coefficient : kTaylor) {
    group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
      series[row] = in_register(series[row] * x[row] + coefficient);
    });
  }
  group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA { x[row] = series[row] * power[row]; });
}

// The maximum may pass over a NaN. That still reaches its whole row, through the sum.
void softmax(const Rows& rows, const float* x, float* y) {
  for_each_group(rows, [=](const auto group) ORTGRAD_INLINE_LAMBDA {
    constexpr int kRows = decltype(group)::kCount;
    Floats peak[kRows], sums[kRows] = {}, last[kRows] = {};
    group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA { peak[row] = splat(-kInfinity); });
    group.each([&](int row, Place at) ORTGRAD_INLINE_LAMBDA {
      peak[row] = larger(at.inside(group.get(x, row, at), -kInfinity), peak[row]);
    });
    group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
      peak[row] = fold_lanes(peak[row],
                             [](Floats a, Floats b) ORTGRAD_INLINE_LAMBDA { return larger(a, b); });
    });
    // A partial vector waits in `last`, because a partial store is slow.
    group.each_place([&](Place at) ORTGRAD_INLINE_LAMBDA {
      Floats powers[kRows];
      group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
        group.prefetch(x, row, at), group.prefetch(y, row, at);
        powers[row] = at.inside(group.get(x, row, at) - peak[row], -kInfinity);
      });
      exponentiate(group, powers);
      group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA {
        sums[row] += powers[row];
        at.count < kLanes ? void(last[row] = powers[row]) : group.put(y, row, at, powers[row]);
      });
    });
    group.each_row([&](int row) ORTGRAD_INLINE_LAMBDA { sums[row] = 1.0f / total(sums[row]); });
    group.each([&](int row, Place at) ORTGRAD_INLINE_LAMBDA {
      group.put(y, row, at, (at.count < kLanes ? last[row] : group.get(y, row, at)) * sums[row]);
    });
  });
}

void softmax_grad(const Rows& rows, const float* dy, const float* y, float* dx) {
  for_each_group(rows, [=](const auto group) ORTGRAD_INLINE_LAMBDA {
    Floats dots[decltype(group)::kCount];
    group.sum(dots, [&](int row, Place at) ORTGRAD_INLINE_LAMBDA {
      return group.get(dy, row, at) * group.get(y, row, at);
    });
    group.each([&](int row, Place at) ORTGRAD_INLINE_LAMBDA {
      group.prefetch(dy, row, at), group.prefetch(y, row, at);
      group.put(dx, row, at, (group.get(dy, row, at) - dots[row]) * group.get(y, row, at));
    });
  });
}

}  // namespace

namespace ORTGRAD_ISA {
extern const RowKernels kRowKernels;
const RowKernels kRowKernels{layer_norm, layer_norm_grad, softmax, softmax_grad};
}  // namespace ORTGRAD_ISA

}  // namespace ortgrad::cpu
