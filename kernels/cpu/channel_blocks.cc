#include "cpu/channel_blocks.h"

#include "cpu/blocks.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kTaskElements = 32768;
constexpr int64_t kRowElements = 512;  // A contiguous stretch long enough for the prefetcher.

struct Placed {
  ChannelBlock block;
  int64_t offset, first_channel;
  int64_t part;  // Blocks of one part cover every channel once.
};

class ChannelBlocks {
 public:
  explicit ChannelBlocks(const ChannelLayout& layout)
      : inner_(Blocks::balanced(layout.inner, kTaskElements)),
        channels_(Blocks::balanced(layout.channels, kRowElements / inner_.size,
                                   layout.inner == 1 ? 16 : 1)),
        outer_(Blocks::balanced(layout.outer, kTaskElements / (inner_.size * channels_.size))) {}

  int64_t parts() const { return outer_.count() * inner_.count(); }
  int64_t tasks() const { return parts() * channels_.count(); }

  Placed place(int64_t task, const Tensor& x, const Tensor& dy) const {
    Digits digits(task);
    const Range channels = digits.next(channels_);
    const int64_t part = digits.rest();
    const Range inner = digits.next(inner_), outer = digits.next(outer_);
    const int64_t channel_stride = inner_.extent, outer_stride = channels_.extent * channel_stride;
    const int64_t offset =
        outer.first * outer_stride + channels.first * channel_stride + inner.first;
    return {{x.type, x.at(offset), dy ? dy.at(offset) : nullptr, outer.count, channels.count,
             inner.count, outer_stride, channel_stride},
            offset,
            channels.first,
            part};
  }

 private:
  Blocks inner_, channels_, outer_;
};

}  // namespace

ChannelSums sum_channels(Runtime& runtime, const ChannelLayout& layout, const Tensor& x,
                         const Tensor& dy, const float* center) {
  const ChannelBlocks blocks(layout);
  const int64_t channels = layout.channels;
  std::vector<double> sums(blocks.parts() * channels), products(sums.size());
  runtime.run_tasks(blocks.tasks(), [&](int64_t task) {
    const Placed placed = blocks.place(task, x, dy);
    const int64_t slot = placed.part * channels + placed.first_channel;
    runtime.simd().streaming.channel_sums(placed.block, center + placed.first_channel, &sums[slot],
                                          &products[slot]);
  });

  ChannelSums total{std::vector<double>(channels), std::vector<double>(channels)};
  for (size_t part = 0; part < sums.size(); part += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      total.sums[c] += sums[part + c];
      total.products[c] += products[part + c];
    }
  }
  return total;
}

void map_channels(Runtime& runtime, const ChannelLayout& layout, const Tensor& x, const Tensor& dy,
                  const ChannelMap& map, const Tensor& out) {
  const ChannelBlocks blocks(layout);
  runtime.run_tasks(blocks.tasks(), [&](int64_t task) {
    const Placed placed = blocks.place(task, x, dy);
    const int64_t c = placed.first_channel;
    const ChannelMap part{map.center + c, map.gain + c, map.offset + c,
                          dy ? map.dy_gain + c : nullptr};
    runtime.simd().streaming.channel_map(placed.block, part, out.at(placed.offset));
  });
}

}  // namespace ortgrad::cpu
