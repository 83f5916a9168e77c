#pragma once

#include <array>

#include "ort/abi.h"

namespace ortgrad::ort {

// The domain ai.ortgrad with every operator in it. It lives as long as the process.
std::array<OrtCustomOpDomain*, 2> custom_op_domains();

}  // namespace ortgrad::ort
