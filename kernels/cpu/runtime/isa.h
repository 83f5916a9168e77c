// Chooses among the instruction sets that the microkernels were compiled for.
#pragma once

#include <string>

#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu {

// Returns the sets that this CPU can run, slowest first, separated by ", ".
const std::string& supported_instruction_sets();

// Returns the set that ORTGRAD_ISA names, or else the fastest. Fails if this CPU cannot run it.
const Microkernels& select_microkernels();

}  // namespace ortgrad::cpu
