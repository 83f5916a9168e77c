// Predicts the relative L2 error of a Winograd convolution on random data. math="fast" promises
// 1e-5, and the validator's bound, in opset/conv/winograd_bound.py, follows the same model.
#pragma once

#include "cpu/conv/winograd/request.h"

namespace ortgrad::cpu::winograd {

// The sum at each interpolation point is taken in `runs` runs of `run_steps` products.
struct Summation {
  int64_t run_steps, runs;

  static Summation over(const Blocks& depth, int64_t blocks) {
    return {std::min(depth.size, kRunSteps), blocks * ceil_div(depth.size, kRunSteps)};
  }
};

// Tells whether tiles keep the promise with room to spare, for filters whose taps are of one size.
bool is_accurate(const Request& request, const Tiles& tiles, Summation sum);

// Tells whether a plan keeps the promise for every filter with these sums of squares at its taps,
// which are listed in the order in which they meet the source.
bool is_accurate_for(const Plan& plan, const std::vector<double>& tap_energies);

}  // namespace ortgrad::cpu::winograd
