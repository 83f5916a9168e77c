// The interface of the microkernels that normalize rows of floats. Like microkernels.h, it declares
// plain data only.
#pragma once

#include <cstdint>

namespace ortgrad::cpu {

// Some adjacent rows of dense tensors that all have one shape.
struct Rows {
  int64_t first, end;  // In elements, from the start of a tensor.
  int64_t width;       // At least one.
  int64_t tensor_size;
};

struct RowKernels {
  // `bias` may be null.
  void (*layer_norm)(const Rows& rows, const float* x, const float* scale, const float* bias,
                     float epsilon, float* y);
  // Also adds each row's terms to `dscale` and `dbias`, which are padded to whole vectors.
  void (*layer_norm_grad)(const Rows& rows, const float* dy, const float* x, const float* scale,
                          float epsilon, float* dx, float* dscale, float* dbias);
  void (*softmax)(const Rows& rows, const float* x, float* y);
  void (*softmax_grad)(const Rows& rows, const float* dy, const float* y, float* dx);
};

}  // namespace ortgrad::cpu
