// The element types that the kernels know.
#pragma once

namespace ortgrad {

// The values are ONNX's TensorProto.DataType. A tensor from ORT may hold any other of them.
enum class DType : int {
  kAny = 0,
  kFloat32 = 1,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kBFloat16 = 16
};

}  // namespace ortgrad
