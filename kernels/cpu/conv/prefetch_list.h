// Lists the memory that a worker needs next, for the microkernel to fetch while it multiplies.
// Otherwise a worker would take turns at waiting for memory and at leaving it idle.
#pragma once

#include <memory>

#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu {

class PrefetchList {
 public:
  PrefetchList();

  void clear() { count_ = 0, listed_end_ = 0; }
  void add(const void* data, int64_t bytes);
  void add(const MatrixView& matrix);

  // Spreads the list over so many segments of products.
  PrefetchCursor* pace_over(int64_t segments);

 private:
  void add_across(const char* first, int64_t bytes, int64_t rows, int64_t step);

  std::unique_ptr<Chunk[]> chunks_;  // `count_` are in use.
  int64_t count_ = 0;
  uintptr_t listed_end_ = 0;  // The end of the last chunk.
  PrefetchCursor cursor_{};
};

}  // namespace ortgrad::cpu
