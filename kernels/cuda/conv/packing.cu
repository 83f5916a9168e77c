// The packing pass. It copies four strided axes into dense rows of whole 128-bit packs, and pads
// the last axis with zeros.
#include "tensor.cuh"

constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;

// A row of the result spans the first two axes, and a column the last two.
struct Packing {
  Array<i64, 4> strides;
  Divisor second_axis, last_axis_packs, column_tiles;
  unsigned rows, columns, last_axis;
  unsigned across_bits;  // A block takes 2^across_bits columns, at most 8.
  bool transposes;       // Set if the source is contiguous along the rows' axes.
  bool to_tf32;          // Set if the words are float32 that must be rounded for the tensor cores.
};

// This is fast because a warp reads along whichever axis is contiguous in the source, and the block
// exchanges packs through shared memory to write whole cache lines. Equal types are copied as bits.
template <class From, class To>
__global__ void __launch_bounds__(kThreads)
    pack_tensor(const From* __restrict__ source, To* __restrict__ target,
                const __grid_constant__ Packing packing) {
  constexpr int kSize = kPackSize<To>;
  const unsigned bits = packing.across_bits, across = 1 << bits, height = kThreads >> bits;
  unsigned row_tile = blockIdx.x;
  const unsigned first_column = packing.column_tiles.split(row_tile) * across;
  const unsigned first_row = row_tile * height;
  Pack<To>* exchanged = reinterpret_cast<Pack<To>*>(ptx::shared_memory());
  const auto swizzled = [&](unsigned position) { return position ^ (position / 8 & (across - 1)); };

  const unsigned own_row = threadIdx.x >> bits, own_column = threadIdx.x & (across - 1);
  const unsigned row = packing.transposes ? threadIdx.x & (height - 1) : own_row;
  const unsigned column = packing.transposes ? threadIdx.x >> (kThreadBits - bits) : own_column;
  unsigned first = first_row + row, third = first_column + column;
  if (first < packing.rows && third < packing.columns) {
    const unsigned second = packing.second_axis.split(first);
    const unsigned last = packing.last_axis_packs.split(third) * kSize;
    const auto& strides = packing.strides;
    source += first * strides[0] + second * strides[1] + third * strides[2] + last * strides[3];
    From values[kSize];
#pragma unroll
    for (int e = 0; e < kSize; ++e) {
      values[e] = last + e < packing.last_axis ? source[e * strides[3]] : From{};
    }
    Pack<To> pack;
#pragma unroll
    for (int e = 0; e < kSize; ++e) {
      if constexpr (kSame<From, To>) {
        pack.items[e] = values[e];
      } else {
        pack.items[e] = narrow<To>(values[e]);
      }
      if constexpr (kSame<To, unsigned>) {
        if (packing.to_tf32) pack.items[e] = ptx::round_to_tf32(__uint_as_float(values[e]));
      }
    }
    exchanged[swizzled(row * across + column)] = pack;
  }
  __syncthreads();
  if (first_row + own_row < packing.rows && first_column + own_column < packing.columns) {
    const i64 at = static_cast<i64>(first_row + own_row) * packing.columns + first_column;
    reinterpret_cast<Pack<To>*>(target)[at + own_column] = exchanged[swizzled(threadIdx.x)];
  }
}
