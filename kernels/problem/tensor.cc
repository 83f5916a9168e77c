#include "problem/tensor.h"

#include <array>

#include "problem/error.h"

namespace ortgrad {

void check_shape(const char* name, const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) {
    require(size >= 0, name, " ", shape, " has a negative size");
    if (size == 0) continue;
    require(size <= kMaxElements / count, name, " ", shape, " is too large");
    count *= size;
  }
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

int64_t element_bytes(DType type) {
  if (type == DType::kFloat32 || type == DType::kInt32) return 4;
  return type == DType::kInt64 ? 8 : type == DType::kBool ? 1 : 2;
}

std::ostream& operator<<(std::ostream& out, DType type) {
  static constexpr std::array kNames{"undefined",  "float32", "uint8",  "int8",   "uint16",
                                     "int16",      "int32",   "int64",  "string", "bool",
                                     "float16",    "float64", "uint32", "uint64", "complex64",
                                     "complex128", "bfloat16"};
  const auto code = static_cast<size_t>(type);
  return code < kNames.size() ? out << kNames[code] : out << "ONNX type " << code;
}

}  // namespace ortgrad
