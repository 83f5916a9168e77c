// Compiles only if kernels/ort's two abi.h agree with ORT's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort/provider/abi.h"

namespace abi = ortgrad::abi;
using ortgrad::DType;

// Rewrites one of our types in ORT's names.
template <class T>
struct InOrt {
  using type = T;
};
template <class T>
using Ort = typename InOrt<T>::type;
template <class T>
struct InOrt<T*> {
  using type = Ort<T>*;
};
template <class T>
struct InOrt<const T> {
  using type = const Ort<T>;
};
template <class Result, class... Parameters>
struct InOrt<Result(Parameters...)> {
  using type = Ort<Result>(Ort<Parameters>...);
};

#define SAME_TYPE(ours, theirs)                  \
  static_assert(sizeof(ours) == sizeof(theirs)); \
  template <>                                    \
  struct InOrt<ours> {                           \
    using type = theirs;                         \
  }
SAME_TYPE(DType, ONNXTensorElementDataType);
SAME_TYPE(abi::ErrorCode, OrtErrorCode);
SAME_TYPE(abi::MemoryType, OrtMemType);
SAME_TYPE(abi::Presence, OrtCustomOpInputOutputCharacteristic);
SAME_TYPE(abi::DeviceType, OrtMemoryInfoDeviceType);
SAME_TYPE(abi::DeviceMemory, OrtDeviceMemoryType);
SAME_TYPE(abi::AllocatorType, OrtAllocatorType);
SAME_TYPE(abi::HardwareType, OrtHardwareDeviceType);
SAME_TYPE(abi::ApiBase, OrtApiBase);
SAME_TYPE(abi::CustomOp, OrtCustomOp);
SAME_TYPE(abi::Allocator, OrtAllocator);
SAME_TYPE(abi::DataTransfer, OrtDataTransferImpl);
SAME_TYPE(abi::ProviderKernel, OrtKernelImpl);
SAME_TYPE(abi::Provider, OrtEp);
SAME_TYPE(abi::Factory, OrtEpFactory);

