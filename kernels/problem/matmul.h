// A batch of matrix products whose operands and result are strided views of dense tensors.
#pragma once

#include "problem/tensor.h"

namespace ortgrad {

// Says how a product sees a tensor. `axes` lists the tensor's axes in the product's order: those of
// the batch, the rows, the columns. Each other axis is held at an index, which `picks` gives.
struct MatrixAxes {
  Shape axes, picks;
};

struct MatMulAttributes {
  MatrixAxes a, b;
  Shape y_axes;  // The result is the product, transposed by this.

  void check() const;
};

// The strides are in the product's order of axes, and are zero where an operand broadcasts.
struct StridedMatrices {
  int64_t offset = 0;
  Shape strides;

  int64_t row_stride() const { return strides[strides.size() - 2]; }
  int64_t column_stride() const { return strides.back(); }
};

struct MatMulProblem {
  Shape batch, y_shape;
  int64_t rows, depth, columns;
  StridedMatrices a, b, y;
};

MatMulProblem make_matmul_problem(const MatMulAttributes& attributes, const Shape& a,
                                  const Shape& b);

}  // namespace ortgrad
