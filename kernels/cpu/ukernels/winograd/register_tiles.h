// The register tiles of the Winograd GEMM, and the ways to add steps of the reduction to them.
#pragma once

#include <type_traits>

#include "cpu/ukernels/simd/hints.h"

namespace ortgrad::cpu {
namespace {

// Steps through both operands along the reduction. It addresses them by constant offsets, which
// need few registers and instructions.
template <int kRows, bool kTransposed>
class Operands {
 public:
  ORTGRAD_INLINE Operands(const float* left, int64_t left_pitch, const float* right,
                          int64_t right_pitch)
      : right_(right), left_pitch_(left_pitch), right_pitch_(right_pitch) {
    ORTGRAD_UNROLL
    for (int i = 0; i < kPointers; ++i, left += left_pitch) left_[i] = opaque(left);
  }

  // `step` counts from the last call of `end_steps`.
  ORTGRAD_INLINE const float* left(int row, int step) const {
    return kTransposed ? left_[0] + row : left_[row] + step;
  }
  ORTGRAD_INLINE const float* right() const { return right_; }
  ORTGRAD_INLINE void end_step() {
    right_ = opaque(right_ + right_pitch_);
    if (kTransposed) left_[0] = opaque(left_[0] + left_pitch_);
  }
  ORTGRAD_INLINE void end_steps(int count) {
    if (kTransposed) return;
    ORTGRAD_UNROLL
    for (int i = 0; i < kPointers; ++i) left_[i] = opaque(left_[i] + count);
  }

 private:
  static constexpr int kPointers = kTransposed ? 1 : kRows;
  const float *left_[kPointers], *right_;
  const int64_t left_pitch_, right_pitch_;
};

template <int kRows, int kVectors>
struct PlainSums {
  Floats sums[kRows][kVectors] = {};

  template <int kSteps, class Operands>
  ORTGRAD_INLINE void add(Operands& operands) {
    ORTGRAD_UNROLL
    for (int step = 0; step < kSteps; ++step, operands.end_step()) {
      Floats factors[kVectors];
      ORTGRAD_UNROLL
      for (int j = 0; j < kVectors; ++j) factors[j] = load(operands.right() + j * kLanes);
      ORTGRAD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        ORTGRAD_UNROLL
        for (int j = 0; j < kVectors; ++j)
          sums[i][j] += splat(*operands.left(i, step)) * factors[j];
      }
    }
  }

  ORTGRAD_INLINE Floats total(int row, int vector) const { return sums[row][vector]; }
};

// Broadcasts two adjacent values. A tile one vector wide would load a value for each multiply-add,
// and 512-bit loads are the slower of the two. So RowPairSums and StepPairSums load a pair of
// values at once, and use it twice.
ORTGRAD_INLINE Floats splat_pair(const float* pair) {
  using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
  return (Floats)(read<uint64_t>(pair) + Pairs{});
}

// Interleaves lane `kHalf` of each pair of a with the same lane of b.
template <int kHalf, int... kLane>
ORTGRAD_INLINE Floats weave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane / 2 * 2 + kHalf + kLane % 2 * kLanes)...>(a, b);
}

// A tile that loads two rows at once, with separate sums for the even and the odd columns. The left
// operand must be transposed.
template <int kRows>
struct RowPairSums {
  Floats even[(kRows + 1) / 2] = {}, odd[(kRows + 1) / 2] = {};

  template <int kSteps, class Operands>
  ORTGRAD_INLINE void add(Operands& operands) {
    ORTGRAD_UNROLL
    for (int step = 0; step < kSteps; ++step, operands.end_step()) {
      const Floats row = load(operands.right());
      const Floats evens = weave<0>(row, row, LaneIndices{}),
                   odds = weave<1>(row, row, LaneIndices{});
      ORTGRAD_UNROLL
      for (int i = 0; i < kRows; i += 2) {
        const Floats pair = splat_pair(operands.left(i, step));
        even[i / 2] += pair * evens, odd[i / 2] += pair * odds;
      }
    }
  }

  ORTGRAD_INLINE Floats total(int row, int) const {
    return row % 2 ? weave<1>(even[row / 2], odd[row / 2], LaneIndices{})
                   : weave<0>(even[row / 2], odd[row / 2], LaneIndices{});
  }
};

// A tile that loads two steps at once, in the same way. A lone step is paired with a row of zeros.
template <int kRows>
struct StepPairSums {
  Floats even[kRows] = {}, odd[kRows] = {};

  template <int kSteps, class Operands>
  ORTGRAD_INLINE void add(Operands& operands) {
    ORTGRAD_UNROLL
    for (int step = 0; step < kSteps; step += 2) {
      Floats rows[2] = {};
      ORTGRAD_UNROLL
      for (int i = 0; i < 2 && i < kSteps; ++i, operands.end_step())
        rows[i] = in_register(load(operands.right()));
      const Floats evens = weave<0>(rows[0], rows[1], LaneIndices{});
      const Floats odds = weave<1>(rows[0], rows[1], LaneIndices{});
      ORTGRAD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats pair =
            kSteps > 1 ? splat_pair(operands.left(i, step)) : splat(*operands.left(i, step));
        even[i] += pair * evens, odd[i] += pair * odds;
      }
    }
  }

  ORTGRAD_INLINE Floats total(int row, int) const {
    return weave<0>(even[row], odd[row], LaneIndices{}) +
           weave<1>(even[row], odd[row], LaneIndices{});
  }
};

template <int kRows, int kVectors, bool kTransposed>
using Sums =
    std::conditional_t<(kLanes < 16 || kVectors > 1), PlainSums<kRows, kVectors>,
                       std::conditional_t<kTransposed, RowPairSums<kRows>, StepPairSums<kRows>>>;

}  // namespace
}  // namespace ortgrad::cpu
