// Refuses work that cannot fit in memory. Linux would grant it, and kill the process later.
#pragma once

#include <string>

namespace ortgrad {

// Returns the most bytes that the process may hold: the least of the machine's memory, the limits
// of its cgroup and of that one's ancestors, and its ulimits. `process` is its folder in /proc.
// opset/core/machine.py reads the same.
double memory_limit(const std::string& process);

// Fails if this process may hold fewer bytes than this.
void require_memory(const char* what, double bytes);

}  // namespace ortgrad
