// Maps a flat index to an offset in each of several strided tensors. axes.py fills in the structs.
#pragma once

#include "streaming.cuh"

// Chooses the number and divisor types that suit an index of 32 or 64 bits.
template <class Index>
struct Counting {
  using Number = unsigned;
  using Extent = Divisor;
};
template <>
struct Counting<i64> {
  using Number = i64;
  using Extent = WideDivisor;
};

// An iteration space of kRank axes that kTensors tensors share. The index is an int unless a tensor
// is too large for one.
template <class IndexType, int kRank, int kTensors>
struct Axes {
  using Index = IndexType;
  using Offsets = Array<Index, kTensors>;

  Index count;
  Array<typename Counting<Index>::Extent, kRank> extents;  // The innermost axis comes first.
  Array<Index, kRank * kTensors> strides;

  DEVICE Offsets offsets(Index index) const {
    Offsets zeros;  // NVRTC would load a `{}` from global memory.
#pragma unroll
    for (int i = 0; i < kTensors; ++i) zeros[i] = 0;
    return offsets(index, zeros);
  }

  DEVICE Offsets offsets(Index index, Offsets sums) const {
    typename Counting<Index>::Number rest = index;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      const Index place = axis + 1 < kRank ? extents[axis].split(rest) : rest;
#pragma unroll
      for (int i = 0; i < kTensors; ++i) sums[i] += place * strides[axis * kTensors + i];
    }
    return sums;
  }
};

// Returns the item that this thread takes in one of its kTurns turns. A warp's items are adjacent,
// so its accesses coalesce.
template <class Index, int kTurns>
DEVICE Index item_of_thread(int turn) {
  return (static_cast<Index>(blockIdx.x) * kTurns + turn) * kThreads + threadIdx.x;
}
