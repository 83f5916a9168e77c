// Decides whether bf16 values may be multiplied in pairs, by AVX-512 BF16. That instruction takes
// subnormal numbers for zero. So a kernel notes the least exponent of each operand as it goes, and
// in the rare case that anything may have been lost, the work is done again in float32.
#pragma once

#include <atomic>

#include "cpu/ukernels/pair_kernels.h"

namespace ortgrad::cpu {

// Returns null unless this CPU and instruction set multiply pairs faster than floats.
const PairKernels* pair_kernels(const Microkernels& simd);

// The least exponent field among an operand's values, zeros aside. Workers may share it.
class LeastExponent {
 public:
  void note(int exponent) {
    int least = value();
    while (exponent < least && !least_.compare_exchange_weak(least, exponent)) {
    }
  }
  int value() const { return least_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int> least_{255};
};

// Makes a row of pairs from each two rows of floats. An odd last row is paired with zeros. The
// pairs may replace the floats.
inline void join_adjacent_rows(const PairKernels& kernels, const float* from, int64_t from_stride,
                               int64_t rows, int64_t columns, float* to, int64_t to_stride,
                               LeastExponent& least) {
  const int64_t whole = rows / 2;
  least.note(
      kernels.join(from, from + from_stride, 2 * from_stride, whole, columns, to, to_stride));
  if (rows % 2 == 0) return;
  const float* last = from + 2 * whole * from_stride;
  least.note(kernels.join(last, nullptr, 0, 1, columns, to + whole * to_stride, 0));
}

// Whether no operand, product or sum can be subnormal. A value with the exponent field e is a
// multiple of 2^(e - 134), so all sums are multiples of 2^(a + b - 268).
constexpr bool pairs_lose_nothing(int a, int b) { return a > 0 && b > 0 && a + b - 268 >= -126; }

}  // namespace ortgrad::cpu
