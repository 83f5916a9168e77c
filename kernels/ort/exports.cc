// The library's C entry points.
#include "cpu/runtime/isa.h"
#include "ort/api.h"
#include "ort/custom_ops.h"
#include "ort/provider/factory.h"
#include "ort/provider/hooks.h"
#include "problem/memory.h"

#define ORTGRAD_EXPORT extern "C" __attribute__((visibility("default")))

using namespace ortgrad;

ORTGRAD_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                            const ortgrad::abi::ApiBase* base) {
  if (OrtStatus* status = ort::bind_api(*base)) return status;
  return ort::guarded("ortgrad", [&] {
    cpu::select_microkernels();  // Reports a bad ORTGRAD_ISA before any model is blamed for it.
    for (OrtCustomOpDomain* domain : ort::custom_op_domains()) {
      ort::check(ort::api().AddCustomOpDomain(options, domain));
    }
  });
}

ORTGRAD_EXPORT OrtStatus* CreateEpFactories(const char* /*name*/, const ortgrad::abi::ApiBase* base,
                                            const OrtLogger*, ortgrad::abi::Factory** factories,
                                            size_t room, size_t* count) {
  if (OrtStatus* status = ort::bind_api(*base)) return status;
  return ort::guarded("ortgrad", [&] {
    require(room > 0, "ORT has no room for a provider factory");
    factories[0] = ort::create_factory();
    *count = 1;
  });
}

ORTGRAD_EXPORT OrtStatus* ReleaseEpFactory(ortgrad::abi::Factory* factory) {
  ort::release_factory(factory);
  return nullptr;
}

ORTGRAD_EXPORT void ortgrad_set_device_hooks(const ort::Hooks* hooks) { ort::set_hooks(hooks); }

ORTGRAD_EXPORT const char* ortgrad_supported_instruction_sets() noexcept {
  return cpu::supported_instruction_sets().c_str();
}

// Lets the tests read the limit from a made-up /proc folder.
ORTGRAD_EXPORT double ortgrad_memory_limit(const char* process) noexcept {
  return memory_limit(process);
}

// Returns the name of the selected instruction set, or null if ORTGRAD_ISA names one that this CPU
// cannot run.
ORTGRAD_EXPORT const char* ortgrad_instruction_set() noexcept {
  try {
    return cpu::select_microkernels().name;
  } catch (const std::exception&) {
    return nullptr;
  }
}
