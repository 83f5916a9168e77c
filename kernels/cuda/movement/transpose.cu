// The tiled transpose: a strided copy whose source and target are contiguous along different axes.
#include "axes.cuh"

constexpr int kTurns = 8;  // moves.py has the same tile of kThreads * kTurns elements.

// One of the two axes of a tile.
template <class Index>
struct Side {
  Index extent;
  Index stride;  // The stride in the tensor that is not contiguous along this axis.
  unsigned bits;
};

// This is fast because a block reads a tile along the source's rows and, through shared memory,
// writes it along the target's. The tile narrows to fit a short axis, and its swizzle avoids bank
// conflicts at every shape.
//
// `tiles` gives four offsets for each tile: in the source, in the target, along `read` and along
// `written`.
template <class Space, class Unit>
__global__ void __launch_bounds__(kThreads)
    transpose_tiles(Space tiles, Side<typename Space::Index> read,
                    Side<typename Space::Index> written, const Unit* __restrict__ source,
                    Unit* __restrict__ target) {
  using Index = typename Space::Index;
  const auto offsets = tiles.offsets(blockIdx.x);
  const Index read_left = read.extent - offsets[2], written_left = written.extent - offsets[3];
  unsigned* exchanged = reinterpret_cast<unsigned*>(ptx::shared_memory());
  const auto swizzled = [&](unsigned position) {
    return position ^ (position >> max(read.bits, 5u) << (5 - min(written.bits, 5u)) & 31);
  };

  Unit units[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int position = turn * kThreads + threadIdx.x;
    const int along = position & ((1 << read.bits) - 1), row = position >> read.bits;
    const bool inside = along < read_left && row < written_left;
    units[turn] = inside ? source[offsets[0] + row * written.stride + along] : Unit{};
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    exchanged[swizzled(turn * kThreads + threadIdx.x)] = units[turn];
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int position = turn * kThreads + threadIdx.x;
    const int along = position & ((1 << written.bits) - 1), row = position >> written.bits;
    if (along < written_left && row < read_left) {
      target[offsets[1] + row * read.stride + along] =
          exchanged[swizzled(along << read.bits | row)];
    }
  }
}
