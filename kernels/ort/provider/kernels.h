// The provider's kernels: our operators, and the standard ones that move or measure a tensor.
#pragma once

#include <vector>

#include "ort/api.h"

namespace ortgrad::ort {

constexpr const char* kProviderName = "OrtGradExecutionProvider";

class ProviderKernels {
 public:
  explicit ProviderKernels(int32_t device);
  ~ProviderKernels();

  const OrtKernelRegistry* registry() const { return registry_.get(); }

 private:
  struct Entry;
  void add(Entry entry);

  std::vector<std::unique_ptr<Entry>> entries_;
  Handle<OrtKernelRegistry> registry_;
};

}  // namespace ortgrad::ort
