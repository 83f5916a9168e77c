// Runs the per-channel microkernels over a tensor. The blocks depend only on the tensor's shape, so
// the sums have the same bits for every thread count.
#pragma once

#include <vector>

#include "cpu/runtime/blocks.h"
#include "cpu/runtime/runtime.h"
#include "cpu/ukernels/streaming_kernels.h"
#include "problem/batch_norm.h"

namespace ortgrad::cpu {

struct ChannelSums {
  std::vector<double> sums, products;
};

// The values of a ChannelMap, which start as zeros.
struct ChannelCoefficients {
  explicit ChannelCoefficients(int64_t channels)
      : center(channels), gain(channels), offset(channels), dy_gain(channels) {}

  std::vector<float> center, gain, offset, dy_gain;
};

// All the elements of a range of channels. Per-channel lists start at the first of those channels.
class ChannelGroup {
 public:
  // `parallel` tells whether the group has the host's threads to itself.
  ChannelGroup(Runtime& runtime, const ChannelLayout& layout, Range channels, bool parallel);

  Runtime& runtime() const { return runtime_; }
  Range channels() const { return channels_; }

  // Estimates each channel's mean from a few scattered elements, or gives zero if it is not finite.
  std::vector<float> sample_means(const Tensor& x) const;
  // Reserves ChannelOperands::mask_bits, or returns null if they are impossible or not worthwhile.
  uint16_t* reserve_mask_bits(Workspace& workspace) const;
  ChannelSums sum(const ChannelOperands& operands, const std::vector<float>& center) const;
  void map(const ChannelOperands& operands, const ChannelCoefficients& coefficients) const;

 private:
  // One call of a microkernel. A slot is what the microkernel treats as a channel: a plane, or a
  // column. One channel may have several slots.
  struct Task {
    ChannelBlock block;
    int64_t first_slot;
    int64_t part;  // The tasks of one part cover each slot at most once.
  };

  void cut_planes(int64_t task_elements);
  void cut_columns(int64_t task_elements);
  template <class Visit>
  void for_each_slot(Visit visit) const;
  std::vector<float> by_slot(const std::vector<float>& values) const;
  void run(const std::function<void(int64_t)>& task) const;

  Runtime& runtime_;
  const ChannelLayout layout_;
  const Range channels_;
  const bool parallel_, by_planes_;
  int64_t slots_ = 0, parts_ = 0;
  std::vector<Task> tasks_;
};

// Calls `body` for groups that cover the channels. Where it can, it gives each thread groups that
// stay in its cache from one pass to the next.
void for_each_channel_group(Runtime& runtime, const ChannelLayout& layout,
                            const std::function<void(const ChannelGroup&)>& body);

// Returns Σu and Σuv for every channel. v is x - center, and u is dy, or v if there is no dy.
ChannelSums sum_channels(Runtime& runtime, const ChannelLayout& layout, const Tensor& x,
                         const Tensor& dy, const float* center);

}  // namespace ortgrad::cpu
