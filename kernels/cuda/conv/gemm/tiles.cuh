// The layouts of shared memory in the implicit GEMM.
#pragma once

#include "conv/tensor.cuh"

constexpr int kHeight = 128;    // The rows in a block's tile of results.
constexpr int kStepBytes = 64;  // The bytes of the reduced axis in one stage of the pipeline.

// The widest tile is alone on its multiprocessor, so it takes more threads and more stages.
constexpr int kWidest = 256;
template <int kWidth>
constexpr int kThreads = kWidth == kWidest ? 256 : 128;
template <int kWidth>
constexpr int kStages = kWidth == kWidest ? 4 : 3;

// Both operands are matrices whose rows are runs of channels. Forward and data gradient sum along
// a row. The weight gradient sums down a column, over pixels.
enum class Reduce { kAlongRows, kDownColumns };

// Returns the address of a thread's own `offset`, moved by constant numbers of rows and packs.
// Layout::offset is linear under XOR, so if the move and the offset use different bits, this costs
// only an XOR in the swizzled bits and an immediate.
template <class Layout, class Address>
DEVICE Address moved(Address tile, unsigned offset, unsigned rows, unsigned packs) {
  const unsigned move = Layout::offset(rows, packs);
  return tile + (offset ^ (move & Layout::kSwizzled)) + (move & ~Layout::kSwizzled);
}

// The layout of one stage of one operand, which spans kSide results. It is cut into panels of
// kPanel packs a row, swizzled so that eight consecutive rows of one pack lie in different banks.
// Float32 that is summed down columns is read as two packs of four rows, and has a swizzle of its
// own that needs fewer distinct addresses.
template <class T, int kSide, Reduce kReduce>
struct OperandTile {
  static constexpr bool kDown = kReduce == Reduce::kDownColumns;
  static constexpr int kBytes = kSide * kStepBytes;
  static constexpr int kRows = kDown ? kStepBytes / sizeof(T) : kSide;
  static constexpr int kPacks = kBytes / 16 / kRows;
  static constexpr int kPanel = kDown ? 8 : kPacks;
  static constexpr int kStep = kDown ? kRows : kPacks;
  static constexpr unsigned kSwizzled = (kPanel - 1) * 16;

  static DEVICE unsigned offset(unsigned row, unsigned pack) {
    const unsigned swizzle = !kDown ? row / 2 : kSame<T, float> ? row * 2 : row;
    const unsigned swizzled = (pack ^ swizzle) % kPanel;
    return ((pack / kPanel * kRows + row) * kPanel + swizzled) * 16;
  }
};

// The layout of the block's float32 results. The swizzle avoids bank conflicts in each access
// pattern that is used: two packs of four rows that are one or four apart, one pack of eight rows,
// and every other pack.
template <int kWidth>
struct TotalsTile {
  static constexpr int kBytes = kHeight * kWidth * sizeof(float);
  static constexpr unsigned kSwizzled = 7 * 16;

  static DEVICE unsigned offset(unsigned row, unsigned pack) {
    const unsigned swizzle = (row ^ (row / 4)) % 4 * 2 + (row / 4 ^ pack / 8) % 2;
    return row * kWidth * 4 + (pack ^ swizzle) * 16;
  }
};

template <class Value>
DEVICE Value& shared_at(char* address) {
  return *reinterpret_cast<Value*>(address);
}
