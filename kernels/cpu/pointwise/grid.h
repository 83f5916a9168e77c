// Cuts a program's broadcast shape into blocks that fit the first-level cache.
//
// A block is some rows of one axis, the split one, with the whole of every axis inside it. So each
// operand's share of a block is contiguous, and a few repetitions turn that into the whole block.
#pragma once

#include "cpu/runtime/blocks.h"
#include "cpu/ukernels/pointwise_kernels.h"
#include "problem/program.h"

namespace ortgrad::cpu {

// The inputs are operands 0 and up. The result is the next operand, and lacks the reduced axes.
constexpr int kResult = kMostInputs;
constexpr int kOperands = kResult + 1;
using OperandSet = uint32_t;

constexpr int64_t kLargestBlock = 2048;

struct Block {
  int64_t rows, size;
  std::array<int64_t, kOperands> offsets;  // Set only for the operands in use.
};

// How an operand's share of a block becomes the whole block.
struct Expansion {
  int64_t share;
  int count;
  // The innermost comes first. Eight suffice, because axes are at least 2 long, and at most every
  // second one is a repetition.
  std::array<Repetition, 8> repetitions;
};

class Grid {
 public:
  // The shape must not be empty.
  Grid(const Program& program, const ProgramInputs& inputs, const Shape& result_shape);

  // A group is the blocks that reduce into the same part of the result. Without a reduction, each
  // group is a single block.
  int64_t groups() const { return groups_; }
  int64_t group_blocks() const { return group_blocks_; }
  Block block(int64_t group, int64_t member) const;

  int64_t most_rows() const { return std::min(rows_.size, rows_.extent); }
  int64_t block_size() const { return most_rows() * row_size_; }
  Expansion expansion(int operand, int64_t rows) const;

  // Returns the result and the inputs that the program reads.
  OperandSet in_use() const { return in_use_; }
  // A full operand is not broadcast at all. A dense one is not broadcast within a block. A uniform
  // one has a single value throughout a block.
  OperandSet full() const { return full_; }
  OperandSet dense() const { return dense_; }
  OperandSet uniform() const { return ~varying_; }

 private:
  struct Axis {
    int64_t extent;
    OperandSet present;
    std::array<int64_t, kOperands> strides;
  };

  void merge_axes(const Program& program, const ProgramInputs& inputs, const Shape& result_shape);
  void split(int64_t most);

  std::vector<Axis> axes_;  // Innermost first.
  size_t split_ = 0;
  Blocks rows_;
  int64_t row_blocks_ = 1, row_size_ = 1, groups_ = 1, group_blocks_ = 1;
  OperandSet in_use_ = 1u << kResult, full_ = ~0u, dense_ = ~0u, varying_ = 0;
};

constexpr bool has(OperandSet set, int operand) { return set >> operand & 1; }

template <class Body>
void for_each_operand(OperandSet set, Body body) {
  for (; set; set &= set - 1) body(__builtin_ctz(set));
}

}  // namespace ortgrad::cpu
