// The strided copy whose source and target run along different axes.
#include "axes.cuh"

constexpr int kTurns = 8;  // moves.py has the same tile of kThreads * kTurns elements.

// One of the two axes of a tile.
template <class Index>
struct Side {
  Index extent;
  Index stride;  // In the tensor that does not run along it.
  unsigned bits;
};

// Fast because a block reads a tile along the source's rows and writes it along the target's. The
// tile is as narrow as a short axis allows, and its swizzle avoids bank conflicts at every shape.
// The offsets of `tiles` are the source's, the target's, and a tile's first place on either side.
template <class Space, class Unit>
__global__ void __launch_bounds__(kThreads)
    transpose_tiles(Space tiles, Side<typename Space::Index> read,
                    Side<typename Space::Index> written, const Unit* __restrict__ source,
                    Unit* __restrict__ target) {
  using Index = typename Space::Index;
  const auto offsets = tiles.offsets(blockIdx.x);
  const Index read_left = read.extent - offsets[2], written_left = written.extent - offsets[3];
  unsigned* traded = reinterpret_cast<unsigned*>(ptx::shared_memory());
  const auto swizzled = [&](unsigned seat) {
    return seat ^ (seat >> max(read.bits, 5u) << (5 - min(written.bits, 5u)) & 31);
  };

  Unit units[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int seat = turn * kThreads + threadIdx.x;
    const int along = seat & ((1 << read.bits) - 1), row = seat >> read.bits;
    const bool inside = along < read_left && row < written_left;
    units[turn] = inside ? source[offsets[0] + row * written.stride + along] : Unit{};
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    traded[swizzled(turn * kThreads + threadIdx.x)] = units[turn];
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int seat = turn * kThreads + threadIdx.x;
    const int along = seat & ((1 << written.bits) - 1), row = seat >> written.bits;
    if (along < written_left && row < read_left) {
      target[offsets[1] + row * read.stride + along] = traded[swizzled(along << read.bits | row)];
    }
  }
}
