// Keeps the plans of recent problems, because a search takes as long as a small convolution.
#pragma once

#include <map>
#include <mutex>

#include "cpu/ukernels/microkernels.h"
#include "problem/conv.h"

namespace ortgrad::cpu {

template <class Plan>
class PlanCache {
 public:
  // `key` holds whatever else the plan depends on. Several threads may call this at once.
  template <class Search>
  Plan find_or_search(const Microkernels& simd, const ConvProblem& problem, Shape key,
                      Search search) {
    key.reserve(key.size() + 7 + 6 * kSpatialAxes);
    key.insert(key.end(), {reinterpret_cast<intptr_t>(&simd), problem.batch, problem.in_channels,
                           problem.out_channels, problem.groups, problem.channels_last,
                           problem.filter_channels_last});
    for (const ConvAxis& axis : problem.axes) {
      key.insert(key.end(),
                 {axis.input, axis.output, axis.kernel, axis.stride, axis.dilation, axis.pad});
    }
    const std::lock_guard lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() == kPlansKept) plans_.clear();
    return plans_.emplace(std::move(key), search()).first->second;
  }

 private:
  static constexpr size_t kPlansKept = 512;

  std::mutex mutex_;
  std::map<Shape, Plan> plans_;
};

}  // namespace ortgrad::cpu
