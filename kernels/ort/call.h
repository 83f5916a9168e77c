// The tensors of one run of one node, checked and allocated. They may lie on any device.
#pragma once

#include "ort/node.h"

namespace ortgrad::ort {

// Returns a view of an ORT tensor. A null value gives a tensor that converts to false.
Tensor view_of(const OrtValue* value);

class Call {
 public:
  enum Place { kHost, kDevice };
  Call(const Node& node, OrtKernelContext* context, Place place);

  // An optional input or output that the node omits is a tensor that converts to false.
  const Tensor& input(size_t index) const { return inputs_[index]; }
  const Tensor& output(size_t index) const { return outputs_[index]; }

  // These arrays have one tensor for each port.
  const Tensor* inputs() const { return inputs_.data(); }
  const Tensor* outputs() const { return outputs_.data(); }

  // Fails if the input is present with another shape.
  void expect_shape(size_t index, const Shape& shape) const;

  // Returns the values of a one-dimensional input on the host, or none if it is omitted.
  template <class T>
  std::vector<T> list(size_t index) const {
    const int64_t count = list_length(index);
    return {input(index).as<T>(), input(index).as<T>() + count};
  }

 private:
  void read_inputs(OrtKernelContext* context);
  void allocate_outputs(OrtKernelContext* context, const Kernel& kernel, Place place);
  double least_bytes(const Kernel& kernel, const std::vector<Shape>& outputs) const;
  void check_type(const Port& port, DType given) const;
  int64_t list_length(size_t index) const;

  const Operator& op_;
  std::vector<Tensor> inputs_, outputs_;
};

}  // namespace ortgrad::ort
