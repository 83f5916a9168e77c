// A loop of multiply-adds that touches no memory. `ortgrad bench` times it as the CPU's peak rate.
#include "cpu/ukernels/simd/vector.h"

#define ORTGRAD_JOIN(stem, isa) stem##isa
#define ORTGRAD_FOR_SET(stem, isa) ORTGRAD_JOIN(stem, isa)

// Returns the number of floating-point operations done.
extern "C" __attribute__((visibility("default"))) double ORTGRAD_FOR_SET(
    ortgrad_multiply_add_, ORTGRAD_ISA)(int64_t rounds) {
  using namespace ortgrad::cpu;
  constexpr int kChains = 12;  // Enough to hide the latency, and few enough for 16 registers.
  volatile float opaque = 0.5f;
  const Floats factor = splat(opaque), term = splat(opaque);
  Floats chains[kChains];
  ORTGRAD_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    ORTGRAD_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + term;
  }
  Floats total{};
  ORTGRAD_UNROLL
  for (int i = 0; i < kChains; ++i) total += chains[i];
  for (int lane = 0; lane < kLanes; ++lane) opaque = total[lane];
  return 2.0 * kChains * kLanes * rounds;
}
