// The Reduce operator: a sum or a maximum over the results of a Program, which code.py generates.
#include "ports.cuh"

struct Sum {
  static DEVICE float identity() { return 0; }
  static DEVICE float of(float a, float b) { return a + b; }
};

struct Maximum {
  static DEVICE float identity() { return minus_infinity(); }
  static DEVICE float of(float a, float b) { return op::Max(a, b); }
};

// A team is the threads of a block that reduce into one result. Their thread numbers differ only in
// `bits` bits from `shift` on: the lowest bits if the innermost axis is reduced, and otherwise the
// highest.
struct Teams {
  unsigned shift, bits;

  DEVICE unsigned mask() const { return ((1u << bits) - 1) << shift; }
  DEVICE unsigned member() const { return (threadIdx.x & mask()) >> shift; }
  DEVICE unsigned team() const {
    return threadIdx.x >> (shift + bits) << shift | (threadIdx.x & ((1u << shift) - 1));
  }

  // Leaves the team's totals with its first member, always combined in the same order.
  template <class Kind, int kCount>
  DEVICE void combine(float (&totals)[kCount]) const {
    for (unsigned flip = 1u << shift; flip & mask() & 31; flip *= 2) {
#pragma unroll
      for (float& total : totals) total = Kind::of(total, __shfl_xor_sync(~0u, total, flip));
    }
    const unsigned warps = mask() & ~31u, step = warps & -warps;
    if (warps == 0) return;
    float* exchanged = reinterpret_cast<float*>(ptx::shared_memory()) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kCount; ++i) exchanged[i * kThreads] = totals[i];
    __syncthreads();
#pragma unroll 1
    for (unsigned other = step; member() == 0 && other <= warps; other += step) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        totals[i] = Kind::of(totals[i], exchanged[i * kThreads + other]);
      }
    }
  }
};

// This is fast because a warp's threads read adjacent runs whichever axes are reduced, and the
// program's result is never stored. Row y of the grid reduces `span` runs into row y of the result.
template <class Program, class Kind, class Kept, class Reduced, int kSize, int kTurns, class Result,
          class... Inputs>
__global__ void __launch_bounds__(kThreads, 1)
    reduce_runs(Kept kept, Reduced reduced, Teams teams, typename Kept::Index span, float divisor,
                Program program, typename Program::Scalars scalars,
                typename Result::Element* __restrict__ result,
                typename Inputs::Element* __restrict__... inputs) {
  using Index = typename Kept::Index;
  constexpr int kInputs = sizeof...(Inputs), kTotals = Result::kElements;
  const Index part = blockIdx.y, members = 1 << teams.bits;
  const Index own = static_cast<Index>(blockIdx.x) * (blockDim.x >> teams.bits) + teams.team();
  const Index end = own < kept.count ? min(reduced.count, (part + 1) * span) : 0;
  const auto base = kept.offsets(min(own, kept.count - 1));

  float totals[kTotals];
#pragma unroll
  for (float& total : totals) total = Kind::identity();
#pragma unroll 1
  for (Index first = part * span + teams.member(); first < end; first += kTurns * members) {
    Values<kSize, kInputs + 1> values[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Index item = first + turn * members;
      const auto offsets = reduced.offsets(item < end ? item : first, base);
      values[turn].template load<Inputs...>(offsets, inputs...);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      values[turn].compute(program, scalars);
      float (&terms)[kSize] = values[turn].ports[kInputs];
#pragma unroll
      for (int i = kSize - 1; i >= kTotals; --i) terms[i / 2] = Kind::of(terms[i / 2], terms[i]);
      const bool counts = first + turn * members < end;
#pragma unroll
      for (int i = 0; i < kTotals; ++i) {
        totals[i] = Kind::of(totals[i], counts ? terms[i] : Kind::identity());
      }
    }
  }

  teams.combine<Kind>(totals);
  if (teams.member() > 0 || own >= kept.count) return;
#pragma unroll
  for (float& total : totals) total /= divisor;
  Result::store(result, part * kept.count + own, totals);
}
