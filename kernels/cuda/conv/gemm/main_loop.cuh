// The main loop of the implicit GEMM: a multi-stage cp.async pipeline that every direction, type
// and engine shares. Copies of later stages overlap the products of the current one.
#pragma once

#include "engines.cuh"
#include "operands.cuh"
#include "warpgroups.cuh"

// The layout of the block's shared memory. `Tile.shared_bytes` in tiling.py is its size.
template <int kWidth>
struct SharedTiles {
  static constexpr int kStageBytes = (kHeight + kWidth) * kStepBytes;

  static DEVICE char* stages() { return ptx::shared_memory(); }
  // Returns the next stage. Stages form a ring, and are named by their byte offsets.
  static DEVICE unsigned after(unsigned stage) {
    return stage == (kStages<kWidth> - 1) * kStageBytes ? 0 : stage + kStageBytes;
  }
  static DEVICE char* totals() { return stages() + kStages<kWidth> * kStageBytes; }
  // Holds each row's offset in the result, or -1 for a row that is not stored.
  static DEVICE i64* row_offsets() {
    return reinterpret_cast<i64*>(totals() + TotalsTile<kWidth>::kBytes);
  }
};

// Adds the engine's sums to the float32 totals in shared memory. Unlike the tensor cores, this
// second level of the sum rounds to nearest. Each thread touches only its own totals.
template <class Engine>
DEVICE void add_to_totals(const typename Engine::Sums& sums, bool first) {
  using Totals = TotalsTile<Engine::kWidth>;
  using Pair = Pack<float, 2>;
  char* totals = SharedTiles<Engine::kWidth>::totals();
  const unsigned column = Engine::own_column();
  const unsigned own = Totals::offset(Engine::own_row(), column / 4) + column % 4 * 4;
#pragma unroll
  for (int i = 0; i < Engine::kWarpHeight / 8; ++i) {
#pragma unroll
    for (int j = 0; j < Engine::kWarpWidth / 8; ++j) {
      Pair& total = shared_at<Pair>(moved<Totals>(totals, own, Engine::row(i), 2 * j));
      Pair sum{{sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]}};
      if (!first) {
        const Pair before = total;
        sum.items[0] += before.items[0];
        sum.items[1] += before.items[1];
      }
      total = sum;
    }
  }
}

// The loop of an engine that multiplies registers.
//
// Each part is read into registers while the one before is multiplied. So at the step's only
// barrier its stage is already free, and the copies that refill it have two steps to arrive.
template <class Engine, class Refill>
DEVICE void sum_in_parts(int steps, Refill refill) {
  using Shared = SharedTiles<Engine::kWidth>;
  constexpr int kAhead = kStages<Engine::kWidth>;
  unsigned stage = 0;
  typename Engine::Fragments fragments[2];
  static_assert(Engine::kParts % 2 == 0);

  const auto load = [&](int part) {
    Engine::load(fragments[part % 2], Shared::stages() + stage, part);
  };

#pragma unroll
  for (int i = 0; i < kAhead; ++i) refill(i * Shared::kStageBytes);
  ptx::wait_for_copies<kAhead - 1>();
  __syncthreads();
  load(0);

  for (bool first = true; first || steps > 0; first = false, steps -= Engine::kChainSteps) {
    typename Engine::Sums sums = {};
#pragma unroll 1
    for (int step = min(steps, Engine::kChainSteps); step > 0; --step) {
#pragma unroll
      for (int part = 1; part < Engine::kParts; ++part) {
        load(part);
        Engine::mma(sums, fragments[(part - 1) % 2]);
      }
      ptx::wait_for_copies<kAhead - 2>();
      __syncthreads();
      const unsigned spent = stage;
      stage = Shared::after(stage);
      load(0);
      refill(spent);
      Engine::mma(sums, fragments[1]);
    }
    add_to_totals<Engine>(sums, first);
  }
}

// The loop of an engine that reads its stages asynchronously, which is wgmma.
//
// Copies run two steps ahead. Past the step's only barrier, every warp has published its share of
// this stage and has finished with the stage to be refilled. If there is a stage to spare, the last
// batch of wgmma keeps running through the barrier. Otherwise the multiprocessor's other blocks
// fill that gap.
template <class Engine, class Refill>
DEVICE void sum_in_batches(int steps, Refill refill) {
  using Shared = SharedTiles<Engine::kWidth>;
  constexpr int kAhead = 2, kRunningOn = kStages<Engine::kWidth> - kAhead - 1;
  const unsigned first_row = Engine::first_row();
  unsigned stage = 0, spent = kAhead * Shared::kStageBytes;

#pragma unroll
  for (int i = 0; i < kAhead; ++i) refill(i * Shared::kStageBytes);

  for (bool first = true; first || steps > 0; first = false, steps -= Engine::kChainSteps) {
    typename Engine::Sums sums = {};
    Engine::pin(sums);
#pragma unroll 1
    for (int step = min(steps, Engine::kChainSteps); step > 0; --step) {
      ptx::wait_for_copies<kAhead - 1>();
      ptx::fence_proxy_async();
      ptx::wgmma_wait<kRunningOn>();
      __syncthreads();
      Engine::start(sums, ptx::shared_address(Shared::stages()) + stage, first_row);
      refill(spent);
      stage = Shared::after(stage);
      spent = Shared::after(spent);
    }
    ptx::wgmma_wait<0>();
    Engine::pin(sums);
    add_to_totals<Engine>(sums, first);
  }
}

// Leaves the product of two operands, summed over `depth`, in the totals for the block to read.
template <class Engine, class Left, class Right>
DEVICE void gemm_tile(const Left& left, Range rows, const Right& right, Range columns,
                      Range depth) {
  constexpr int kStep = Engine::Left::kStep, kCopiers = kThreads<Engine::kWidth>;
  const Loader<typename Engine::Left, Left, kCopiers> left_loader(left, rows);
  const Loader<typename Engine::Right, Right, kCopiers> right_loader(right, columns);
  const int steps = (depth.end - depth.first + kStep - 1) / kStep;
  const auto refill = [&](unsigned stage) {
    const unsigned address = ptx::shared_address(SharedTiles<Engine::kWidth>::stages()) + stage;
    left_loader.copy(address, depth);
    right_loader.copy(address + Engine::Left::kBytes, depth);
    ptx::commit_copies();
    depth.first += kStep;
  };
  if constexpr (Engine::kAsynchronous) {
    sum_in_batches<Engine>(steps, refill);
  } else {
    sum_in_parts<Engine>(steps, refill);
  }
  ptx::wait_for_copies<0>();
  __syncthreads();
}
