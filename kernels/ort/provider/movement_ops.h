// The standard operators that the provider runs as strided copies.
#pragma once

#include <functional>
#include <string_view>

#include "ort/attributes.h"
#include "problem/movement.h"

namespace ortgrad::ort {

// The inputs and the number of outputs of one run of a node.
struct MovementCall {
  std::vector<Tensor> inputs;
  size_t output_count;

  const Shape& x() const { return inputs[0].shape; }
  bool has(size_t input) const { return input < inputs.size() && inputs[input]; }
  // Returns the integers of a host input. If it is absent, returns `attribute`, which is where
  // older opsets keep them.
  Shape list(size_t input, const Shape& attribute = {}) const;
};

using MovementRule = std::function<Movement(const MovementCall&)>;

struct MovementOp {
  enum Kind { kView, kCopy, kRepeat };

  const char* op_type;
  Kind kind;
  size_t settings;  // How many inputs after the first stay on the host.
  MovementRule (*read)(Attributes&);
  int first_version = 1;

  bool on_host(size_t input) const { return 0 < input && input <= settings; }
};

const std::vector<MovementOp>& movement_ops();

}  // namespace ortgrad::ort
