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
  // Reads a list that may be empty. It is for standard operators, whose attribute types ORT has
  // already checked.
  Shape any_integers(const char* name);

  // Reads a string as an enumerator. `words` are in the enum's order, and the first is the default.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<const char*> words) {
    return static_cast<Enum>(find_word(name, words));
  }

  // Whether this input is an initializer that no run can override.
  bool input_is_constant(size_t index) const;

  // Returns the attributes that have been read so far, as a JSON object.
  std::string json() const { return '{' + fields_ + '}'; }

 private:
  std::string& add_field(const char* name);
  // Takes ownership of the status of a read, and returns false if the node has no such attribute.
  bool found(OrtStatus* status, const char* name, const char* kind) const;
  int find_word(const char* name, std::initializer_list<const char*> words);

  const OrtKernelInfo* info_;
  std::string fields_;
};

}  // namespace ortgrad::ort
