// The part of ONNX Runtime's C ABI that this library uses. No wheel ships ORT's headers, so it is
// declared here, and tests/kernels/native/abi_check.cc compares it with the real ones.
#pragma once

#include <cstddef>
#include <cstdint>

#include "problem/dtype.h"

struct OrtAllocator;
struct OrtApi;
struct OrtCustomOpDomain;
struct OrtEpApi;
struct OrtGraph;
struct OrtHardwareDevice;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtKeyValuePairs;
struct OrtMemoryInfo;
struct OrtNode;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtValue;
struct OrtValueInfo;

namespace ortgrad::abi {

constexpr uint32_t kVersion = 24;

enum class ErrorCode : int { kFail = 1 };
enum class MemoryType : int { kHostInput = -2, kHostOutput = -1, kDefault = 0 };
enum class DeviceType : int { kCpu = 0, kGpu = 1 };
enum class DeviceMemory : int { kDefault = 0 };
enum class AllocatorType : int { kDevice = 0 };
enum class HardwareType : int { kCpu = 0 };
enum class Presence : int { kRequired = 0, kOptional = 1 };

struct ApiBase {
  const OrtApi* (*get_api)(uint32_t version);
  const char* (*get_version_string)();
};

struct CustomOp {
  uint32_t version;
  void* unused_create_kernel;
  const char* (*get_name)(const CustomOp*);
  const char* (*get_provider)(const CustomOp*);
  DType (*get_input_type)(const CustomOp*, size_t);
  size_t (*get_input_count)(const CustomOp*);
  DType (*get_output_type)(const CustomOp*, size_t);
  size_t (*get_output_count)(const CustomOp*);
  void* unused_compute;
  void (*destroy_kernel)(void*);
  Presence (*get_input_presence)(const CustomOp*, size_t);
  Presence (*get_output_presence)(const CustomOp*, size_t);
  MemoryType (*get_input_memory)(const CustomOp*, size_t);
  void* unused_variadic[4];
  OrtStatus* (*create_kernel)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*compute)(void*, OrtKernelContext*);
  void* unused_infer_shapes;
  int (*get_first_version)(const CustomOp*);
  int (*get_last_version)(const CustomOp*);
  void* unused_aliasing[4];
};

