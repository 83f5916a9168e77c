// Binds nearest and linear resize and their gradients to ORT: their ports, attributes and shapes.
#include "cpu/resample/resize.h"
#include "ort/call.h"
#include "problem/error.h"

namespace ortgrad::ort {
namespace {

ResizeAttributes read_attributes(Attributes& node, bool linear) {
  ResizeAttributes attributes;
  attributes.coordinates = node.choice<CoordinateMode>(
      "coordinate_transformation_mode", {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                         "align_corners", "asymmetric", "tf_half_pixel_for_nn"});
  if (linear) return attributes;
  attributes.rounding = node.choice<NearestMode>(
      "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  return attributes;
}

class Resize final : public Kernel {
 public:
  explicit Resize(ResizeAttributes attributes) : attributes_(attributes) {}

  std::vector<Shape> output_shapes(const Call& call) const override {
    return {problem_of(call).y_shape};
  }

  void run_on_cpu(cpu::Runtime& runtime, const Call& call) const override {
    cpu::resize(runtime, problem_of(call), call.input(0), call.output(0));
  }

 private:
  ResizeProblem problem_of(const Call& call) const {
    const Shape &x_shape = call.input(0).shape, sizes = call.list<int64_t>(2);
    const std::vector<float> scales = call.list<float>(1);
    require(scales.empty() != sizes.empty(), "exactly one of scales and sizes must be given");
    return scales.empty() ? resize_from_sizes(attributes_, x_shape, "sizes", sizes)
                          : resize_from_scales(attributes_, x_shape, scales);
  }

  const ResizeAttributes attributes_;
};

class ResizeGrad final : public Kernel {
 public:
  explicit ResizeGrad(ResizeAttributes attributes) : attributes_(attributes) {}

  std::vector<Shape> output_shapes(const Call& call) const override {
    const ResizeProblem problem = problem_of(call);
    call.expect_shape(0, problem.y_shape);
    return {problem.x_shape};
  }

  void run_on_cpu(cpu::Runtime& runtime, const Call& call) const override {
    cpu::resize_grad(runtime, problem_of(call), call.input(0), call.output(0));
  }

 private:
  ResizeProblem problem_of(const Call& call) const {
    const Shape x_shape = call.list<int64_t>(1);
    const std::vector<float> scales = call.list<float>(2);
    return scales.empty() ? resize_from_sizes(attributes_, x_shape, "dY", call.input(0).shape)
                          : resize_from_scales(attributes_, x_shape, scales);
  }

  const ResizeAttributes attributes_;
};

template <class Concrete, bool kLinear>
std::unique_ptr<Kernel> create_resize(Attributes& node) {
  return std::make_unique<Concrete>(read_attributes(node, kLinear));
}

const Port kScales{"scales", PortType::kScales, kOptional};
const Port kSizes{"sizes", PortType::kSizes, kOptional}, kShape{"x_shape", PortType::kSizes};
const Port kX{"X", PortType::kData}, kY{"Y", PortType::kData};
const Port kDx{"dX", PortType::kData}, kDy{"dY", PortType::kData};

}  // namespace

std::vector<Operator> nearest_operators() {
  return {
      {"NearestInterp", {kX, kScales, kSizes}, {kY}, create_resize<Resize, false>},
      {"NearestInterpGrad", {kDy, kShape, kScales}, {kDx}, create_resize<ResizeGrad, false>},
  };
}

std::vector<Operator> linear_operators() {
  return {
      {"LinearInterp", {kX, kScales, kSizes}, {kY}, create_resize<Resize, true>, kInternalDomain},
      {"LinearInterpGrad",
       {kDy, kShape, kScales},
       {kDx},
       create_resize<ResizeGrad, true>,
       kInternalDomain},
  };
}

}  // namespace ortgrad::ort
