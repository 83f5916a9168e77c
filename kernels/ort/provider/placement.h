// Decides which nodes of a graph the provider runs on the GPU.
#pragma once

#include "ort/api.h"

namespace ortgrad::ort {

// Claims our nodes, and the standard ones that move or measure their tensors. Shape arithmetic
// stays on the host, since it never touches those tensors. ORT calls this several times.
void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* claims);

}  // namespace ortgrad::ort
