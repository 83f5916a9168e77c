// Winograd's input, filter and output transforms, each a constant matrix applied along one axis.
// They are fast because the loops over the matrix unroll, so that its zeros and ones cost nothing,
// and because vectors run across the channels.
#pragma once

#include "cpu/ukernels/conv/epilogue.h"
#include "cpu/ukernels/simd/hints.h"
#include "cpu/ukernels/winograd/matrices.h"

namespace ortgrad::cpu {
namespace {

struct Weights {
  float at[kMostPoints][kMostPoints] = {};
};

// Returns the weights of an input transform. The odd part of a pair of points is divided by their
// magnitude, so that one of its weights is 1 and needs no multiplication.
constexpr Weights input_weights(const Matrix& matrix) {
  Weights weights;
  for (int point = 0; point < matrix.points; ++point) {
    const double scale = matrix.opens_pair(point - 1) ? matrix.magnitude[point - 1] : 1;
    for (int cell = 0; cell < matrix.cells; ++cell) {
      weights.at[point][cell] = matrix.part(point, cell) / scale;
    }
  }
  return weights;
}

constexpr Weights output_weights(const Matrix& matrix) {
  Weights weights;
  for (int point = 0; point < matrix.points; ++point) {
    for (int cell = 0; cell < matrix.cells; ++cell) {
      weights.at[cell][point] = matrix.part(point, cell);
    }
  }
  return weights;
}

// Sums values with constant weights. The weights of 1 come first, so that every product has a sum
// to fuse with. The compiler drops the addition to -0.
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

// Calls `body(offset of the first cell, first point, channel)` for each vector of each line.
template <class Body>
ORTGRAD_INLINE void for_each_line(const Pass& pass, Body body) {
  struct Loop {
    int64_t count, cells, points, channel;
  };
  const Loop across{(pass.length + kLanes - 1) / kLanes, kLanes, kLanes, kLanes};
  const Loop along{pass.inner, pass.cells.inner, pass.points.inner, 0};
  // If there are few channels, their loop is too short to be the innermost.
  const bool narrow = pass.length <= 32 && across.count < along.count;
  const Loop middle = narrow ? across : along, inner = narrow ? along : across;
  for (int64_t outer = 0; outer < pass.outer; ++outer) {
    for (int64_t i = 0; i < middle.count; ++i) {
      int64_t cells = outer * pass.cells.outer + i * middle.cells, channel = i * middle.channel;
      float* points = pass.points.data + outer * pass.points.outer + i * middle.points;
      const float* end = points + inner.count * inner.points;
      do {
        body(cells, points, channel);
        cells = opaque(cells + inner.cells), channel += inner.channel;
        points = opaque(points + inner.points);
      } while (points != end);
    }
  }
}

template <const Matrix& kMatrix>
class TransformOf {
 public:
  static void transform_input(const Pass& given) {
    const Pass pass = given;
    for_each_line(pass, [&](int64_t offset, float* points, int64_t) ORTGRAD_INLINE_LAMBDA {
      const float* from = opaque(pass.cells.data + offset);
      Floats cells[kCells];
      ORTGRAD_UNROLL
      for (int cell = 0; cell < kCells; ++cell)
        cells[cell] = load(from + cell * pass.cells.element);
      transform_input_line(cells, points, pass.points.element);
    });
  }

  static void transform_output(const Pass& given) {
    const Pass pass = given;
    for_each_line(pass, [&](int64_t offset, float* points, int64_t) ORTGRAD_INLINE_LAMBDA {
      float* to = opaque(pass.cells.data + offset);
      Floats cells[kCells];
      transform_output_line(points, pass.points.element, cells);
      ORTGRAD_UNROLL
      for (int cell = 0; cell < kCells; ++cell) store(to + cell * pass.cells.element, cells[cell]);
    });
  }

  static void transform_input_tensor(const Pass& given, const TensorCells& tensor) {
    const Pass pass = given;
    const uint32_t inside = (1u << tensor.end) - (1u << tensor.first);
    with_type(tensor.type, [&](auto element) ORTGRAD_INLINE_LAMBDA {
      const auto* data =
          static_cast<const decltype(element)*>(tensor.data) - tensor.first * pass.cells.element;
      for_each_line(pass, [&](int64_t offset, float* points, int64_t) ORTGRAD_INLINE_LAMBDA {
        const auto* from = opaque(data + offset);
        Floats cells[kCells] = {};
        for_each_inside(inside, [&](int cell) ORTGRAD_INLINE_LAMBDA {
          cells[cell] = load(from + cell * pass.cells.element);
        });
        ORTGRAD_UNROLL
        // Without this, the compiler would move the products into the branches.
        for (Floats& cell : cells) cell = in_register(cell);
        transform_input_line(cells, points, pass.points.element);
      });
    });
  }

