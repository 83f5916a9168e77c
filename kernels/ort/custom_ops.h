// Registers the operators with ORT as custom operators on its CPU provider.
#pragma once

#include <array>

#include "ort/abi.h"

namespace ortgrad::ort {

// Returns the public domain, the internal one, and the name that optimized files use for that, with
// their operators. They live as long as the process.
std::array<OrtCustomOpDomain*, 3> custom_op_domains();

}  // namespace ortgrad::ort
