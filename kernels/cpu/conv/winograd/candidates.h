// Lists the candidate Winograd plans: those that are as accurate as math="fast" promises, and that
// need little memory.
#pragma once

#include "cpu/conv/winograd/request.h"

namespace ortgrad::cpu::winograd {

bool may_apply(const ConvProblem& problem);
std::vector<Tiles> list_tilings(const Request& request);
void for_each_blocking(const Request& request, const Tiles& tiles,
                       const std::function<void(const Blocking&)>& visit);

}  // namespace ortgrad::cpu::winograd
