#include "ort/provider/kernels.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "ort/call.h"
#include "ort/json.h"
#include "ort/provider/hooks.h"
#include "ort/provider/memory.h"

namespace ortgrad::ort {
namespace {

// ORT takes INT_MAX to mean that a kernel fits only the version that it starts at.
constexpr int kAnyLaterVersion = 1 << 30;
constexpr uintptr_t kVectorBytes = 16;

struct Runnable {
  std::string subject;
  std::function<void(OrtKernelContext*)> run;
};

struct RegisteredKernel : abi::ProviderKernel {
  Runnable runnable;
};

const OrtValue* first_input(OrtKernelContext* context) {
  const OrtValue* value = nullptr;
  check(api().KernelContext_GetInput(context, 0, &value));
  return value;
}

OrtValue* first_output(OrtKernelContext* context, const Shape& shape) {
  OrtValue* value = nullptr;
  check(api().KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &value));
  return value;
}

Runnable make_copy(const OrtKernelInfo*) {
  return {"a copy to or from the GPU", [](OrtKernelContext* context) {
            const OrtValue* from = first_input(context);
            copy_tensor(from, first_output(context, view_of(from).shape));
          }};
}

// On the CPU provider, Shape would download a whole tensor to read its sizes.
Runnable make_shape(const OrtKernelInfo* info) {
  Attributes attributes(info);
  const int64_t start = attributes.integer("start", 0);
  const int64_t end = attributes.integer("end", std::numeric_limits<int64_t>::max());
  return {"Shape", [=](OrtKernelContext* context) {
            const Shape shape = view_of(first_input(context)).shape;
            const auto place = [rank = static_cast<int64_t>(shape.size())](int64_t axis) {
              return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
            };
            const int64_t count = std::max<int64_t>(0, place(end) - place(start));
            std::copy_n(shape.begin() + place(start), count,
                        view_of(first_output(context, {count})).as<int64_t>());
          }};
}

// Null, or [type, shape, aligned]. A list on the host has its values in place of `aligned`.
void append_layout(std::string& json, const Port& port, const Tensor& tensor) {
  if (!tensor) {
    json += ",null";
    return;
  }
  append_json(json += ",[", static_cast<int>(tensor.type));
  append_json(json += ',', tensor.shape);
  json += ',';
  if (port.type == PortType::kSizes) {
    append_json(json, Shape(tensor.as<int64_t>(), tensor.as<int64_t>() + tensor.size()));
  } else if (port.type == PortType::kScales) {
    append_json(json, std::vector<double>(tensor.as<float>(), tensor.as<float>() + tensor.size()));
  } else {
    json += reinterpret_cast<uintptr_t>(tensor.data) % kVectorBytes == 0 ? "true" : "false";
  }
  json += ']';
}

// Everything but the addresses goes into one string, which Python looks its plan up by.
void compute_on_device(const Node& node, int32_t device, OrtKernelContext* context) {
  const Call call(node, context, Call::kDevice);
  std::string request = "[\"" + std::string(node.op.name) + "\"," + node.attributes_json;
  std::vector<void*> addresses;
  const auto add = [&](const Port& port, const Tensor& tensor) {
    append_layout(request, port, tensor);
    addresses.push_back(tensor.data);
  };
  for (size_t i = 0; i < node.op.inputs.size(); ++i) add(node.op.inputs[i], call.input(i));
  for (size_t i = 0; i < node.op.outputs.size(); ++i) add(node.op.outputs[i], call.output(i));
  call_hook(&Hooks::compute, device, (request += ']').c_str(), addresses.data());
}

}  // namespace

struct ProviderKernels::Entry {
  const char *domain, *op_type;
  std::vector<size_t> host_inputs;
  bool host_output;
  std::function<Runnable(const OrtKernelInfo*)> make;

  static OrtStatus* create(void* entry, const OrtKernelInfo* info, abi::ProviderKernel** result) {
    return guarded(kProviderName, [&] {
      auto* kernel = new RegisteredKernel{{}, static_cast<Entry*>(entry)->make(info)};
      kernel->version = abi::kVersion;
      kernel->compute = [](abi::ProviderKernel* self, OrtKernelContext* context) {
        const Runnable& runnable = static_cast<RegisteredKernel*>(self)->runnable;
        return guarded(runnable.subject, [&] { runnable.run(context); });
      };
      kernel->release = [](abi::ProviderKernel* self) {
        delete static_cast<RegisteredKernel*>(self);
      };
      *result = kernel;
    });
  }
};

ProviderKernels::ProviderKernels(int32_t device) {
  OrtKernelRegistry* registry = nullptr;
  check(provider_api().CreateKernelRegistry(&registry));
  registry_.reset(registry);

  // Without these two, ORT would hand a host pointer to a device node that follows a CPU node.
  add({"", "MemcpyFromHost", {0}, false, make_copy});
  add({"", "MemcpyToHost", {}, true, make_copy});
  add({"", "Shape", {}, true, make_shape});
  for (const Operator& op : operators()) {
    std::vector<size_t> host_inputs;
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (op.inputs[i].on_host()) host_inputs.push_back(i);
    }
    add({op.domain, op.name, host_inputs, false, [&op, device](const OrtKernelInfo* info) {
           const auto node = std::make_shared<const Node>(op, info);
           return Runnable{node->subject, [node, device](OrtKernelContext* context) {
                             compute_on_device(*node, device, context);
                           }};
         }});
  }
}

ProviderKernels::~ProviderKernels() = default;

void ProviderKernels::add(Entry entry) {
  const abi::ProviderApi& ort = provider_api();
  OrtKernelDefBuilder* builder = nullptr;
  check(ort.CreateKernelDefBuilder(&builder));
  const Handle<OrtKernelDefBuilder> owned_builder(builder);
  check(ort.KernelDefBuilder_SetDomain(builder, entry.domain));
  check(ort.KernelDefBuilder_SetOperatorType(builder, entry.op_type));
  check(ort.KernelDefBuilder_SetSinceVersion(builder, 1, kAnyLaterVersion));
  check(ort.KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
  for (size_t input : entry.host_inputs) {
    check(ort.KernelDefBuilder_SetInputMemType(builder, input, abi::MemoryType::kHostInput));
  }
  if (entry.host_output) {
    check(ort.KernelDefBuilder_SetOutputMemType(builder, 0, abi::MemoryType::kHostOutput));
  }

  OrtKernelDef* definition = nullptr;
  check(ort.KernelDefBuilder_Build(builder, &definition));
  const Handle<OrtKernelDef> owned_definition(definition);
  entries_.push_back(std::make_unique<Entry>(std::move(entry)));
  check(ort.KernelRegistry_AddKernel(registry_.get(), definition, Entry::create,
                                     entries_.back().get()));
}

}  // namespace ortgrad::ort
