#include "problem/memory.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "problem/error.h"

namespace ortgrad {
namespace {

double machine_memory() {
  double bytes = static_cast<double>(sysconf(_SC_PAGE_SIZE)) * sysconf(_SC_PHYS_PAGES);
  // A container's limit, under cgroup versions 2 and 1.
  for (const char* name :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double limit; std::ifstream(name) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

double gibibytes(double bytes) { return std::round(bytes / (1 << 30) * 10) / 10; }

}  // namespace

void require_memory(const char* what, double bytes) {
  static const double has = machine_memory();
  if (bytes <= has) return;
  fail(what, " needs ", gibibytes(bytes), " GiB of memory, and this machine has ", gibibytes(has));
}

}  // namespace ortgrad
