// Refuses work that cannot fit in memory. Linux would grant it, and kill the process later.
#pragma once

namespace ortgrad {

// Fails if the machine, or its container, has fewer bytes than this.
void require_memory(const char* what, double bytes);

}  // namespace ortgrad
