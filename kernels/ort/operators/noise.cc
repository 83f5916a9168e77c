// Binds Noise, the source of dropout's random numbers, to ORT.
#include "cpu/pointwise/pointwise.h"
#include "ort/call.h"
#include "problem/error.h"

namespace ortgrad::ort {
namespace {

class Noise final : public Kernel {
 public:
  explicit Noise(Attributes& node) : stream_(node.integer("stream", 0)) {
    require(stream_ >= 0, "stream must be at least 0, not ", stream_);
  }

  std::vector<Shape> output_shapes(const Call& call) const override {
    call.expect_shape(0, {2});
    const Shape shape = call.list<int64_t>(1);
    check_shape("shape", shape);
    return {shape};
  }

  void run_on_cpu(cpu::Runtime& runtime, const Call& call) const override {
    const int64_t* key = call.input(0).as<int64_t>();
    cpu::noise(runtime, key[0], key[1], stream_, call.output(0));
  }

 private:
  const int64_t stream_;
};

}  // namespace

std::vector<Operator> noise_operators() {
  return {{"Noise",
           {{"key", PortType::kKey}, {"shape", PortType::kSizes}},
           {{"Y", PortType::kFloat32}},
           create<Noise>,
           kInternalDomain}};
}

}  // namespace ortgrad::ort
