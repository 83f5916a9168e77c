// Runs the per-channel microkernels over a whole tensor, in blocks that only its shape decides.
#pragma once

#include <vector>

#include "cpu/runtime.h"
#include "cpu/streaming_kernels.h"
#include "problem/batch_norm.h"

namespace ortgrad::cpu {

struct ChannelSums {
  std::vector<double> sums, products;
};

// Σu and Σuv for each channel, where v = x - center, and u is dy or, without one, v.
ChannelSums sum_channels(Runtime& runtime, const ChannelLayout& layout, const Tensor& x,
                         const Tensor& dy, const float* center);

void map_channels(Runtime& runtime, const ChannelLayout& layout, const Tensor& x, const Tensor& dy,
                  const ChannelMap& map, const Tensor& out);

}  // namespace ortgrad::cpu
