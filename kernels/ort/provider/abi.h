// The part of ORT's C ABI for plugin execution providers that this library uses. Like ort/abi.h,
// it is compared with the real headers by tests/kernels/native/abi_check.cc.
#pragma once

#include "ort/abi.h"

struct OrtEpDevice;
struct OrtEpGraphSupportInfo;
struct OrtKernelDef;
struct OrtKernelDefBuilder;
struct OrtKernelRegistry;
struct OrtLogger;
struct OrtMemoryDevice;
struct OrtRunOptions;
struct OrtSyncStream;

namespace ortgrad::abi {

struct Allocator {
  uint32_t version;
  void* (*allocate)(Allocator*, size_t);
  void (*release)(Allocator*, void*);
  const OrtMemoryInfo* (*get_info)(const Allocator*);
  void* (*reserve)(Allocator*, size_t);
  void* unused[2];
};

struct DataTransfer {
  uint32_t version;
  void (*release)(DataTransfer*);
  bool (*can_copy)(const DataTransfer*, const OrtMemoryDevice*, const OrtMemoryDevice*);
  OrtStatus* (*copy)(DataTransfer*, const OrtValue**, OrtValue**, OrtSyncStream**, size_t);
};

struct ProviderKernel {
  uint32_t version;
  uint32_t flags;
  OrtStatus* (*compute)(ProviderKernel*, OrtKernelContext*);
  void (*release)(ProviderKernel*);
  void* unused_prepacking[2];
};

using KernelFactory = OrtStatus* (*)(void* state, const OrtKernelInfo*, ProviderKernel**);

struct Provider {
  uint32_t version;
  const char* (*get_name)(const Provider*);
  OrtStatus* (*claim_nodes)(Provider*, const OrtGraph*, OrtEpGraphSupportInfo*);
  void* unused_compiling[5];
  OrtStatus* (*on_run_start)(Provider*, const OrtRunOptions*);
  OrtStatus* (*on_run_end)(Provider*, const OrtRunOptions*, bool synchronize);
  void* unused_memory[3];
  OrtStatus* (*get_kernels)(Provider*, const OrtKernelRegistry**);
  void* unused_concurrency;
};

struct Factory {
  uint32_t version;
  const char* (*get_name)(const Factory*);
  const char* (*get_vendor)(const Factory*);
  OrtStatus* (*list_devices)(Factory*, const OrtHardwareDevice* const*, size_t, OrtEpDevice**,
                             size_t, size_t*);
  OrtStatus* (*create_provider)(Factory*, const OrtHardwareDevice* const*,
                                const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions*,
                                const OrtLogger*, Provider**);
  void (*release_provider)(Factory*, Provider*);
  uint32_t (*get_vendor_id)(const Factory*);
  const char* (*get_version)(const Factory*);
  void* unused_compatibility;
  OrtStatus* (*create_allocator)(Factory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                                 Allocator**);
  void (*release_allocator)(Factory*, Allocator*);
  OrtStatus* (*create_data_transfer)(Factory*, DataTransfer**);
  bool (*is_stream_aware)(const Factory*);
  void* unused[5];
};

// OrtEpApi is a second table like OrtApi.
// clang-format off
#define ORTGRAD_PROVIDER_FUNCTIONS(ROW) \
  ROW(0, CreateEpDevice, OrtStatus*, (Factory*, const OrtHardwareDevice*, const OrtKeyValuePairs*, \
                                      const OrtKeyValuePairs*, OrtEpDevice**)) \
  ROW(3, EpGraphSupportInfo_AddSingleNode, OrtStatus*, (OrtEpGraphSupportInfo*, const OrtNode*)) \
  ROW(5, EpDevice_AddAllocatorInfo, OrtStatus*, (OrtEpDevice*, const OrtMemoryInfo*)) \
  ROW(7, Value_GetMemoryDevice, const OrtMemoryDevice*, (const OrtValue*)) \
  ROW(9, MemoryDevice_GetDeviceType, DeviceType, (const OrtMemoryDevice*)) \
  ROW(11, MemoryDevice_GetVendorId, uint32_t, (const OrtMemoryDevice*)) \
  ROW(12, MemoryDevice_GetDeviceId, uint32_t, (const OrtMemoryDevice*)) \
  ROW(18, CreateKernelRegistry, OrtStatus*, (OrtKernelRegistry**)) \
  ROW(19, ReleaseKernelRegistry, void, (OrtKernelRegistry*)) \
  ROW(20, KernelRegistry_AddKernel, OrtStatus*, \
      (OrtKernelRegistry*, const OrtKernelDef*, KernelFactory, void*)) \
  ROW(21, CreateKernelDefBuilder, OrtStatus*, (OrtKernelDefBuilder**)) \
  ROW(22, ReleaseKernelDefBuilder, void, (OrtKernelDefBuilder*)) \
  ROW(23, KernelDefBuilder_SetOperatorType, OrtStatus*, (OrtKernelDefBuilder*, const char*)) \
  ROW(24, KernelDefBuilder_SetDomain, OrtStatus*, (OrtKernelDefBuilder*, const char*)) \
  ROW(25, KernelDefBuilder_SetSinceVersion, OrtStatus*, (OrtKernelDefBuilder*, int, int)) \
  ROW(26, KernelDefBuilder_SetExecutionProvider, OrtStatus*, (OrtKernelDefBuilder*, const char*)) \
  ROW(27, KernelDefBuilder_SetInputMemType, OrtStatus*, (OrtKernelDefBuilder*, size_t, MemoryType)) \
  ROW(28, KernelDefBuilder_SetOutputMemType, OrtStatus*, \
      (OrtKernelDefBuilder*, size_t, MemoryType)) \
  ROW(30, KernelDefBuilder_AddInputOutputAliases, OrtStatus*, \
      (OrtKernelDefBuilder*, const int*, const int*, size_t)) \
  ROW(32, KernelDefBuilder_Build, OrtStatus*, (OrtKernelDefBuilder*, OrtKernelDef**)) \
  ROW(33, ReleaseKernelDef, void, (OrtKernelDef*))
// clang-format on

struct ProviderApi {
  ORTGRAD_PROVIDER_FUNCTIONS(ORTGRAD_DECLARE_FUNCTION)
};

}  // namespace ortgrad::abi
