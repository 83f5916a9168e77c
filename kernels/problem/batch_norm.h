// The attributes of batch norm, and its view of a tensor of any rank and layout.
#pragma once

#include "problem/clamp.h"
#include "problem/tensor.h"

namespace ortgrad {

// The shape [outer, channels, inner]. Channels-last data has an `inner` of one.
struct ChannelLayout {
  int64_t outer, channels, inner;

  int64_t per_channel() const { return outer * inner; }
};

ChannelLayout channel_layout(const Shape& shape, bool channels_last);

struct BatchNormAttributes {
  float epsilon = 1e-5f;
  float momentum = 0.9f;
  bool training = false;
  bool channels_last = false;
  Clamp clamp;

  void check() const;
};

}  // namespace ortgrad