// OrtApi is a table of function pointers that only ever grows at its end.
// Each row is: slot, name, result, parameters.
// clang-format off
#define ORTGRAD_ORT_FUNCTIONS(ROW) \
  ROW(0, CreateStatus, OrtStatus*, (ErrorCode, const char*)) \
  ROW(2, GetErrorMessage, const char*, (const OrtStatus*)) \
  ROW(26, CreateCustomOpDomain, OrtStatus*, (const char*, OrtCustomOpDomain**)) \
  ROW(27, CustomOpDomain_Add, OrtStatus*, (OrtCustomOpDomain*, const CustomOp*)) \
  ROW(28, AddCustomOpDomain, OrtStatus*, (OrtSessionOptions*, OrtCustomOpDomain*)) \
  ROW(51, GetTensorMutableData, OrtStatus*, (OrtValue*, void**)) \
  ROW(72, MemoryInfoGetId, OrtStatus*, (const OrtMemoryInfo*, int*)) \
  ROW(75, AllocatorAlloc, OrtStatus*, (OrtAllocator*, size_t, void**)) \
  ROW(76, AllocatorFree, OrtStatus*, (OrtAllocator*, void*)) \
  ROW(85, KernelInfoGetAttribute_float, OrtStatus*, (const OrtKernelInfo*, const char*, float*)) \
  ROW(86, KernelInfoGetAttribute_int64, OrtStatus*, (const OrtKernelInfo*, const char*, int64_t*)) \
  ROW(87, KernelInfoGetAttribute_string, OrtStatus*, \
      (const OrtKernelInfo*, const char*, char*, size_t*)) \
  ROW(88, KernelContext_GetInputCount, OrtStatus*, (const OrtKernelContext*, size_t*)) \
  ROW(89, KernelContext_GetOutputCount, OrtStatus*, (const OrtKernelContext*, size_t*)) \
  ROW(90, KernelContext_GetInput, OrtStatus*, (const OrtKernelContext*, size_t, const OrtValue**)) \
  ROW(91, KernelContext_GetOutput, OrtStatus*, \
      (OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)) \
  ROW(93, ReleaseStatus, void, (OrtStatus*)) \
  ROW(94, ReleaseMemoryInfo, void, (OrtMemoryInfo*)) \
  ROW(132, ReleaseAllocator, void, (OrtAllocator*)) \
  ROW(163, KernelInfoGetAttributeArray_int64, OrtStatus*, \
      (const OrtKernelInfo*, const char*, int64_t*, size_t*)) \
  ROW(244, KernelInfo_GetNodeName, OrtStatus*, (const OrtKernelInfo*, char*, size_t*)) \
  ROW(249, KernelInfoGetConstantInput_tensor, OrtStatus*, \
      (const OrtKernelInfo*, size_t, int*, const OrtValue**)) \
  ROW(274, KernelContext_ParallelFor, OrtStatus*, \
      (const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*)) \
  ROW(278, KernelInfoGetAllocator, OrtStatus*, (const OrtKernelInfo*, MemoryType, OrtAllocator**)) \
  ROW(289, GetValueInfoName, OrtStatus*, (const OrtValueInfo*, const char**)) \
  ROW(295, CreateKeyValuePairs, void, (OrtKeyValuePairs**)) \
  ROW(296, AddKeyValuePair, void, (OrtKeyValuePairs*, const char*, const char*)) \
  ROW(297, GetKeyValue, const char*, (const OrtKeyValuePairs*, const char*)) \
  ROW(300, ReleaseKeyValuePairs, void, (OrtKeyValuePairs*)) \
  ROW(307, HardwareDevice_Type, HardwareType, (const OrtHardwareDevice*)) \
  ROW(317, GetEpApi, const OrtEpApi*, ()) \
  ROW(318, GetTensorSizeInBytes, OrtStatus*, (const OrtValue*, size_t*)) \
  ROW(320, CreateMemoryInfo_V2, OrtStatus*, (const char*, DeviceType, uint32_t, int32_t, \
                                             DeviceMemory, size_t, AllocatorType, OrtMemoryInfo**)) \
  ROW(344, Graph_GetNumNodes, OrtStatus*, (const OrtGraph*, size_t*)) \
  ROW(345, Graph_GetNodes, OrtStatus*, (const OrtGraph*, const OrtNode**, size_t)) \
  ROW(350, Node_GetOperatorType, OrtStatus*, (const OrtNode*, const char**)) \
  ROW(351, Node_GetDomain, OrtStatus*, (const OrtNode*, const char**)) \
  ROW(352, Node_GetSinceVersion, OrtStatus*, (const OrtNode*, int*)) \
  ROW(353, Node_GetNumInputs, OrtStatus*, (const OrtNode*, size_t*)) \
  ROW(354, Node_GetInputs, OrtStatus*, (const OrtNode*, const OrtValueInfo**, size_t)) \
  ROW(355, Node_GetNumOutputs, OrtStatus*, (const OrtNode*, size_t*)) \
  ROW(356, Node_GetOutputs, OrtStatus*, (const OrtNode*, const OrtValueInfo**, size_t)) \
  ROW(414, GetTensorElementTypeAndShapeDataReference, OrtStatus*, \
      (const OrtValue*, DType*, const int64_t**, size_t*))
// clang-format on

#define ORTGRAD_DECLARE_FUNCTION(slot, name, result, parameters) result(*name) parameters;

struct Api {
  ORTGRAD_ORT_FUNCTIONS(ORTGRAD_DECLARE_FUNCTION)
};

}  // namespace ortgrad::abi
