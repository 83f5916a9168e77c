// Chooses the tiles and blocks of a Winograd convolution, from the problem alone.
#pragma once

#include <optional>

#include "cpu/conv/winograd/request.h"

namespace ortgrad::cpu::winograd {

// Returns the cheapest plan that is accurate enough, or none if direct convolution is cheaper. A
// `seed` other than zero picks any accurate plan at random, so that tests reach them all with small
// problems.
std::optional<Plan> choose_plan(const Request& request, uint64_t seed);

}  // namespace ortgrad::cpu::winograd
