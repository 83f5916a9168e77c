// Registers the operators with ORT as custom operators on its CPU provider.
#pragma once

#include <array>

#include "ort/abi.h"

namespace ortgrad::ort {

// Returns the public and the internal domain, with their operators. They live as long as the
// process.
std::array<OrtCustomOpDomain*, 2> custom_op_domains();

}  // namespace ortgrad::ort
