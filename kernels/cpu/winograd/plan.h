// Chooses the tiles and blocks of a Winograd convolution, from the problem alone.
#pragma once

#include <optional>

#include "cpu/winograd/products.h"

namespace ortgrad::cpu::winograd {

struct Plan {
  Tiles tiles;
  Blocking blocking;
};

// Each gives the cheapest plan that is accurate enough, or none if direct sums are cheaper.
std::optional<Plan> plan_correlation(const Microkernels& simd, const ConvProblem& problem,
                                     Direction direction);
std::optional<Plan> plan_weight_gradient(const Microkernels& simd, const ConvProblem& problem,
                                         int64_t split_k);

}  // namespace ortgrad::cpu::winograd
