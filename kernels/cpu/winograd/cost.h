// Estimates the cycles that a convolution takes on one core with two multiply-add pipes. The
// constants are the same for every CPU, so that the choice of algorithm, and so the bits, repeat.
#pragma once

#include "cpu/winograd/products.h"

namespace ortgrad::cpu::winograd {

// The matrix product at each point.
struct Extents {
  int64_t groups, rows, columns, depth;
  bool weight_gradient;
};

class CostModel {
 public:
  CostModel(const Microkernels& simd, const Tiles& tiles, const Extents& extents);

  // If nothing were spread twice, and everything stayed in the cache.
  double least_cycles() const;
  double cycles(const Blocking& blocking) const;
  std::vector<double> features(const Blocking& blocking) const;

 private:
  const Microkernels& simd_;
  Extents extents_;
  int64_t points_;
  double left_, right_, sums_;  // To transform one vector of channels of one item.
};

double direct_cycles(const Microkernels& simd, const ConvProblem& problem);

}  // namespace ortgrad::cpu::winograd
