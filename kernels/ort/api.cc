#include "ort/api.h"

#include <cstdio>
#include <cstring>
#include <mutex>
#include <new>

#include "problem/error.h"

namespace ortgrad::ort {
namespace {

// The oldest supported ORT is 1.30, as in pyproject.toml. Some older ones have the API that we use.
constexpr unsigned kOldestMinor = 30;

abi::Api bound_api;
abi::ProviderApi bound_provider_api;

template <class Function>
void read_slot(const void* table, size_t slot, Function& function) {
  std::memcpy(&function, static_cast<const char*>(table) + slot * sizeof(void*), sizeof function);
}

bool is_supported(const char* version) {
  unsigned major = 0, minor = 0;
  std::sscanf(version, "%u.%u", &major, &minor);
  return major > 1 || (major == 1 && minor >= kOldestMinor);
}

}  // namespace

OrtStatus* bind_api(const abi::ApiBase& base) noexcept {
  const char* version = base.get_version_string();
  const OrtApi* table = is_supported(version) ? base.get_api(abi::kVersion) : nullptr;
  if (!table) {
    char message[128];
    std::snprintf(message, sizeof message, "ortgrad needs ONNX Runtime 1.%u or newer, not %s",
                  kOldestMinor, version);
    decltype(bound_api.CreateStatus) create_status;
    read_slot(base.get_api(1), 0, create_status);
    return create_status(abi::ErrorCode::kFail, message);
  }
  static std::once_flag once;
  std::call_once(once, [table] {
#define ORTGRAD_BIND_FUNCTION(slot, name, result, parameters) read_slot(from, slot, to.name);
    [](const OrtApi* from, abi::Api& to) { ORTGRAD_ORT_FUNCTIONS(ORTGRAD_BIND_FUNCTION) }(
        table, bound_api);
    [](const OrtEpApi* from, abi::ProviderApi& to) {
      ORTGRAD_PROVIDER_FUNCTIONS(ORTGRAD_BIND_FUNCTION)
    }(bound_api.GetEpApi(), bound_provider_api);
#undef ORTGRAD_BIND_FUNCTION
  });
  return nullptr;
}

const abi::Api& api() { return bound_api; }
const abi::ProviderApi& provider_api() { return bound_provider_api; }

void check(OrtStatus* status) {
  const Handle<OrtStatus> owned(status);
  if (owned) fail(api().GetErrorMessage(status));
}

OrtStatus* make_error(std::string_view label, const std::exception& error) noexcept {
  const bool memory =
      dynamic_cast<const std::bad_alloc*>(&error) || dynamic_cast<const std::length_error*>(&error);
  char message[2048];  // This is on the stack, because the heap may be what has failed.
  std::snprintf(message, sizeof message, "%.*s: %s", static_cast<int>(label.substr(0, 512).size()),
                label.data(), memory ? "out of memory" : error.what());
  return api().CreateStatus(abi::ErrorCode::kFail, message);
}

}  // namespace ortgrad::ort
