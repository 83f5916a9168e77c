#include "cpu/runtime/isa.h"

#include <strings.h>

#include <cstdlib>
#include <vector>

#include "problem/error.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define ORTGRAD_DECLARE_SET(isa)           \
  namespace isa {                          \
  extern const Microkernels kMicrokernels; \
  }

namespace ortgrad::cpu {

ORTGRAD_DECLARE_SET(baseline)
ORTGRAD_DECLARE_SET(avx2)
ORTGRAD_DECLARE_SET(avx512)
ORTGRAD_DECLARE_SET(neon)

namespace {

#if defined(__x86_64__)
bool runs_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

std::vector<const Microkernels*> detect() {
  std::vector<const Microkernels*> sets{&baseline::kMicrokernels};
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  sets.push_back(&avx2::kMicrokernels);
  if (runs_avx512()) sets.push_back(&avx512::kMicrokernels);
#elif defined(__aarch64__)
  sets.push_back(&neon::kMicrokernels);
#endif
  return sets;
}

const std::vector<const Microkernels*>& supported() {
  static const auto sets = detect();
  return sets;
}

}  // namespace

const std::string& supported_instruction_sets() {
  static const std::string names = [] {
    std::string joined;
    for (const Microkernels* set : supported()) {
      joined.append(joined.empty() ? "" : ", ").append(set->name);
    }
    return joined;
  }();
  return names;
}

const Microkernels& select_microkernels() {
  const char* wanted = std::getenv("ORTGRAD_ISA");
  if (!wanted || !*wanted) return *supported().back();
  for (const Microkernels* set : supported()) {
    if (strcasecmp(wanted, set->name) == 0) return *set;
  }
  fail("ORTGRAD_ISA is '", wanted, "', but this CPU can run only ", supported_instruction_sets());
}

}  // namespace ortgrad::cpu
