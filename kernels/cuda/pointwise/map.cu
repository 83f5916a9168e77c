// The Pointwise operator: it runs a Program, which code.py generates, on broadcast tensors.
#include "ports.cuh"

// This is fast because every tensor is touched once, in runs of kSize elements, and a thread issues
// the loads of all its kTurns runs before it uses one. The launch bound of one block lets the
// compiler spend registers on that.
template <class Program, class Space, int kSize, int kTurns, class... Ports>
__global__ void __launch_bounds__(kThreads, 1)
    map_runs(Space space, Program program, typename Program::Scalars scalars,
             typename Ports::Element* __restrict__... tensors) {
  using Index = typename Space::Index;
  Values<kSize, sizeof...(Ports)> values[kTurns];
  typename Space::Offsets offsets[kTurns];
  const auto item = [](int turn) { return item_of_thread<Index, kTurns>(turn); };
  if (item(0) >= space.count) return;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    // A turn past the end repeats the first, so that no branch can hold back a load.
    offsets[turn] = space.offsets(item(turn) < space.count ? item(turn) : item(0));
    values[turn].template load<Ports...>(offsets[turn], tensors...);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    values[turn].compute(program, scalars);
    values[turn].template store<Ports...>(offsets[turn], tensors...);
  }
}
