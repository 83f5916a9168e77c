#include "ort/provider/factory.h"

#include <algorithm>

#include "ort/provider/hooks.h"
#include "ort/provider/kernels.h"
#include "ort/provider/memory.h"
#include "ort/provider/placement.h"

namespace ortgrad::ort {
namespace {

constexpr const char* kDeviceKey = "device_id";

// One session's provider.
struct Provider : abi::Provider {
  explicit Provider(int32_t index) : abi::Provider{}, device(index), kernels(index) {
    version = abi::kVersion;
    get_name = [](const abi::Provider*) { return kProviderName; };
    claim_nodes = [](abi::Provider*, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) {
      return guarded(kProviderName, [&] { ort::claim_nodes(graph, claims); });
    };
    get_kernels = [](abi::Provider* self, const OrtKernelRegistry** registry) -> OrtStatus* {
      *registry = of(self).kernels.registry();
      return nullptr;
    };
    on_run_start = [](abi::Provider* self, const OrtRunOptions*) {
      return guarded(kProviderName, [&] { call_hook(&Hooks::begin_run, of(self).device); });
    };
    on_run_end = [](abi::Provider* self, const OrtRunOptions*, bool synchronize) {
      return guarded(kProviderName, [&] {
        if (synchronize) call_hook(&Hooks::end_run, of(self).device);
      });
    };
  }

  static Provider& of(abi::Provider* self) { return *static_cast<Provider*>(self); }

  const int32_t device;
  const ProviderKernels kernels;
};

struct Factory : abi::Factory {
  std::vector<Handle<OrtMemoryInfo>> memories;
};

int32_t gpu_count() {
  const HookLease lease;
  return lease.get() ? lease.get()->device_count : 0;
}

OrtEpDevice* make_device(Factory& factory, const OrtHardwareDevice* hardware, int32_t index) {
  OrtKeyValuePairs* metadata = nullptr;
  api().CreateKeyValuePairs(&metadata);
  const Handle<OrtKeyValuePairs> owned(metadata);
  api().AddKeyValuePair(metadata, kDeviceKey, std::to_string(index).c_str());
  OrtEpDevice* device = nullptr;
  check(provider_api().CreateEpDevice(&factory, hardware, metadata, nullptr, &device));
  factory.memories.push_back(make_memory_info(index));
  check(provider_api().EpDevice_AddAllocatorInfo(device, factory.memories.back().get()));
  return device;
}

// Lists the GPUs that CuPy sees. ORT's own discovery misses GPUs in containers and numbers them
// differently, so each is attached to the CPU's hardware entry instead.
OrtStatus* list_devices(abi::Factory* self, const OrtHardwareDevice* const* hardware,
                        size_t hardware_count, OrtEpDevice** devices, size_t room, size_t* count) {
  return guarded(kProviderName, [&] {
    const auto cpu = std::find_if(hardware, hardware + hardware_count, [](const auto* entry) {
      return api().HardwareDevice_Type(entry) == abi::HardwareType::kCpu;
    });
    const size_t wanted =
        cpu == hardware + hardware_count ? 0 : std::min<size_t>(room, gpu_count());
    for (*count = 0; *count < wanted; ++*count) {
      devices[*count] = make_device(*static_cast<Factory*>(self), *cpu, *count);
    }
  });
}

OrtStatus* create_provider(abi::Factory*, const OrtHardwareDevice* const*,
                           const OrtKeyValuePairs* const* metadata, size_t count,
                           const OrtSessionOptions*, const OrtLogger*, abi::Provider** provider) {
  return guarded(kProviderName, [&] {
    require(count == 1, "a session runs on one GPU, not ", count);
    *provider = new Provider(std::stoi(api().GetKeyValue(metadata[0], kDeviceKey)));
  });
}

}  // namespace

abi::Factory* create_factory() {
  auto* factory = new Factory{};
  factory->version = abi::kVersion;
  factory->get_name = [](const abi::Factory*) { return kProviderName; };
  factory->get_vendor = [](const abi::Factory*) { return "ortgrad"; };
  factory->get_vendor_id = [](const abi::Factory*) { return uint32_t{0}; };
  factory->get_version = [](const abi::Factory*) { return ORTGRAD_VERSION; };
  factory->list_devices = list_devices;
  factory->create_provider = create_provider;
  factory->release_provider = [](abi::Factory*, abi::Provider* provider) {
    delete static_cast<Provider*>(provider);
  };
  factory->create_allocator = [](abi::Factory*, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                                 abi::Allocator** allocator) {
    return guarded(kProviderName, [&] { *allocator = create_allocator(info); });
  };
  factory->release_allocator = [](abi::Factory*, abi::Allocator* allocator) {
    release_allocator(allocator);
  };
  factory->create_data_transfer = [](abi::Factory*, abi::DataTransfer** transfer) {
    return guarded(kProviderName, [&] { *transfer = create_data_transfer(); });
  };
  // All work on a device shares one stream, so ORT has nothing to order.
  factory->is_stream_aware = [](const abi::Factory*) { return false; };
  return factory;
}

void release_factory(abi::Factory* factory) { delete static_cast<Factory*>(factory); }

}  // namespace ortgrad::ort
