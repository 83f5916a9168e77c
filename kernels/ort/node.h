// The table of operators, and one node of a session, whichever provider runs it.
#pragma once

#include "ort/operator.h"

namespace ortgrad::ort {

const std::vector<Operator>& operators();

// Returns the words that name a node in an error message.
std::string label_of(const char* op_type, const OrtKernelInfo* info);

struct Node {
  // Fails, naming the node, if an attribute is wrong.
  Node(const Operator& op, const OrtKernelInfo* info);

  const Operator& op;
  std::string label;
  std::string attributes_json;
  std::unique_ptr<Kernel> kernel;
};

}  // namespace ortgrad::ort
