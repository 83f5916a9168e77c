// Typed access to a node's attributes. A wrong type or value is an error, never the default.
#pragma once

#include <initializer_list>
#include <string>

#include "ort/abi.h"
#include "problem/tensor.h"

namespace ortgrad::ort {

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  int64_t integer(const char* name, int64_t fallback);
  float real(const char* name, float fallback);
  bool flag(const char* name);
  Shape integers(const char* name);
  // For a standard operator, whose attribute types ORT has checked. The list may be empty.
  Shape any_integers(const char* name);

  // `words` are in the order of the enumeration, and the first is the default.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<const char*> words) {
    return static_cast<Enum>(find_word(name, words));
  }

  // True for an initializer that no run can override.
  bool input_is_constant(size_t index) const;

  // Those that have been read, as a JSON object.
  std::string json() const { return '{' + fields_ + '}'; }

 private:
  std::string& add_field(const char* name);
  // Takes over the status of a read. False means that the node has no such attribute.
  bool found(OrtStatus* status, const char* name, const char* kind) const;
  int find_word(const char* name, std::initializer_list<const char*> words);

  const OrtKernelInfo* info_;
  std::string fields_;
};

}  // namespace ortgrad::ort