  // A tile's results never start before the tensor, so `tensor.first` is zero here.
  static void transform_output_tensor(const Pass& given, const TensorCells& tensor) {
    const Pass pass = given;
    const Epilogue epilogue = tensor.epilogue;
    const uint32_t inside = (1u << tensor.end) - 1;
    with_type(tensor.type, [&](auto element) ORTGRAD_INLINE_LAMBDA {
      auto* data = static_cast<decltype(element)*>(tensor.data);
      for_each_line(pass, [&](int64_t offset, float* points, int64_t at) ORTGRAD_INLINE_LAMBDA {
        Floats cells[kCells];
        transform_output_line(points, pass.points.element, cells);
        ORTGRAD_UNROLL
        for (Floats& cell : cells) cell = in_register(cell);
        const Floats bias = epilogue.bias ? load(epilogue.bias + at) : splat(-0.0f);
        for_each_inside(inside, [&](int cell) ORTGRAD_INLINE_LAMBDA {
          store_some_with_epilogue(epilogue, cells[cell] + bias, data, offset, kLanes);
          offset = opaque(offset + pass.cells.element);
        });
      });
    });
  }

 private:
  static constexpr int kCells = kMatrix.cells;
  static constexpr Weights kInputWeights = input_weights(kMatrix);
  static constexpr Weights kOutputWeights = output_weights(kMatrix);

  template <class Body>
  static ORTGRAD_INLINE void for_each_inside(uint32_t mask, Body body) {
    mask = opaque(mask);  // Without this, the compiler would copy the loop for each case.
    ORTGRAD_UNROLL
    for (int cell = 0; cell < kCells; ++cell) {
      if (__builtin_expect(mask >> cell & 1, 1)) body(cell);
    }
  }

  static ORTGRAD_INLINE void transform_input_line(const Floats (&cells)[kCells], float* to,
                                                  int64_t step) {
    ORTGRAD_UNROLL
    for (int point = 0; point < kMatrix.points; ++point) {
      if (point > 0 && kMatrix.magnitude[point - 1] != 0) continue;
      const Floats even = weighted_sum(kInputWeights.at[point], cells);
      const float magnitude = kMatrix.magnitude[point];
      if (magnitude == 0) {
        store(to + point * step, even);
      } else {
        const Floats odd = weighted_sum(kInputWeights.at[point + 1], cells);
        store(to + point * step, even + magnitude * odd);
        store(to + (point + 1) * step, even - magnitude * odd);
      }
    }
  }

  static ORTGRAD_INLINE void transform_output_line(const float* from, int64_t step,
                                                   Floats (&cells)[kCells]) {
    Floats parts[kMatrix.points];
    ORTGRAD_UNROLL
    for (int point = 0; point < kMatrix.points; ++point) {
      parts[point] = load(from + point * step);
      if (point > 0 && kMatrix.magnitude[point - 1] != 0) {
        const Floats positive = parts[point - 1], negative = parts[point];
        parts[point - 1] = positive + negative;
        parts[point] = positive - negative;
      }
    }
    ORTGRAD_UNROLL
    for (int cell = 0; cell < kCells; ++cell)
      cells[cell] = weighted_sum(kOutputWeights.at[cell], parts);
  }
};

template <int kResults, int kTaps, int kDown = 1, int kUp = 1, int kParity = 0>
class SchemeOf {
  static constexpr SchemeMatrices kMatrices = derive(kResults, kTaps, kDown, kUp, kParity);
  static constexpr Matrix kSource = kMatrices.source;
  static constexpr Matrix kFilter = kMatrices.filter;
  static constexpr Matrix kResult = kMatrices.result;

  template <const Matrix& kMatrix, bool kAsInput, bool kAsOutput, bool kData>
  static constexpr Transform transform() {
    using Of = TransformOf<kMatrix>;
    Transform made{kMatrix.cells, kMatrix.operations(), nullptr, nullptr, nullptr, nullptr};
    if constexpr (kAsInput) made.transform_input = Of::transform_input;
    if constexpr (kAsOutput) made.transform_output = Of::transform_output;
    if constexpr (kAsInput && kData) made.transform_input_tensor = Of::transform_input_tensor;
    if constexpr (kAsOutput && kData) made.transform_output_tensor = Of::transform_output_tensor;
    return made;
  }

 public:
  // Only the data gradient samples upwards, so those schemes never serve a weight gradient.
  static constexpr Scheme scheme() {
    return {{kTaps, kDown, kUp, kParity},
            kSource.points,
            kMatrices.noise_gain(),
            transform<kSource, true, false, true>(),
            transform<kFilter, true, kUp == 1, false>(),
            transform<kResult, kUp == 1, true, true>()};
  }
};

}  // namespace
}  // namespace ortgrad::cpu
