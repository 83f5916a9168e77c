// Helpers for cutting a loop into blocks, and for numbering the resulting tasks.
#pragma once

#include <algorithm>

#include "problem/tensor.h"

namespace ortgrad::cpu {

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// An extent cut into blocks of one size, of which the last may be shorter.
struct Blocks {
  int64_t extent = 1, size = 1;

  // Cuts the extent evenly into the fewest blocks of about `most`, each a multiple of `unit`.
  static Blocks balanced(int64_t extent, int64_t most, int64_t unit = 1) {
    const int64_t count = std::max<int64_t>(1, ceil_div(extent, std::max(most, unit)));
    return {extent, std::max(unit, round_up(ceil_div(extent, count), unit))};
  }

  int64_t count() const { return ceil_div(extent, size); }
  Range operator[](int64_t index) const {
    return {index * size, std::min(size, extent - index * size)};
  }
};

// Splits a task number into digits, the fastest-changing first.
class Digits {
 public:
  explicit Digits(int64_t number) : rest_(number) {}
  int64_t next(int64_t base) {
    const int64_t digit = rest_ % base;
    rest_ /= base;
    return digit;
  }
  Range next(const Blocks& blocks) { return blocks[next(blocks.count())]; }
  int64_t rest() const { return rest_; }

 private:
  int64_t rest_;
};

}  // namespace ortgrad::cpu
