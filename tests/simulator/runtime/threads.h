// A launch's threads, as fibers. Each runs until it must meet others and then hands over to the
// next lane. A warp runs on to its next barrier before the next warp starts.
#pragma once

#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>

#include "../include/runtime.h"
#include "machine.h"
#include "races.h"
#include "traffic.h"

#pragma GCC visibility push(default)
inline simulator::Dimensions threadIdx, blockIdx, blockDim, gridDim;
#pragma GCC visibility pop

namespace simulator {

constexpr unsigned kMostThreads = 1024;

// Mirrored in twin.py.
struct Report {
  char fault[256];
  const void* place;  // The return address of the call that found the fault.
  Counters counters;
};

// Where threads meet. Return addresses would not do, since the compiler duplicates code.
struct Meeting {
  const char* name;
  long line;

  bool operator==(const Meeting&) const = default;
};

class Threads {
 public:
  unsigned index() const { return index_; }
  unsigned size() const { return count_; }
  unsigned lane() const { return index_ % 32; }
  const Clock& clock() const { return clock_; }
  Stamp stamp() const { return clock_.now + lane(); }
  bool on_stack(uintptr_t address) const { return address - uintptr_t(stacks_) < kAllStacks; }

  // Returns when the last block has finished, or at the first fault.
  void run(void (*start)(), bool counting, Report& report) {
    if (!stacks_) map_stacks();
    count_ = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned i = 0; i < count_; ++i) {
      // Staggered, or the tops of all stacks would compete for the same few cache sets.
      char* top = stacks_ + (i + 1) * kStackBytes - i % 32 * 1216;
      const unsigned row = i / blockDim.x;
      fibers_[i] = {new_stack(top, start), {i % blockDim.x, row % blockDim.y, row / blockDim.y}};
    }
    report_ = &report;
    counting_ = counting;
    traffic_ = {};
    clock_ = {kTick, kTick, kTick, kTick};
    blockIdx = threadIdx = {};
    index_ = 0;
    switch_stack(&launcher_, fibers_[0].stack);
  }

  [[noreturn]] __attribute__((cold, format(printf, 3, 4))) void fail(const void* place,
                                                                     const char* format, ...) {
    char what[192];
    va_list values;
    va_start(values, format);
    std::vsnprintf(what, sizeof what, format, values);
    va_end(values);
    std::snprintf(report_->fault, sizeof report_->fault, "%s (block %u,%u,%u, thread %u)", what,
                  blockIdx.x, blockIdx.y, blockIdx.z, index_);
    report_->place = place;
    finish();
  }

  void count(const void* place, Space space, bool writing, uintptr_t address, size_t bytes) {
    if (counting_) [[unlikely]] {
      traffic_.record(place, space, writing, lane(), address, bytes);
    }
  }

  // Waits for all 32 lanes. The last one calls `exchange` before any goes on.
  __attribute__((always_inline)) void meet_warp(Meeting meeting, const void* place, auto exchange) {
    agree(lane() == 0, warp_meeting_, meeting, place);
    if (lane() < 31) [[likely]] {
      if (index_ + 1 == count_) fail(place, "%s in a warp of fewer than 32 threads", meeting.name);
      hand_over(index_ + 1);
    } else {
      exchange();
      add_traffic();
      hand_over(index_ - 31);
    }
  }

  void order_warp() {
    if (clock_.now >= kInFlight - 2 * kTick) fail(nullptr, "the launch is too long to simulate");
    clock_.now += kTick;
  }

  // Waits for the whole block. The last thread calls `then` before any goes on.
  __attribute__((always_inline)) void meet_block(Meeting meeting, const void* place, auto then) {
    agree(lane() == 0, warp_meeting_, meeting, place);
    agree(index_ == 0, block_meeting_, meeting, place);
    const bool last = index_ + 1 == count_;
    if (last || lane() == 31) {
      add_traffic();
      order_warp();
      clock_.warp = clock_.now;
    }
    if (last) {
      clock_.barrier = clock_.now;
      then();
    }
    hand_over(last ? 0 : index_ + 1);
  }

  void next_block() {
    clock_.block = clock_.now;
    if (++blockIdx.x < gridDim.x) return;
    blockIdx.x = 0;
    if (++blockIdx.y < gridDim.y) return;
    blockIdx.y = 0;
    if (++blockIdx.z == gridDim.z) finish();
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
  static constexpr size_t kAllStacks = kMostThreads * kStackBytes;

  struct Fiber {
    void* stack;
    Dimensions index;
  };

  struct Arrival {
    Meeting meeting;
    const void* place;
  };

  void map_stacks() {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    stacks_ = static_cast<char*>(mmap(nullptr, kAllStacks, PROT_READ | PROT_WRITE, flags, -1, 0));
    for (size_t at = 0; at < kAllStacks; at += kStackBytes) {
      mprotect(stacks_ + at, kGuardBytes, PROT_NONE);
    }
  }

  void agree(bool first, Arrival& expected, Meeting meeting, const void* place) {
    if (first) {
      expected = {meeting, place};
    } else if (meeting != expected.meeting) {
      fail(place ? place : expected.place, "divergence: %s here, but %s elsewhere", meeting.name,
           expected.meeting.name);
    }
  }

  void add_traffic() {
    if (counting_) traffic_.add_to(report_->counters);
  }

  __attribute__((always_inline)) void hand_over(unsigned next) {
    if (next == index_) return;
    Fiber& from = fibers_[index_];
    index_ = next;
    threadIdx = fibers_[next].index;
    switch_stack(&from.stack, fibers_[next].stack);
  }

  [[noreturn]] void finish() {
    switch_stack(&fibers_[index_].stack, launcher_);
    __builtin_unreachable();
  }

  unsigned index_ = 0, count_ = 0;
  Clock clock_{};
  bool counting_ = false;
  char* stacks_ = nullptr;
  Arrival warp_meeting_{}, block_meeting_{};
  void* launcher_ = nullptr;
  Report* report_ = nullptr;
  Traffic traffic_;
  Fiber fibers_[kMostThreads];
};

inline Threads threads;

}  // namespace simulator
