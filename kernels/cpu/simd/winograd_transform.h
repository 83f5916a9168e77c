// Applies a constant matrix along one axis. It is fast because the loops over the matrix unroll,
// so that its zeros and ones cost nothing, and because vectors run across the channels.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/simd/winograd_matrices.h"

namespace ortgrad::cpu {
namespace {

struct Weights {
  float at[kMostPoints][kMostPoints] = {};
};

// The odd part of a pair is divided by its magnitude, which leaves a one in it.
constexpr Weights spreading_weights(const Matrix& matrix) {
  Weights weights;
  for (int point = 0; point < matrix.points; ++point) {
    const double scale = matrix.opens_pair(point - 1) ? matrix.magnitude[point - 1] : 1;
    for (int cell = 0; cell < matrix.cells; ++cell) {
      weights.at[point][cell] = matrix.part(point, cell) / scale;
    }
  }
  return weights;
}

constexpr Weights gathering_weights(const Matrix& matrix) {
  Weights weights;
  for (int point = 0; point < matrix.points; ++point) {
    for (int cell = 0; cell < matrix.cells; ++cell) {
      weights.at[cell][point] = matrix.part(point, cell);
    }
  }
  return weights;
}

// Ones come first, so that every product has a sum to fuse with. Adding to -0 is free.
template <int kCount>
ORTGRAD_INLINE Floats weighted_sum(const float* weights, const Floats (&values)[kCount]) {
  Floats sum = splat(-0.0f);
  ORTGRAD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (weights[i] == 1) sum += values[i];
  }
  ORTGRAD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (weights[i] != 1 && weights[i] != 0) sum += weights[i] * values[i];
  }
  return sum;
}

template <class Body>
ORTGRAD_INLINE void for_each_line(const Pass pass, Body body) {
  for (int64_t outer = 0; outer < pass.outer; ++outer) {
    float* cells = pass.cells.data + outer * pass.cells.outer;
    float* points = pass.points.data + outer * pass.points.outer;
    for (int64_t inner = 0; inner < pass.inner; ++inner) {
      for (int64_t at = 0; at < pass.length; at += kLanes) {
        body(cells + at, pass.cells.element, points + at, pass.points.element);
      }
      cells += pass.cells.inner;
      points += pass.points.inner;
    }
  }
}

template <const Matrix& kMatrix>
struct TransformOf {
  static constexpr Weights kSpreading = spreading_weights(kMatrix);
  static constexpr Weights kGathering = gathering_weights(kMatrix);

  static void spread(const Pass& pass) {
    for_each_line(pass, [](const float* from, int64_t from_step, float* to, int64_t to_step)
                            ORTGRAD_INLINE_LAMBDA {
                              Floats cells[kMatrix.cells];
                              ORTGRAD_UNROLL
                              for (int cell = 0; cell < kMatrix.cells; ++cell)
                                cells[cell] = load(from + cell * from_step);
                              ORTGRAD_UNROLL
                              for (int point = 0; point < kMatrix.points; ++point) {
                                if (point > 0 && kMatrix.magnitude[point - 1] != 0) continue;
                                const Floats even = weighted_sum(kSpreading.at[point], cells);
                                const float magnitude = kMatrix.magnitude[point];
                                if (magnitude == 0) {
                                  store(to + point * to_step, even);
                                } else {
                                  const Floats odd = weighted_sum(kSpreading.at[point + 1], cells);
                                  store(to + point * to_step, even + magnitude * odd);
                                  store(to + (point + 1) * to_step, even - magnitude * odd);
                                }
                              }
                            });
  }

  static void gather(const Pass& pass) {
    for_each_line(pass, [](float* to, int64_t to_step, const float* from,
                           int64_t from_step) ORTGRAD_INLINE_LAMBDA {
      Floats parts[kMatrix.points];
      ORTGRAD_UNROLL
      for (int point = 0; point < kMatrix.points; ++point) {
        parts[point] = load(from + point * from_step);
        if (point > 0 && kMatrix.magnitude[point - 1] != 0) {
          const Floats positive = parts[point - 1], negative = parts[point];
          parts[point - 1] = positive + negative;
          parts[point] = positive - negative;
        }
      }
      ORTGRAD_UNROLL
      for (int cell = 0; cell < kMatrix.cells; ++cell) {
        store(to + cell * to_step, weighted_sum(kGathering.at[cell], parts));
      }
    });
  }
};

template <int kResults, int kTaps, int kDown = 1, int kUp = 1, int kParity = 0>
class SchemeOf {
  static constexpr SchemeMatrices kMatrices = derive(kResults, kTaps, kDown, kUp, kParity);
  static constexpr Matrix kSource = kMatrices.source;
  static constexpr Matrix kFilter = kMatrices.filter;
  static constexpr Matrix kResult = kMatrices.result;

  template <const Matrix& kMatrix, bool kSpreads, bool kGathers>
  static constexpr Transform transform() {
    Transform made{kMatrix.cells, kMatrix.operations(), nullptr, nullptr};
    if constexpr (kSpreads) made.spread = TransformOf<kMatrix>::spread;
    if constexpr (kGathers) made.gather = TransformOf<kMatrix>::gather;
    return made;
  }

 public:
  // Only the data gradient samples upwards, so those schemes never serve a weight gradient.
  static constexpr Scheme scheme() {
    return {{kTaps, kDown, kUp, kParity},
            kSource.points,
            kMatrices.noise_gain(),
            transform<kSource, true, false>(),
            transform<kFilter, true, kUp == 1>(),
            transform<kResult, kUp == 1, true>()};
  }
};

}  // namespace
}  // namespace ortgrad::cpu
