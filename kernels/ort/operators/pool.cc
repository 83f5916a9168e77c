// Binds pooling and its gradient to ORT: their ports, attributes and shape checks.
#include "cpu/resample/pool.h"
#include "ort/call.h"

namespace ortgrad::ort {
namespace {

class PoolKernel : public Kernel {
 public:
  explicit PoolKernel(Attributes& node) {
    attributes_.kind = node.choice<PoolKind>("kind", {"max", "average"});
    ConvAttributes& window = attributes_.window;
    window.kernel_shape = node.integers("kernel_shape");
    window.strides = node.integers("strides");
    window.pads = node.integers("pads");
    window.dilations = node.integers("dilations");
    window.auto_pad =
        node.choice<AutoPad>("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
    window.channels_last = node.flag("channels_last");
    attributes_.ceil_mode = node.flag("ceil_mode");
    attributes_.count_include_pad = node.flag("count_include_pad");
    attributes_.check();
  }

 protected:
  PoolProblem problem_of(const Tensor& x) const { return make_pool_problem(attributes_, x.shape); }

 private:
  PoolAttributes attributes_;
};

class Pool final : public PoolKernel {
 public:
  using PoolKernel::PoolKernel;

  std::vector<Shape> output_shapes(const Call& call) const override {
    return {problem_of(call.input(0)).y_shape};
  }

  void run_on_cpu(cpu::Runtime& runtime, const Call& call) const override {
    cpu::pool(runtime, problem_of(call.input(0)), call.input(0), call.output(0));
  }
};

class PoolGrad final : public PoolKernel {
 public:
  using PoolKernel::PoolKernel;

  std::vector<Shape> output_shapes(const Call& call) const override {
    call.expect_shape(0, problem_of(call.input(1)).y_shape);
    return {call.input(1).shape};
  }

  void run_on_cpu(cpu::Runtime& runtime, const Call& call) const override {
    cpu::pool_grad(runtime, problem_of(call.input(1)), call.input(0), call.input(1),
                   call.output(0));
  }
};

}  // namespace

std::vector<Operator> pool_operators() {
  const Port x{"X", PortType::kData}, y{"Y", PortType::kData};
  const Port dx{"dX", PortType::kData}, dy{"dY", PortType::kData};
  return {
      {"Pool", {x}, {y}, create<Pool>, kInternalDomain},
      {"PoolGrad", {dy, x}, {dx}, create<PoolGrad>, kInternalDomain},
  };
}

}  // namespace ortgrad::ort
