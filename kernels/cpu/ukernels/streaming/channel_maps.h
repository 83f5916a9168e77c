// Applies an affine map to each channel, which is the second pass of batch norm and of its
// gradient. It runs at the speed of memory, because the coefficients are loaded ahead of the loops
// and the data is prefetched.
#pragma once

#include "cpu/ukernels/streaming/channels.h"

namespace ortgrad::cpu {
namespace {

struct Coefficients {
  Strip center, gain, offset, dy_gain;
};

template <class T, Reads kReads>
ORTGRAD_INLINE void map_strip(const Operands<T, kReads>& in, const Coefficients& map,
                              const Writer& writer, int64_t ahead, int64_t at, int64_t count) {
  in.prefetch_inputs(at + ahead);
  if (!writer.non_temporal()) prefetch<kStrip>(in.out, at + ahead);
  Strip s = map.offset;
  if (in.has_x()) s = (load_strip(in.x + at, count) - map.center) * map.gain + s;
  if (in.kWithDy) s = in.masked_dy(at, count) * map.dy_gain + s;
  if (!in.has_activation() && !in.reads_mask_bits()) {
    if (in.has_lowest) s = {larger_or_second(in.lowest, s.a), larger_or_second(in.lowest, s.b)};
    if (in.has_highest)
      s = {in.highest < s.a ? in.highest : s.a, in.highest < s.b ? in.highest : s.b};
  }
  writer.put(in.out + at, s, count);
}

template <class T, Reads kReads>
void map_planes_as(const Operands<T, kReads> in, const ChannelBlock block, const ChannelMap map) {
  if (block.length < kStrip) __builtin_unreachable();
  const Writer writer(map.non_temporal);
  const int64_t ahead = prefetch_distance<T>(block, 1);
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t plane = 0; plane < block.planes; ++plane) {
      const Coefficients values{splat_strip(map.center[plane]), splat_strip(map.gain[plane]),
                                splat_strip(map.offset[plane]), splat_strip(map.dy_gain[plane])};
      const int64_t start = block.offset + row * block.row_stride + plane * block.plane_stride;
      for_each_strip(block.length,
                     [&](int64_t, int64_t first, int64_t count) ORTGRAD_INLINE_LAMBDA {
                       map_strip(in, values, writer, ahead, start + first, count);
                     });
    }
  }
}

template <class T, Reads kReads>
void map_columns_as(const Operands<T, kReads> in, const ChannelBlock block, const ChannelMap map) {
  Coefficients values[kMostStrips];
  for_each_strip(block.length, [&](int64_t i, int64_t first, int64_t count) {
    const auto of = [&](const float* all) { return arranged<T>(load_strip(all + first, count)); };
    values[i] = {of(map.center), of(map.gain), of(map.offset), of(map.dy_gain)};
  });
  const Writer writer(map.non_temporal);
  const int64_t ahead = prefetch_distance<T>(block, 1);
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t start = block.offset + row * block.row_stride;
    for_each_strip(block.length,
                   [&](int64_t i, int64_t first, int64_t count) ORTGRAD_INLINE_LAMBDA {
                     map_strip(in, values[i], writer, ahead, start + first, count);
                   });
  }
}

void map_planes(const ChannelOperands& operands, const ChannelBlock& block, const ChannelMap& map) {
  with_operands<Reads::kMaskBits>(operands, [&](const auto& in) { map_planes_as(in, block, map); });
}

void map_columns(const ChannelOperands& operands, const ChannelBlock& block,
                 const ChannelMap& map) {
  with_operands<Reads::kMaskBits>(operands,
                                  [&](const auto& in) { map_columns_as(in, block, map); });
}

}  // namespace
}  // namespace ortgrad::cpu
