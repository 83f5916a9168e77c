// The split-K reduction: it adds the slices of a weight gradient in pairs, as they finish. The
// pairs are fixed, so every run gives the same bits. No thread waits, and only the few sums whose
// partner is unfinished take memory.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "cpu/runtime/runtime.h"

namespace ortgrad::cpu {

void add_into(float* total, const float* terms, int64_t count);

class SliceSums {
 public:
  using Sum = std::unique_ptr<Workspace>;

  SliceSums(int64_t slices, int64_t floats) : slices_(slices), floats_(floats) {}

  // Takes one slice of a block. Returns the block's total if that was its last, and otherwise null.
  Sum add(int64_t block, int64_t slice, Sum sum);

 private:
  // Returns the partner that waits at `meeting`, or else leaves `sum` there.
  Sum meet(int64_t meeting, Sum& sum);

  const int64_t slices_, floats_;
  std::mutex mutex_;
  std::map<int64_t, Sum> waiting_;
};

}  // namespace ortgrad::cpu
