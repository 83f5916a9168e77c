#include "problem/matmul.h"

#include <algorithm>

#include "problem/error.h"

namespace ortgrad {
namespace {

void check_axes(const char* name, const Shape& axes, int64_t rank) {
  for (const int64_t axis : axes) {
    require(0 <= axis && axis < rank && std::count(axes.begin(), axes.end(), axis) == 1, name, " ",
            axes, " must be distinct axes below ", rank);
  }
}

// Returns the view of a dense tensor, and sets `sizes` to its shape.
StridedMatrices view(const char* name, const MatrixAxes& of, const Shape& shape, Shape& sizes) {
  const size_t rank = of.axes.size() + of.picks.size();
  require(shape.size() == rank, name, " ", shape, " must have rank ", rank);
  Shape strides(rank, 1);
  for (size_t axis = rank - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  StridedMatrices result;
  auto pick = of.picks.begin();
  for (size_t axis = 0; axis < rank; ++axis) {
    if (std::count(of.axes.begin(), of.axes.end(), static_cast<int64_t>(axis))) continue;
    require(0 <= *pick && *pick < shape[axis], name, " ", shape, " has no index ", *pick,
            " along axis ", axis);
    result.offset += *pick++ * strides[axis];
  }
  for (const int64_t axis : of.axes) {
    const bool broadcasts = shape[axis] == 1 && sizes.size() + 2 < of.axes.size();
    result.strides.push_back(broadcasts ? 0 : strides[axis]);
    sizes.push_back(shape[axis]);
  }
  return result;
}

}  // namespace

void MatMulAttributes::check() const {
  const int64_t rank = y_axes.size();
  require(rank >= 2 && a.axes.size() == y_axes.size() && b.axes.size() == y_axes.size(),
          "a_axes, b_axes and y_axes must have one length, of at least 2");
  check_axes("a_axes", a.axes, rank + a.picks.size());
  check_axes("b_axes", b.axes, rank + b.picks.size());
  check_axes("y_axes", y_axes, rank);
  for (const MatrixAxes* each : {&a, &b}) {
    const int64_t last = rank + each->picks.size() - 1;
    require(each->axes[rank - 2] == last || each->axes[rank - 1] == last,
            "an operand's last axis must be its rows or its columns");
  }
  require(y_axes.back() >= rank - 2, "y_axes must end with the rows or the columns");
}

MatMulProblem make_matmul_problem(const MatMulAttributes& attributes, const Shape& a,
                                  const Shape& b) {
  MatMulProblem problem;
  Shape left, right;
  problem.a = view("A", attributes.a, a, left);
  problem.b = view("B", attributes.b, b, right);
  const size_t rank = left.size();
  problem.rows = left[rank - 2], problem.depth = left.back(), problem.columns = right.back();
  require(right[rank - 2] == problem.depth, "cannot multiply ", left, " by ", right);
  for (size_t axis = 0; axis + 2 < rank; ++axis) {
    require(left[axis] == right[axis] || left[axis] == 1 || right[axis] == 1, "cannot multiply ",
            left, " by ", right);
    problem.batch.push_back(left[axis] == 1 ? right[axis] : left[axis]);
  }

  Shape product = problem.batch;
  product.insert(product.end(), {problem.rows, problem.columns});
  check_shape("Y", product);
  for (const int64_t axis : attributes.y_axes) problem.y_shape.push_back(product[axis]);
  problem.y.strides.resize(rank);
  int64_t stride = 1;
  for (size_t place = rank; place-- > 0; stride *= problem.y_shape[place]) {
    problem.y.strides[attributes.y_axes[place]] = stride;
  }
  return problem;
}

}  // namespace ortgrad
