// Chooses the tiles and blocks of a Winograd convolution, from the problem alone.
#pragma once

#include <optional>

#include "cpu/conv/winograd/request.h"

namespace ortgrad::cpu::winograd {

// The cheapest plan that is accurate enough, or none if direct sums are cheaper. A `seed` other
// than zero draws any accurate plan instead, so that tests reach them all with small problems.
std::optional<Plan> choose_plan(const Request& request, uint64_t seed);

}  // namespace ortgrad::cpu::winograd
