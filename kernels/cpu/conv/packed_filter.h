// A filter as float32 panels, each one register tile wide and contiguous for a block of depth.
#pragma once

#include "cpu/conv/contraction.h"
#include "cpu/conv/operands.h"

namespace ortgrad::cpu {

class PackedFilter {
 public:
  // Values are rounded to the data's type, which is how a float32 master weight is used.
  PackedFilter(Runtime& runtime, const Contraction& contraction, const Blocks& depth_blocks,
               const CorrelateOperands& operands);

  // `part` is one block of depth and one panel of columns. Its rows are `pitch()` apart.
  const float* panel(const ChannelPart& part) const { return values_.data() + offset(part); }
  int64_t pitch() const { return panels_.size; }
  bool all_finite() const { return simd_.all_finite(values_.data(), size(), DType::kFloat32); }

 private:
  int64_t offset(const ChannelPart& part) const;
  int64_t size() const { return offset({contraction_.set.extent, {}, {}}); }
  void pack(Runtime& runtime, const Blocks& depth_blocks, const CorrelateOperands& operands,
            float* to) const;

  const Microkernels& simd_;
  const Contraction& contraction_;
  Blocks panels_;
  PackedFloats values_;
};

}  // namespace ortgrad::cpu
