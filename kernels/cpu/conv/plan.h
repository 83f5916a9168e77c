// Cuts a direct convolution into tasks, by estimating the cycles that each way of cutting costs.
// Only the problem and the instruction set decide, so the bits never depend on the threads.
#pragma once

#include "cpu/conv/contraction.h"
#include "cpu/conv/tiling.h"

namespace ortgrad::cpu {

// What the lanes of a vector hold.
enum class Lanes {
  kColumns,  // Result channels of one group, which share their source.
  kGroups,   // One result channel of each group: the depthwise form.
  kDepth,    // Source channels, added up at the end: for too few result channels to fill a vector.
};

// What the plans of all three directions have.
struct Cuts {
  Contraction contraction;
  Blocks depth, columns;
  Tiling tiling;
  // Float32 channels-last tensors are used where they lie. Others pass through scratch memory.
  bool source_staged, result_staged;
};

// A task is one tile of pixels and one block of columns.
struct CorrelatePlan : Cuts {
  Lanes lanes;

  int64_t tasks() const { return contraction.set.extent * tiling.count() * columns.count(); }
};

// A task is one block of dW and one slice of the tiles. X is the source, and dY the result.
struct WeightGradientPlan : Cuts {
  int64_t pitch;  // Of a block's rows.
  int64_t slices;

  int64_t blocks() const { return contraction.set.extent * depth.count() * columns.count(); }
  int64_t block_floats() const { return depth.size * contraction.taps * pitch; }
};

CorrelatePlan plan_correlation(const Microkernels& simd, const ConvProblem& problem,
                               Direction direction, DType type);
WeightGradientPlan plan_weight_gradient(const Microkernels& simd, const ConvProblem& problem,
                                        DType type, int64_t split_k);

}  // namespace ortgrad::cpu
