// The provider's access to a GPU, as callbacks that Python supplies.
// kernels/cuda/runtime/provider.py declares the same structs.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "problem/error.h"

namespace ortgrad::ort {

// A hook sets `done` as its last step, so one that is cut short counts as failed.
struct Outcome {
  int32_t done;
  char message[1020];
};

// The values of cudaMemcpyKind.
enum class CopyKind : int32_t { kUpload = 1, kDownload = 2, kOnDevice = 3 };

struct Hooks {
  void (*allocate)(int32_t device, Outcome*, size_t bytes, void** memory);
  void (*release)(int32_t device, Outcome*, void* memory);
  void (*copy)(int32_t device, Outcome*, void* to, const void* from, size_t bytes, CopyKind kind);
  // `request` is JSON: the operator, its attributes and a layout for each port.
  void (*compute)(int32_t device, Outcome*, const char* request, void* const* addresses);
  void (*begin_run)(int32_t device, Outcome*);
  void (*end_run)(int32_t device, Outcome*);
  int32_t device_count;
};

// Installs the hooks. Null withdraws them and waits for the calls in progress; Python must do that
// before it exits.
void set_hooks(const Hooks* hooks);

// While a lease exists, set_hooks waits before it withdraws the hooks.
class HookLease {
 public:
  HookLease();
  HookLease(const HookLease&) = delete;
  ~HookLease();

  const Hooks* get() const { return hooks_; }

 private:
  const Hooks* hooks_;
};

// Calls a hook, and throws its message if it fails.
template <class Hook, class... Arguments>
void call_hook(Hook Hooks::* hook, int32_t device, Arguments... arguments) {
  const HookLease lease;
  require(lease.get(), "the CUDA provider works only while Python runs it");
  Outcome outcome{0, "the call into Python was interrupted"};
  (lease.get()->*hook)(device, &outcome, arguments...);
  require(outcome.done, outcome.message);
}

}  // namespace ortgrad::ort
