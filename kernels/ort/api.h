// Access to the ORT that loaded us, and the translation between its statuses and our exceptions.
#pragma once

#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "ort/provider/abi.h"

namespace ortgrad::ort {

// Reads ORT's function tables, and returns an error status if that ORT is too old. Nothing else
// here may be used until it has succeeded.
OrtStatus* bind_api(const abi::ApiBase& base) noexcept;
const abi::Api& api();
const abi::ProviderApi& provider_api();

struct Releaser {
  void operator()(OrtStatus* status) const { api().ReleaseStatus(status); }
  void operator()(OrtAllocator* allocator) const { api().ReleaseAllocator(allocator); }
  void operator()(OrtMemoryInfo* info) const { api().ReleaseMemoryInfo(info); }
  void operator()(OrtKeyValuePairs* pairs) const { api().ReleaseKeyValuePairs(pairs); }
  void operator()(OrtKernelDef* kernel) const { provider_api().ReleaseKernelDef(kernel); }
  void operator()(OrtKernelDefBuilder* builder) const {
    provider_api().ReleaseKernelDefBuilder(builder);
  }
  void operator()(OrtKernelRegistry* registry) const {
    provider_api().ReleaseKernelRegistry(registry);
  }
};
template <class T>
using Handle = std::unique_ptr<T, Releaser>;

// Takes ownership of a status, and throws if it is an error.
void check(OrtStatus* status);

// Reads a string through a function that first reports its size: `get(buffer, &size)`.
template <class Getter>
std::string read_string(Getter get) {
  size_t size = 0;
  check(get(nullptr, &size));
  std::string text(size, '\0');
  check(get(text.data(), &size));
  text.pop_back();
  return text;
}

OrtStatus* make_error(std::string_view label, const std::exception& error) noexcept;

// Runs `body` for a caller in C. An exception becomes a status that starts with `label`.
template <class Body>
OrtStatus* guarded(std::string_view label, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return make_error(label, error);
  }
}

}  // namespace ortgrad::ort
