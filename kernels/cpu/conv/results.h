// Stores the sums of a convolution into its result, through the epilogue.
#pragma once

#include "cpu/conv/images.h"
#include "cpu/conv/operands.h"

namespace ortgrad::cpu {

class Results {
 public:
  Results(const Microkernels& simd, const CorrelateOperands& operands, bool channels_last);

  // `sums` has a row for each pixel of the tile, and rows are `pitch` apart.
  void store_tile(const Tile& tile, Channels channels, const float* sums, int64_t pitch) const;

  // Returns the epilogue for a matrix that starts at element `offset` of the result, in `channel`.
  Epilogue epilogue_at(int64_t offset, int64_t channel, int64_t channel_step = 1) const;

 private:
  const Microkernels& simd_;
  const EpilogueOperands& epilogue_;
  Images images_;
  std::vector<float> bias_;  // The bias as float32, followed by NR zeros.
};

}  // namespace ortgrad::cpu
