#include "cpu/pointwise/interpreter.h"

#include <cstring>
#include <utility>

namespace ortgrad::cpu {
namespace {

constexpr OperandSet kAllInputs = (1u << kMostInputs) - 1;
// A shorter program returns to memory so soon that the hardware's own prefetching keeps up.
constexpr int kStepsToPrefetch = 6;

}  // namespace

Interpreter::Interpreter(Runtime& runtime, const Schedule& schedule, const Grid& grid,
                         const ProgramInputs& inputs, const Tensor* outputs, int spare_registers)
    : kernels_(runtime.simd().pointwise),
      schedule_(schedule),
      grid_(grid),
      inputs_(inputs),
      outputs_(outputs),
      workspace_(runtime),
      memory_(
          workspace_.reserve(schedule.floats() + spare_registers * schedule.register_floats())) {}

void Interpreter::run(const Block& block) {
  const bool prefetches = started_ && schedule_.busy_steps() >= kStepsToPrefetch;
  run_steps(block, prefetches ? ceil_div(aim_prefetcher(block), schedule_.busy_steps()) : 0);
}

// Prefetches `step_lines` cache lines before each step that loops over the block.
void Interpreter::run_steps(const Block& block, int64_t step_lines) {
  const OperandSet moved = moved_operands(block);
  Source* value = values_.data();
  for (const Instruction& next : schedule_.instructions()) {
    if (next.home != Home::kNone && (next.sources & moved)) {
      if (next.busy) prefetcher_.issue(step_lines);
      *value = next.operation                ? run_operation(next, block)
               : next.home == Home::kUniform ? fill_uniform(next, block)
                                             : read_input(next, block);
    }
    ++value;
  }
}

const float* Interpreter::value(int place, const Block& block) {
  if (values_[place].stride) return values_[place].data;
  kernels_.repeat(values_[place].data, {1, block.size, 1}, memory_);
  return memory_;
}

// Lists the next block for prefetching, and returns its cache lines. It guesses that the next block
// lies as far ahead as the last one lies behind.
int64_t Interpreter::aim_prefetcher(const Block& block) {
  prefetcher_.clear();
  for_each_operand(grid_.full() & kAllInputs, [&](int input) {
    prefetcher_.add(inputs_.tensors[input], 2 * block.offsets[input] - held_offsets_[input],
                    block.size);
  });
  for (int i = 0; i < schedule_.output_count(); ++i) {
    if (outputs_[i]) prefetcher_.add(outputs_[i], block.offsets[kResult] + block.size, block.size);
  }
  return prefetcher_.lines();
}

OperandSet Interpreter::moved_operands(const Block& block) {
  OperandSet moved = std::exchange(started_, true) ? 0 : kFirstBlock;
  for_each_operand(grid_.in_use() & kAllInputs, [&](int input) {
    if (block.offsets[input] == held_offsets_[input] && block.rows <= held_rows_[input]) return;
    moved |= 1u << input;
    held_offsets_[input] = block.offsets[input];
    held_rows_[input] = block.rows;
  });
  return moved;
}

Source Interpreter::run_operation(const Instruction& instruction, const Block& block) const {
  float* const to = instruction.home == Home::kOutput
                        ? outputs_[instruction.where].as<float>() + block.offsets[kResult]
                        : memory_ + instruction.where;
  const bool uniform = instruction.home == Home::kUniform;
  const auto& [a, b, c] = instruction.step.operands;
  instruction.operation(values_[a], values_[b], values_[c], to,
                        uniform ? kUniformFloats : block.size);
  return {to, !uniform};
}

Source Interpreter::read_input(const Instruction& instruction, const Block& block) const {
  const int input = instruction.step.literal;
  const Tensor& tensor = inputs_.tensors[input];
  const int64_t offset = block.offsets[input];
  if (instruction.home == Home::kInput) return {tensor.as<float>() + offset, 1};
  // Each repetition copies between the scratch register and the input's own. The start is chosen so
  // that the last copy lands in its own.
  const Expansion expansion = grid_.expansion(input, block.rows);
  float *from = memory_ + instruction.where, *to = memory_;
  if (expansion.count % 2) std::swap(from, to);
  kernels_.widen(tensor.at(offset), tensor.type, expansion.share, from);
  for (int i = 0; i < expansion.count; ++i, std::swap(from, to)) {
    kernels_.repeat(from, expansion.repetitions[i], to);
  }
  return {from, 1};
}

Source Interpreter::fill_uniform(const Instruction& instruction, const Block& block) const {
  const Step& step = instruction.step;
  float value;
  if (step.opcode == Opcode::kInput) {
    const Tensor& tensor = inputs_.tensors[step.literal];
    kernels_.widen(tensor.at(block.offsets[step.literal]), tensor.type, 1, &value);
  } else if (step.opcode == Opcode::kScalar) {
    value = inputs_.scalars[step.literal];
  } else {
    std::memcpy(&value, &step.literal, sizeof value);
  }
  std::fill_n(memory_ + instruction.where, kUniformFloats, value);
  return {memory_ + instruction.where, 0};
}

}  // namespace ortgrad::cpu
