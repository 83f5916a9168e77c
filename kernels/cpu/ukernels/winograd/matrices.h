// Derives Winograd's transform matrices at compile time, by the Toom-Cook method. Correlation is
// the transpose of multiplying two polynomials, which is done by evaluating both at some points and
// interpolating the products.
#pragma once

#include "cpu/ukernels/winograd_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int kMostPoints = 16;

// A set of n points holds infinity, zero if n is even, and these magnitudes with both signs. They
// minimise the noise gain among multiples of 1/8, whose powers are exact in float32.
constexpr double kMagnitudes[][4] = {
    {},
    {},
    {},
    {0.625},
    {1},
    {0.375, 1.25},
    {0.625, 1.5},
    {0.25, 0.875, 1.75},
    {0.5, 1, 2},
    {0.25, 0.625, 1.125, 2.25},
    {0.375, 0.875, 1.25, 2.5},
};

// Returns a finite point of the set of `points`. Opposite points are adjacent, the positive first.
constexpr double finite_point(int points, int index) {
  if (index / 2 == (points - 1) / 2) return 0;
  return kMagnitudes[points][index / 2] * (index % 2 ? -1 : 1);
}

struct Polynomial {
  double terms[kMostPoints] = {};

  constexpr double operator()(double x) const {
    double value = 0;
    for (int power = kMostPoints - 1; power >= 0; --power) value = value * x + terms[power];
    return value;
  }
};

// Returns the monic polynomial that vanishes at every finite point of a set but `spared`.
constexpr Polynomial vanishing(int points, int spared) {
  Polynomial product{{1}};
  for (int index = 0; index < points - 1; ++index) {
    if (index == spared) continue;
    for (int power = points - 1; power >= 0; --power) {
      product.terms[power] = (power > 0 ? product.terms[power - 1] : 0) -
                             finite_point(points, index) * product.terms[power];
    }
  }
  return product;
}

// The matrix of an input transform, which maps cells to points.
struct Matrix {
  int points = 0, cells = 0;
  double at[kMostPoints][kMostPoints] = {};
  double magnitude[kMostPoints] = {};  // Nonzero at the first of two opposite points.

  constexpr void set(int point, int cell, double value) {
    at[point][cell] = value;
    if (cell >= cells) cells = cell + 1;
  }

  constexpr bool opens_pair(int point) const { return point >= 0 && magnitude[point] != 0; }

  // Returns an entry of the matrix, with the rows of two opposite points replaced by their even and
  // odd parts. The points are the sum and the difference of those, which have half the terms each.
  constexpr double part(int point, int cell) const {
    if (opens_pair(point)) return (at[point][cell] + at[point + 1][cell]) / 2;
    if (opens_pair(point - 1)) return (at[point - 1][cell] - at[point][cell]) / 2;
    return at[point][cell];
  }

  constexpr int operations() const {
    int count = 0;
    for (int point = 0; point < points; ++point) {
      for (int cell = 0; cell < cells; ++cell) count += part(point, cell) != 0;
      count += opens_pair(point) ? 1 : -1;
    }
    return count;
  }

  constexpr double squared_norm(int point) const {
    double sum = 0;
    for (int cell = 0; cell < cells; ++cell) sum += at[point][cell] * at[point][cell];
    return sum;
  }
};

// The cells `first + i * step`.
struct Comb {
  int first, step;

  constexpr int operator[](int i) const { return first + i * step; }
};

// One polyphase component of a strided correlation. It is a plain one: result i reads source i + j
// through tap j.
struct Polyphase {
  int results, taps;
  Comb result, tap, source;
};

struct SchemeMatrices {
  Matrix source, filter, result;
  int terms = 0;  // The products in the direct sums that the scheme replaces.

  constexpr void add(const Polyphase& phase) {
    const int points = phase.results + phase.taps - 1;
    for (int index = 0; index < points; ++index) {
      if (phase.taps == 1) {
        set_copy(phase, index);
      } else {
        set_point(phase, points, index);
      }
      filter.points = result.points = ++source.points;
    }
    terms += phase.results * phase.taps;
  }

  // Each point adds noise in proportion to the square of the filter's value there.
  constexpr NoiseGain noise_gain() const {
    NoiseGain gain{};
    const int taps = filter.cells;
    for (int i = 0; i < taps; ++i) {
      for (int j = 0; j < taps; ++j) {
        double sum = 0;
        for (int point = 0; point < source.points; ++point) {
          sum += source.squared_norm(point) * result.squared_norm(point) * filter.at[point][i] *
                 filter.at[point][j];
        }
        const double size = (sum < 0 ? -sum : sum) / terms;
        gain.by_taps[i][j] = size * taps;
        gain.typical += i == j ? size : 0;
        gain.worst_even += size;
      }
    }
    return gain;
  }

 private:
  constexpr void set_copy(const Polyphase& phase, int index) {
    source.set(source.points, phase.source[index], 1);
    filter.set(source.points, phase.tap[0], 1);
    result.set(source.points, phase.result[index], 1);
  }

  // Fills in the rows of one point. Lagrange's denominator goes into the filter transform, so that
  // the two transforms of data are exact.
  constexpr void set_point(const Polyphase& phase, int points, int index) {
    const int row = source.points;
    const Polynomial numerator = vanishing(points, index);
    for (int i = 0; i < points; ++i) source.set(row, phase.source[i], numerator.terms[i]);
    if (index == points - 1) {  // The value at infinity is the leading term.
      filter.set(row, phase.tap[phase.taps - 1], 1);
      result.set(row, phase.result[phase.results - 1], 1);
      return;
    }
    const double x = finite_point(points, index);
    double power = 1;
    for (int i = 0; i < points; ++i, power *= x) {
      if (i < phase.taps) filter.set(row, phase.tap[i], power / numerator(x));
      if (i < phase.results) result.set(row, phase.result[i], power);
    }
    if (x > 0) source.magnitude[row] = filter.magnitude[row] = result.magnitude[row] = x;
  }
};

// Each phase of the stride has `results` results.
constexpr SchemeMatrices derive(int results, int taps, int down, int up, int parity) {
  SchemeMatrices matrices;
  const int stride = down * up;
  for (int first_tap = 0; first_tap < stride; ++first_tap) {
    const int first_result = (first_tap + parity) % up;
    matrices.add({results,
                  (taps - first_tap + stride - 1) / stride,
                  {first_result, up},
                  {first_tap, stride},
                  {(first_result + first_tap - parity) / up, down}});
  }
  return matrices;
}

}  // namespace
}  // namespace ortgrad::cpu
