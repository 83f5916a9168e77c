// A filter as float32 panels, each one register tile wide and contiguous for a block of depth.
// Values are rounded to the data's type, which is how a float32 master weight is used.
#pragma once

#include <optional>

#include "cpu/conv/direct/plan.h"
#include "cpu/conv/operands.h"
#include "cpu/conv/prefetch_list.h"

namespace ortgrad::cpu {

// One block of depth and some whole panels of columns.
struct FilterBlock {
  const float* data;
  int64_t tap_step, depth_step, column_step;
};

class PackedFilter {
 public:
  // A worker's memory for packing.
  struct Scratch {
    explicit Scratch(Runtime& runtime) : rows(runtime), block(runtime) {}
    Workspace rows, block;
  };

  PackedFilter(Runtime& runtime, const CorrelatePlan& plan, const CorrelateOperands& operands);

  // A filter that is not constant, and that only one tile reads, is packed here, into the cache.
  FilterBlock block(const ChannelPart& part, Scratch& scratch) const;
  // The number of columns whose block stays in L2 while the rows of a tile pass over it.
  int64_t block_columns() const;
  void list_prefetches(const ChannelPart& part, PrefetchList& prefetches) const;

 private:
  int64_t offset(const ChannelPart& part) const;
  int64_t floats(const ChannelPart& part) const;
  FilterBlock layout(const ChannelPart& part) const;
  void pack_all(Runtime& runtime, float* to) const;
  void pack(const ChannelPart& part, Scratch& scratch, float* to) const;
  void pack_panel(const ChannelPart& part, Scratch& scratch, float* to) const;

  const Microkernels& simd_;
  const CorrelatePlan& plan_;
  const Contraction& contraction_;
  const Tensor& filter_;
  const DType data_type_;
  const bool dots_;  // Then there is one panel, whose vectors run along the depth.
  const Blocks panels_;
  const int64_t panel_floats_;
  std::optional<PackedFloats> values_;
};

}  // namespace ortgrad::cpu
