#include "ort/attributes.h"

#include <cmath>
#include <cstring>

#include "ort/api.h"
#include "ort/json.h"
#include "problem/error.h"

namespace ortgrad::ort {

bool Attributes::found(OrtStatus* status, const char* name, const char* kind) const {
  if (!Handle<OrtStatus>(status)) return true;
  // ORT gives one error code for a missing attribute and a mistyped one. Only the text differs.
  int64_t unused;
  const Handle<OrtStatus> probe(api().KernelInfoGetAttribute_int64(info_, name, &unused));
  const bool exists = !probe || std::strstr(api().GetErrorMessage(probe.get()), "match");
  require(!exists, "attribute ", name, " must be ", kind);
  return false;
}

std::string& Attributes::add_field(const char* name) {
  return fields_.append(fields_.empty() ? "\"" : ",\"").append(name).append("\":");
}

int64_t Attributes::integer(const char* name, int64_t fallback) {
  int64_t value;
  if (!found(api().KernelInfoGetAttribute_int64(info_, name, &value), name, "an integer")) {
    return fallback;
  }
  append_json(add_field(name), value);
  return value;
}

float Attributes::real(const char* name, float fallback) {
  float value;
  if (!found(api().KernelInfoGetAttribute_float(info_, name, &value), name, "a float")) {
    return fallback;
  }
  require(std::isfinite(value), name, " must be finite, not ", value);
  append_json(add_field(name), double{value});
  return value;
}

bool Attributes::flag(const char* name) {
  const int64_t value = integer(name, 0);
  require(value == 0 || value == 1, name, " must be 0 or 1, not ", value);
  return value == 1;
}

Shape Attributes::integers(const char* name) {
  size_t count = 0;
  if (!found(api().KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count), name,
             "a list of integers")) {
    return {};
  }
  // ORT reads an attribute of any other type as an empty list.
  require(count > 0, "attribute ", name, " must be a list of one or more integers");
  Shape values(count);
  check(api().KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
  append_json(add_field(name), values);
  return values;
}

Shape Attributes::any_integers(const char* name) {
  size_t count = 0;
  const Handle<OrtStatus> absent(
      api().KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count));
  return absent || count == 0 ? Shape{} : integers(name);
}

bool Attributes::input_is_constant(size_t index) const {
  int constant = 0;
  const OrtValue* value = nullptr;
  check(api().KernelInfoGetConstantInput_tensor(info_, index, &constant, &value));
  return constant != 0;
}

int Attributes::find_word(const char* name, std::initializer_list<const char*> words) {
  const auto get = [&](char* buffer, size_t* size) {
    return api().KernelInfoGetAttribute_string(info_, name, buffer, size);
  };
  size_t size = 0;
  if (!found(get(nullptr, &size), name, "a string")) return 0;
  std::string given = read_string(get);
  for (size_t i = 0; i < words.size(); ++i) {
    if (given != words.begin()[i]) continue;
    add_field(name) += '"' + given + '"';
    return static_cast<int>(i);
  }
  // Make the word printable, since callers decode the message as UTF-8.
  for (char& letter : given) {
    if (letter < ' ' || letter > '~') letter = '?';
  }
  fail(name, " must be one of ", std::vector<const char*>(words), ", not '", given, "'");
}

}  // namespace ortgrad::ort
