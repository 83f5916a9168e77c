// The cost model of direct convolution. It estimates the cycles that a plan takes on a core that
// issues two vector multiply-adds in each cycle.
#pragma once

#include "cpu/conv/direct/plan.h"

namespace ortgrad::cpu {

// Returns the vector multiply-adds that one pixel costs if the lanes run along the sum.
inline double cost_of_dots(const Microkernels& simd, double taps, int64_t depth, int64_t columns) {
  constexpr double kAddLanes = 3;  // The cost of summing a vector's lanes.
  return columns * (taps * ceil_div(depth, simd.lanes) + kAddLanes);
}

class CutCosts {
 public:
  CutCosts(const Microkernels& simd, const ConvProblem& problem, Direction direction, DType type);

  // Returns the taps that one result sums, on average and ignoring the padding.
  double taps() const { return taps_; }

  // These estimate the whole job on one core.
  double cycles(const CorrelatePlan& plan) const;
  double cycles(const WeightGradientPlan& plan) const;

  // Whether a tile's source and results, and the next tile's, stay in L2.
  bool fits_cache(const Cuts& cuts) const;
  // Returns the most steps between two groups of prefetches. Prefetches in bursts stall the
  // multiply-adds, so the more bytes a tile needs for its work, the shorter its segments are.
  int64_t segment_steps(const Cuts& cuts) const;

 private:
  double vectors(int64_t channels) const { return ceil_div(channels, simd_.lanes); }
  double moving(double pixels, int64_t channels, Staging staging) const;
  double moving_source(const Cuts& cuts) const;
  double moving_result(const Cuts& cuts) const;

  const Microkernels& simd_;
  const bool channels_last_;
  const DType type_;
  double taps_;
};

}  // namespace ortgrad::cpu
