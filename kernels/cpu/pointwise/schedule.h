// Decides, for one run of a program, which steps run, how often, and where their values live.
#pragma once

#include "cpu/pointwise/grid.h"

namespace ortgrad::cpu {

// Stands for the constants and scalars, which change only before a worker's first block.
constexpr OperandSet kFirstBlock = 1u << kOperands;

enum class Home : uint8_t {
  kNone,      // No wanted result depends on the step.
  kUniform,   // A short register, for a value that is the same throughout a block.
  kRegister,  // A register as long as a block.
  kInput,     // A float32 input, read in place.
  kOutput,    // A float32 output, written in place.
};

struct Instruction {
  Step step;
  Operation operation;
  OperandSet sources;  // It runs again when one of these moves.
  Home home;
  bool busy;      // It loops over every block.
  int64_t where;  // A register's offset in the worker's memory, or the number of an output.
};

class Schedule {
 public:
  // `outputs` has a tensor for each result, or is null if the caller collects them all itself.
  Schedule(const PointwiseKernels& kernels, const Program& program, const ProgramInputs& inputs,
           const Grid& grid, const Tensor* outputs);

  // One for each step.
  const std::vector<Instruction>& instructions() const { return instructions_; }
  // The length of a register with its slack, and that of all of them. The first is for scratch.
  int64_t register_floats() const { return register_floats_; }
  int64_t floats() const { return floats_; }
  int busy_steps() const { return busy_steps_; }
  int output_count() const { return output_count_; }
  // How many blocks make a task that is worth handing to another thread.
  int64_t task_blocks() const { return task_blocks_; }

 private:
  struct Use {
    int last = -1;         // The last step that reads the value. Results outlive every step.
    bool lasting = false;  // It may be read in a block for which it is not computed.
  };

  void choose_homes(const PointwiseKernels& kernels, const Program& program,
                    const ProgramInputs& inputs, const Grid& grid);
  std::vector<Use> trace_uses(const Program& program, const Grid& grid, const Tensor* outputs);
  void assign_registers(const std::vector<Use>& uses);
  int64_t cost_of_element() const;

  std::vector<Instruction> instructions_;
  int64_t register_floats_, floats_, task_blocks_;
  int busy_steps_ = 0, output_count_;
};

}  // namespace ortgrad::cpu
