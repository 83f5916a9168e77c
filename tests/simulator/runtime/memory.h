// Checks every access that a kernel makes to shared and global memory.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "asynchrony.h"
#include "races.h"
#include "threads.h"

namespace simulator {

// An allocation that an argument points into. Mirrored in twin.py.
struct Region {
  const char* name;
  uintptr_t begin;  // A multiple of 16 or not, like the address on the device.
  size_t bytes;
  uint8_t* initialised;  // 0 or 1 for each byte. Null if they would all be 1.
  bool writable;
};

class Memory {
 public:
  static constexpr size_t kMostSharedBytes = 227 << 10;

  char* shared() { return arena_ + kMargin; }

  void begin_launch(std::span<const Region> regions, size_t shared_bytes, const void* kernel) {
    shared_bytes_ = shared_bytes;
    shared_history_ = History<Space::kShared>(shared_bytes);
    for (const Region& region : regions) {
      globals_.push_back(
          {region, History<Space::kGlobal>(region.writable ? region.bytes + 16 : 0)});
    }
    kernel_ = kernel;
    async_proxy.begin_launch(shared_bytes);
  }

  void end_launch() { globals_.clear(); }
  void next_block() {
    shared_history_.widen_cells();
    async_proxy.next_block();
  }

  template <size_t kBytes, bool kWriting>
  __attribute__((always_inline)) void access(const void* pointer, const void* place) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if (threads.on_stack(address))
      return accumulators[threads.index()].touch(address, kBytes, place);
    if (address - uintptr_t(arena_) < sizeof arena_) {
      access_shared<kBytes, kWriting>(address, place);
    } else {
      access_global<kBytes, kWriting>(address, place);
    }
  }

  template <size_t kBytes, bool kWriting>
  __attribute__((noinline)) void access_shared(uintptr_t address, const void* place) {
    check_shared<kBytes, kWriting>(address - uintptr_t(shared()), threads.stamp(), place);
    threads.count(place, Space::kShared, kWriting, address, kBytes);
  }

  template <size_t kBytes, bool kWriting>
  __attribute__((always_inline)) void check_shared(size_t offset, Stamp by, const void* place) {
    const Clock& clock = threads.clock();
    if (kWriting && offset < shared_bytes_) async_proxy.write(offset, place);
    const bool safe = offset < shared_bytes_ && offset + kBytes <= shared_bytes_ &&
                      offset % kBytes == 0 &&
                      (kWriting ? shared_history_.write<kBytes>(offset, clock, by)
                                : shared_history_.read<kBytes>(offset, clock, by));
    if (!safe) fail_shared(offset, kBytes, kWriting, by, place);
  }

  void restamp_shared(size_t offset, Stamp stamp) { shared_history_.restamp(offset, stamp); }

  template <size_t kBytes, bool kWriting>
  __attribute__((noinline)) void access_global(uintptr_t address, const void* place) {
    Global* global = find(address, kBytes);
    if (!global) return check_stray(address, kBytes, kWriting, place);
    if (const char* why = check_global<kBytes, kWriting>(*global, address)) {
      fail_global(*global, address, kBytes, kWriting, why, place);
    }
    threads.count(place, Space::kGlobal, kWriting, address, kBytes);
  }

 private:
  // So wide that a wild index into shared memory is still reported as one.
  static constexpr size_t kMargin = 1 << 20;

  struct Global : Region {
    History<Space::kGlobal> history;
  };

  Global* find(uintptr_t address, size_t bytes) {
    for (Global& global : globals_) {
      const size_t offset = address - global.begin;
      if (offset < global.bytes && offset + bytes <= global.bytes) return &global;
    }
    return nullptr;
  }

  // Returns what is wrong, or null.
  template <size_t kBytes, bool kWriting>
  static const char* check_global(Global& global, uintptr_t address) {
    if (address % kBytes) return "misaligned";
    if (global.writable) {
      const size_t offset = address - global.begin / 16 * 16;
      const Clock& clock = threads.clock();
      const bool safe = kWriting ? global.history.write<kBytes>(offset, clock, threads.stamp())
                                 : global.history.read<kBytes>(offset, clock, threads.stamp());
      if (!safe) return global.history.explain(offset, kBytes, kWriting, clock, threads.stamp());
    } else if (kWriting) {
      return "read-only";
    }
    if (global.initialised) {
      static constexpr uint8_t kOnes[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
      uint8_t* flags = global.initialised + (address - global.begin);
      if (kWriting) std::memcpy(flags, kOnes, kBytes);
      if (!kWriting && std::memcmp(flags, kOnes, kBytes) != 0) return "uninitialised";
    }
    return nullptr;
  }

  static const char* verb(bool writing) { return writing ? "write" : "read"; }

  [[noreturn]] __attribute__((noinline, cold)) void fail_shared(size_t offset, size_t bytes,
                                                                bool writing, Stamp by,
                                                                const void* place) {
    const char* why = offset >= shared_bytes_ || offset + bytes > shared_bytes_ ? "out of bounds"
                      : offset % bytes
                          ? "misaligned"
                          : shared_history_.explain(offset, bytes, writing, threads.clock(), by);
    threads.fail(place, "%s: shared %s of %zu bytes at %td of %zu", why, verb(writing), bytes,
                 static_cast<ptrdiff_t>(offset), shared_bytes_);
  }

  [[noreturn]] __attribute__((noinline, cold)) static void fail_global(const Region& region,
                                                                       uintptr_t address,
                                                                       size_t bytes, bool writing,
                                                                       const char* why,
                                                                       const void* place) {
    threads.fail(place, "%s: global %s of %zu bytes at %td of %zu in %s", why, verb(writing), bytes,
                 static_cast<ptrdiff_t>(address - region.begin), region.bytes, region.name);
  }

  // Outside every region, a kernel may only read its own constants.
  __attribute__((noinline, cold)) void check_stray(uintptr_t address, size_t bytes, bool writing,
                                                   const void* place) {
    Dl_info owner, kernel;
    if (!writing && dladdr(reinterpret_cast<void*>(address), &owner) && dladdr(kernel_, &kernel) &&
        owner.dli_fbase == kernel.dli_fbase) {
      return;
    }
    Region nearest{"a null pointer", 0, 0, nullptr, false};
    const auto distance = [&](const Region& region) {
      return address < region.begin ? region.begin - address
                                    : address - std::min(address, region.begin + region.bytes);
    };
    for (const Global& global : globals_) {
      if (distance(global) < distance(nearest)) nearest = global;
    }
    fail_global(nearest, address, bytes, writing, "out of bounds", place);
  }

  size_t shared_bytes_ = 0;
  History<Space::kShared> shared_history_;
  std::vector<Global> globals_;
  const void* kernel_ = nullptr;
  alignas(1024) char arena_[kMargin + kMostSharedBytes + kMargin];
};

inline Memory memory;

}  // namespace simulator