#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == theirs)
SAME_VALUE(DType::kAny, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
SAME_VALUE(DType::kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
SAME_VALUE(DType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
SAME_VALUE(DType::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
SAME_VALUE(DType::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
SAME_VALUE(abi::ErrorCode::kFail, ORT_FAIL);
SAME_VALUE(abi::MemoryType::kDefault, OrtMemTypeDefault);
SAME_VALUE(abi::MemoryType::kHostInput, OrtMemTypeCPUInput);
SAME_VALUE(abi::MemoryType::kHostOutput, OrtMemTypeCPUOutput);
SAME_VALUE(abi::DeviceType::kCpu, OrtMemoryInfoDeviceType_CPU);
SAME_VALUE(abi::DeviceType::kGpu, OrtMemoryInfoDeviceType_GPU);
SAME_VALUE(abi::DeviceMemory::kDefault, OrtDeviceMemoryType_DEFAULT);
SAME_VALUE(abi::AllocatorType::kDevice, OrtDeviceAllocator);
SAME_VALUE(abi::HardwareType::kCpu, OrtHardwareDeviceType_CPU);
SAME_VALUE(abi::Presence::kRequired, INPUT_OUTPUT_REQUIRED);
SAME_VALUE(abi::Presence::kOptional, INPUT_OUTPUT_OPTIONAL);
static_assert(abi::kVersion <= ORT_API_VERSION);

// Function pointers convert only by losing `noexcept`.
template <class Ours, class Theirs>
constexpr bool kMatches = std::is_convertible_v<Theirs, Ort<Ours>>;

#define SAME_FUNCTION(Ours, Theirs, slot, name)                  \
  static_assert(offsetof(Theirs, name) == slot * sizeof(void*)); \
  static_assert(kMatches<decltype(abi::Ours::name), decltype(Theirs::name)>);
#define SAME_IN_API(slot, name, ...) SAME_FUNCTION(Api, OrtApi, slot, name)
#define SAME_IN_PROVIDER_API(slot, name, ...) SAME_FUNCTION(ProviderApi, OrtEpApi, slot, name)
ORTGRAD_ORT_FUNCTIONS(SAME_IN_API)
ORTGRAD_PROVIDER_FUNCTIONS(SAME_IN_PROVIDER_API)

#define SAME_FIELD(type, ours, theirs)                                          \
  static_assert(offsetof(abi::type, ours) == offsetof(Ort<abi::type>, theirs)); \
  static_assert(kMatches<decltype(abi::type::ours), decltype(Ort<abi::type>::theirs)>)
SAME_FIELD(ApiBase, get_api, GetApi);
SAME_FIELD(ApiBase, get_version_string, GetVersionString);
SAME_FIELD(CustomOp, version, version);
SAME_FIELD(CustomOp, get_name, GetName);
SAME_FIELD(CustomOp, get_provider, GetExecutionProviderType);
SAME_FIELD(CustomOp, get_input_type, GetInputType);
SAME_FIELD(CustomOp, get_input_count, GetInputTypeCount);
SAME_FIELD(CustomOp, get_output_type, GetOutputType);
SAME_FIELD(CustomOp, get_output_count, GetOutputTypeCount);
SAME_FIELD(CustomOp, destroy_kernel, KernelDestroy);
SAME_FIELD(CustomOp, get_input_presence, GetInputCharacteristic);
SAME_FIELD(CustomOp, get_output_presence, GetOutputCharacteristic);
SAME_FIELD(CustomOp, get_input_memory, GetInputMemoryType);
SAME_FIELD(CustomOp, create_kernel, CreateKernelV2);
SAME_FIELD(CustomOp, compute, KernelComputeV2);
SAME_FIELD(CustomOp, get_first_version, GetStartVersion);
SAME_FIELD(CustomOp, get_last_version, GetEndVersion);
SAME_FIELD(Allocator, version, version);
SAME_FIELD(Allocator, allocate, Alloc);
SAME_FIELD(Allocator, release, Free);
SAME_FIELD(Allocator, get_info, Info);
SAME_FIELD(Allocator, reserve, Reserve);
SAME_FIELD(DataTransfer, version, ort_version_supported);
SAME_FIELD(DataTransfer, release, Release);
SAME_FIELD(DataTransfer, can_copy, CanCopy);
SAME_FIELD(DataTransfer, copy, CopyTensors);
SAME_FIELD(ProviderKernel, version, ort_version_supported);
SAME_FIELD(ProviderKernel, flags, flags);
SAME_FIELD(ProviderKernel, compute, Compute);
SAME_FIELD(ProviderKernel, release, Release);
SAME_FIELD(Provider, version, ort_version_supported);
SAME_FIELD(Provider, get_name, GetName);
SAME_FIELD(Provider, claim_nodes, GetCapability);
SAME_FIELD(Provider, on_run_start, OnRunStart);
SAME_FIELD(Provider, on_run_end, OnRunEnd);
SAME_FIELD(Provider, get_kernels, GetKernelRegistry);
SAME_FIELD(Factory, version, ort_version_supported);
SAME_FIELD(Factory, get_name, GetName);
SAME_FIELD(Factory, get_vendor, GetVendor);
SAME_FIELD(Factory, list_devices, GetSupportedDevices);
SAME_FIELD(Factory, create_provider, CreateEp);
SAME_FIELD(Factory, release_provider, ReleaseEp);
SAME_FIELD(Factory, get_vendor_id, GetVendorId);
SAME_FIELD(Factory, get_version, GetVersion);
SAME_FIELD(Factory, create_allocator, CreateAllocator);
SAME_FIELD(Factory, release_allocator, ReleaseAllocator);
SAME_FIELD(Factory, create_data_transfer, CreateDataTransfer);
SAME_FIELD(Factory, is_stream_aware, IsStreamAware);
