#include "cpu/pointwise/grid.h"

#include <numeric>

namespace ortgrad::cpu {
namespace {

// Returns the most elements in a block, such that the program's tensors and a few intermediate
// values fit half of a 32 KiB cache.
int64_t block_limit(const Program& program) {
  int64_t arrays = program.results.size() + 1;
  for (const Step& step : program.steps) arrays += step.opcode == Opcode::kInput;
  return std::clamp<int64_t>(round_up(4096 / arrays, 256), 256, kLargestBlock);
}

}  // namespace

Grid::Grid(const Program& program, const ProgramInputs& inputs, const Shape& result_shape) {
  merge_axes(program, inputs, result_shape);
  split(block_limit(program));
  for (size_t i = 0; i < axes_.size(); ++i) {
    const Axis& axis = axes_[i];
    full_ &= axis.present;
    if (i <= split_) {
      dense_ &= axis.present;
      varying_ |= axis.present;
    }
    if (i < split_) continue;
    (has(axis.present, kResult) ? groups_ : group_blocks_) *=
        i == split_ ? row_blocks_ : axis.extent;
  }
}

// Merges adjacent axes along which the same operands vary.
void Grid::merge_axes(const Program& program, const ProgramInputs& inputs,
                      const Shape& result_shape) {
  std::array<const Shape*, kOperands> shapes{};
  for (const Step& step : program.steps) {
    if (step.opcode != Opcode::kInput) continue;
    shapes[step.literal] = &inputs.tensors[step.literal].shape;
    in_use_ |= 1u << step.literal;
  }
  shapes[kResult] = &result_shape;
  std::array<int64_t, kOperands> sizes;
  sizes.fill(1);
  axes_.reserve(inputs.shape.size() + 1);
  for (size_t back = 1; back <= inputs.shape.size(); ++back) {
    Axis axis{inputs.shape.end()[-back], 0, {}};
    if (axis.extent == 1) continue;
    for_each_operand(in_use_, [&](int operand) {
      if (shapes[operand]->size() < back || shapes[operand]->end()[-back] == 1) return;
      axis.present |= 1u << operand;
      axis.strides[operand] = sizes[operand];
      sizes[operand] *= axis.extent;
    });
    if (!axes_.empty() && axes_.back().present == axis.present) {
      axes_.back().extent *= axis.extent;
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({1, 1u << kResult, {}});
}

void Grid::split(int64_t most) {
  while (split_ + 1 < axes_.size() && row_size_ * axes_[split_].extent <= most) {
    row_size_ *= axes_[split_++].extent;
  }
  // Where there is room, blocks start on cache lines.
  const int64_t aligned_rows = 16 / std::gcd(row_size_, 16);
  const int64_t unit = aligned_rows * row_size_ <= most ? aligned_rows : 1;
  rows_ = Blocks::balanced(axes_[split_].extent, most / row_size_ / unit * unit, unit);
  row_blocks_ = rows_.count();
}

Block Grid::block(int64_t group, int64_t member) const {
  Block block;
  block.rows = 0;
  for (size_t i = split_; i < axes_.size(); ++i) {
    const Axis& axis = axes_[i];
    int64_t& number = has(axis.present, kResult) ? group : member;
    const int64_t base = i == split_ ? row_blocks_ : axis.extent;
    int64_t place = number;
    number = place < base ? 0 : place / base;
    place -= number * base;
    if (i == split_) {
      block.rows = rows_[place].count;
      place = rows_[place].first;
    }
    for_each_operand(in_use_, [&](int operand) {
      const int64_t inside = i == split_ ? 0 : block.offsets[operand];
      block.offsets[operand] = inside + place * axis.strides[operand];
    });
  }
  block.size = block.rows * row_size_;
  return block;
}

Expansion Grid::expansion(int operand, int64_t rows) const {
  Expansion result;
  result.share = 1;
  result.count = 0;
  int64_t length = 1;
  bool repeating = false;
  for (size_t i = 0; i <= split_; ++i) {
    const int64_t extent = i == split_ ? rows : axes_[i].extent;
    if (has(axes_[i].present, operand)) {
      result.share *= extent;
      for (int k = 0; k < result.count; ++k) result.repetitions[k].groups *= extent;
      repeating = false;
    } else if (repeating) {
      result.repetitions[result.count - 1].times *= extent;
    } else if (extent > 1) {
      result.repetitions[result.count++] = {1, extent, length};
      repeating = true;
    }
    length *= extent;
  }
  return result;
}

}  // namespace ortgrad::cpu
