// Prefetches the next block while this one is computed.
//
// An interpreter touches one tensor at a time, in bursts, and between them the memory bus would
// idle. So the cache lines of the next block are requested a few at a time, between the steps.
#pragma once

#include <algorithm>

#include "problem/program.h"

namespace ortgrad::cpu {

class Prefetcher {
 public:
  void clear() { count_ = current_ = lines_ = 0; }

  // The range may lie outside the tensor: a prefetch never faults.
  void add(const Tensor& tensor, int64_t offset, int64_t count) {
    const int64_t bytes = element_bytes(tensor.type);
    const int64_t lines = ceil_div(count * bytes, kLineBytes);
    spans_[count_++] = {reinterpret_cast<uintptr_t>(tensor.data) + offset * bytes, lines};
    lines_ += lines;
  }

  int64_t lines() const { return lines_; }

  void issue(int64_t lines) {
    while (lines > 0 && current_ < count_) {
      Span& span = spans_[current_];
      const int64_t some = std::min(lines, span.lines);
      for (int64_t i = 0; i < some; ++i) {
        __builtin_prefetch(reinterpret_cast<const void*>(span.address + i * kLineBytes));
      }
      span = {span.address + some * kLineBytes, span.lines - some};
      lines -= some;
      current_ += span.lines == 0;
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64;

  struct Span {
    uintptr_t address;
    int64_t lines;
  };

  std::array<Span, kMostInputs + kMostResults> spans_;
  int count_ = 0, current_ = 0;
  int64_t lines_ = 0;
};

}  // namespace ortgrad::cpu
