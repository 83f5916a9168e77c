// What an operator tells the library about itself.
#pragma once

#include <memory>
#include <vector>

#include "cpu/runtime.h"
#include "ort/attributes.h"

namespace ortgrad::ort {

constexpr const char* kDomain = "ai.ortgrad";
constexpr const char* kInternalDomain = "ai.ortgrad.internal";
constexpr int kOpsetVersion = 1;

class Call;

// `kData` is the operator's T, which its first input sets. Sizes are int64 and scales float32.
enum class PortType { kData, kDataOrFloat32, kFloat32, kSizes, kScales };

struct Port {
  const char* name;
  PortType type;
  abi::Presence presence = abi::Presence::kRequired;

  // Shapes follow from these, so they never move to a device.
  bool on_host() const { return type == PortType::kSizes || type == PortType::kScales; }
};

constexpr abi::Presence kOptional = abi::Presence::kOptional;

// One node. Its constructor checks the attributes. Several threads may use it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // Checks the inputs, on any device, and gives a shape for every output port.
  virtual std::vector<Shape> output_shapes(const Call& call) const = 0;
  virtual void run_on_cpu(cpu::Runtime& runtime, const Call& call) const = 0;
};

struct Operator {
  const char* name;
  std::vector<Port> inputs, outputs;
  std::unique_ptr<Kernel> (*create)(Attributes&);
  const char* domain = kDomain;
};

template <class Concrete>
std::unique_ptr<Kernel> create(Attributes& attributes) {
  return std::make_unique<Concrete>(attributes);
}

std::vector<Operator> conv_operators();
std::vector<Operator> nearest_operators();
std::vector<Operator> batch_norm_operators();
std::vector<Operator> linear_operators();
std::vector<Operator> noise_operators();
std::vector<Operator> pointwise_operators();
std::vector<Operator> pool_operators();

}  // namespace ortgrad::ort
