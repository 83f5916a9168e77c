#include "cpu/conv/winograd/screen/short_values.h"

#include <algorithm>
#include <cmath>

#include "problem/tensor.h"

namespace ortgrad::cpu::winograd {

Values classify(const Microkernels& simd, const MatrixView& matrix) {
  constexpr int64_t kLongestRun = 1024;
  // Adding this rounds a magnitude under it to a multiple of 1/256. All larger floats are such.
  constexpr float kRounder = 0x1p15f;
  float values[kLongestRun];
  int nonzero = 0, other = 0;
  int64_t run = 4;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t first = 0, count; first < matrix.columns; first += count) {
      count = std::min(run, matrix.columns - first);
      run = std::min(2 * run, kLongestRun);
      const int64_t offset = row * matrix.row_stride + first * matrix.column_stride;
      simd.load({static_cast<char*>(matrix.data) + offset * element_bytes(matrix.type), matrix.end,
                 matrix.type, 1, count, 0, matrix.column_stride},
                values, 0);
      for (int64_t i = 0; i < count; ++i) {
        const float size = std::abs(values[i]);
        nonzero |= size != 0;
        other |= (size < kRounder) & (size + kRounder - kRounder != size);
      }
      if (other) return Values::kOther;
    }
  }
  return nonzero ? Values::kShort : Values::kZeros;
}

}  // namespace ortgrad::cpu::winograd
