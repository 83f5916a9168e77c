// The table of operators, and one node of a session, whichever provider runs it.
#pragma once

#include "ort/operator.h"

namespace ortgrad::ort {

const std::vector<Operator>& operators();

// How errors name a node.
std::string subject_of(const char* op_type, const OrtKernelInfo* info);

struct Node {
  // Fails, naming the node, if an attribute is wrong.
  Node(const Operator& op, const OrtKernelInfo* info);

  const Operator& op;
  std::string subject;
  std::string attributes_json;
  std::unique_ptr<Kernel> kernel;
};

}  // namespace ortgrad::ort
