#include "cpu/conv/slice_sums.h"

namespace ortgrad::cpu {

void add_into(float* total, const float* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += terms[i];
}

SliceSums::Sum SliceSums::add(int64_t block, int64_t slice, Sum sum) {
  for (int64_t width = 1; width < slices_; width *= 2) {
    // A meeting is identified by the first slice of the later partner.
    const int64_t later = (slice / width | 1) * width;
    if (later >= slices_) continue;
    Sum other = meet(block * slices_ + later, sum);
    if (!other) return nullptr;
    if (slice >= later) sum.swap(other);  // The order decides which of two NaNs survives.
    add_into(sum->data(), other->data(), floats_);
  }
  return sum;
}

SliceSums::Sum SliceSums::meet(int64_t meeting, Sum& sum) {
  const std::lock_guard lock(mutex_);
  if (auto partner = waiting_.extract(meeting)) return std::move(partner.mapped());
  waiting_.emplace(meeting, std::move(sum));
  return nullptr;
}

}  // namespace ortgrad::cpu
