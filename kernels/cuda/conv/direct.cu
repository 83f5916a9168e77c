// Direct convolution as plain sums that skip the padding, with 64-bit indices and any strides. It
// serves problems with a handful of channels, and those too large for 32-bit indices. With `repair`
// set, a kernel recomputes only the results that another left as NaN or Inf, because those may have
// come from multiplying a non-finite value by the padding's zeros.
#include "epilogue.cuh"

constexpr int kThreads = 128;
constexpr int kChannels = 4;       // The channels that one thread takes at once.
constexpr int kChainPixels = 256;  // The most terms in one running sum.

// One spatial axis of the problem. geometry.py defines these terms.
struct DirectAxis {
  i64 source, target, filter, stride, step, tap_step, period;
};

struct DirectPhase {
  i64 origin, first_tap, taps;
};

struct Channels {
  i64 groups, inputs, outputs;
};

// Returns the remainder, and leaves the quotient in `index`.
DEVICE i64 split(i64& index, i64 radix) {
  const i64 quotient = static_cast<u64>(index) / static_cast<u64>(radix);
  const i64 remainder = index - quotient * radix;
  index = quotient;
  return remainder;
}

DEVICE bool holds(const DirectAxis& axis, i64 cell) {
  return static_cast<u64>(cell) < static_cast<u64>(axis.source);
}

DEVICE i64 runs_of(i64 channels) { return (channels + kChannels - 1) / kChannels; }

struct DirectCorrelation {
  Array<DirectAxis, 3> axes;
  Channels channels;
  i64 images;
  Strides source, filter, target;
  Clamp clamp;
  bool repair;
};

// Sums all the terms of one target cell in one image and group, for `count` output channels.
template <class T>
DEVICE void sum_taps(float (&sums)[kChannels], i64 count, const T* source, const T* filter,
                     i64 cell, const DirectPhase* phases, const DirectCorrelation& problem) {
  const auto& axes = problem.axes;
  DirectPhase own[3];
  phases += axes[0].period + axes[1].period + axes[2].period;
#pragma unroll
  for (int a = 2; a >= 0; --a) {
    i64 pixel = split(cell, axes[a].target);
    phases -= axes[a].period;
    own[a] = phases[split(pixel, axes[a].period)];
    own[a].origin += pixel * axes[a].stride;
  }
  // Calls `visit` with the cell and the tap so far, for each tap of one axis that meets the source.
  const auto along = [&](int a, i64 outer_cell, i64 outer_tap, auto visit) {
#pragma unroll 1
    for (i64 t = 0; t < own[a].taps; ++t) {
      const i64 at = own[a].origin + t * axes[a].step;
      if (!holds(axes[a], at)) continue;
      visit(outer_cell * axes[a].source + at,
            outer_tap * axes[a].filter + own[a].first_tap + t * axes[a].tap_step);
    }
  };
  const auto add = [&](i64 source_cell, i64 tap) {
    const T* value = source + source_cell * problem.source.cell;
    const T* weight = filter + tap * problem.filter.cell;
#pragma unroll 1
    for (i64 c = 0; c < problem.channels.inputs; ++c) {
      const float factor = widen(value[c * problem.source.channel]);
#pragma unroll
      for (int k = 0; k < kChannels; ++k) {
        if (k >= count) break;
        const T other = weight[c * problem.filter.channel + k * problem.filter.outer];
        sums[k] = fmaf(factor, widen(other), sums[k]);
      }
    }
  };
  along(0, 0, 0, [&](i64 plane, i64 plane_tap) {
    along(1, plane, plane_tap, [&](i64 line, i64 line_tap) { along(2, line, line_tap, add); });
  });
}

// Computes the forward or the data gradient. Threads are numbered in the target's memory order, and
// no operand needs packing first.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    direct_correlate(const T* __restrict__ source, const T* __restrict__ filter,
                     const T* __restrict__ typed_bias, const float* __restrict__ float_bias,
                     T* __restrict__ target, const T* __restrict__ residual,
                     const i64* __restrict__ phases,
                     const __grid_constant__ DirectCorrelation problem) {
  const Channels& channels = problem.channels;
  const Strides& strides = problem.target;
  const i64 cells = problem.axes[0].target * problem.axes[1].target * problem.axes[2].target;
  const bool channels_last = strides.channel == 1;
  i64 index = static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x;
  i64 cell = channels_last ? 0 : split(index, cells);
  const i64 first = split(index, runs_of(channels.outputs)) * kChannels;
  const i64 group = split(index, channels.groups);
  if (channels_last) cell = split(index, cells);
  const i64 image = index, count = channels.outputs - first;
  if (image >= problem.images) return;

  const i64 at =
      image * strides.outer + cell * strides.cell + group * strides.group + first * strides.channel;
  unsigned wanted = 0;
#pragma unroll
  for (int k = 0; k < kChannels; ++k) {
    if (k < count && !(problem.repair && isfinite(widen(target[at + k * strides.channel])))) {
      wanted |= 1 << k;
    }
  }
  if (!wanted) return;

  float sums[kChannels] = {};
  sum_taps(sums, count, source + image * problem.source.outer + group * problem.source.group,
           filter + first * problem.filter.outer + group * problem.filter.group, cell,
           reinterpret_cast<const DirectPhase*>(phases), problem);
  const auto bias = Bias<T>{typed_bias, float_bias}.from(group * channels.outputs + first);
  const Epilogue<T> epilogue{target, residual, problem.clamp};
#pragma unroll
  for (int k = 0; k < kChannels; ++k) {
    if (wanted >> k & 1) epilogue.store(at + k * strides.channel, sums[k] + bias[k]);
  }
}

struct DirectWeightGradient {
  Array<DirectAxis, 3> axes;
  Array<i64, 3> origins;
  Channels channels;
  i64 pixels, slice_pixels;
  Strides x, dy, dw;
  i64 slice_stride;
  bool repair;
};

// A pixel's coordinates, which can advance without a division.
struct Odometer {
  i64 image, at[3];

  DEVICE Odometer(i64 index, const Array<DirectAxis, 3>& axes) {
#pragma unroll
    for (int a = 2; a >= 0; --a) at[a] = split(index, axes[a].target);
    image = index;
  }

  DEVICE void advance(const Odometer& by, const Array<DirectAxis, 3>& axes) {
    bool carry = false;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      at[a] += by.at[a] + carry;
      carry = at[a] >= axes[a].target;
      if (carry) at[a] -= axes[a].target;
    }
    image += by.image + carry;
  }
};

template <class T>
DEVICE void load_channels(float (&to)[kChannels], const T* from, i64 stride, i64 count) {
#pragma unroll
  for (int c = 0; c < kChannels; ++c) to[c] = c < count ? widen(from[c * stride]) : 0.0f;
}

// Sums every kThreads-th pixel from `index` to `end` for one tap, in two levels for accuracy.
template <class T>
DEVICE void sum_pixels(float (&totals)[kChannels * kChannels], const T* x, i64 in_count,
                       const T* dy, i64 out_count, i64 tap, i64 index, i64 end,
                       const DirectWeightGradient& problem) {
  const auto& axes = problem.axes;
  i64 origins[3];
#pragma unroll
  for (int a = 2; a >= 0; --a) {
    origins[a] = problem.origins[a] + split(tap, axes[a].filter) * axes[a].step;
  }
  const Odometer leap(kThreads, axes);
  for (Odometer pixel(index, axes); index < end;) {
    float sums[kChannels * kChannels] = {};
#pragma unroll 1
    for (int link = 0; link < kChainPixels && index < end;
         ++link, index += kThreads, pixel.advance(leap, axes)) {
      u64 x_cell = 0, dy_cell = 0;
      bool inside = true;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const i64 at = origins[a] + pixel.at[a] * axes[a].stride;
        inside &= holds(axes[a], at);
        x_cell = x_cell * axes[a].source + at;
        dy_cell = dy_cell * axes[a].target + pixel.at[a];
      }
      if (!inside) continue;
      float inputs[kChannels], gradients[kChannels];
      load_channels(inputs, x + pixel.image * problem.x.outer + x_cell * problem.x.cell,
                    problem.x.channel, in_count);
      load_channels(gradients, dy + pixel.image * problem.dy.outer + dy_cell * problem.dy.cell,
                    problem.dy.channel, out_count);
#pragma unroll
      for (int i = 0; i < kChannels * kChannels; ++i) {
        sums[i] = fmaf(gradients[i / kChannels], inputs[i % kChannels], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kChannels * kChannels; ++i) totals[i] += sums[i];
  }
}

// Computes one split-K slice of the weight gradient. A block takes one tap of 4x4 channels, so that
// eight loads feed sixteen products.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    direct_weight_gradient(const T* __restrict__ x, const T* __restrict__ dy,
                           float* __restrict__ dw,
                           const __grid_constant__ DirectWeightGradient problem) {
  constexpr int kWeights = kChannels * kChannels, kPitch = kThreads + 1;
  const Channels& channels = problem.channels;
  const auto& axes = problem.axes;
  i64 index = blockIdx.x;
  const i64 tap = split(index, axes[0].filter * axes[1].filter * axes[2].filter);
  const i64 first_in = split(index, runs_of(channels.inputs)) * kChannels;
  const i64 first_out = split(index, runs_of(channels.outputs)) * kChannels;
  const i64 group = split(index, channels.groups), slice = index;

  // Every warp tests all the block's weights, so that they agree on returning before the barrier.
  const i64 in = first_in + threadIdx.x % kChannels;
  const i64 out = first_out + threadIdx.x % kWeights / kChannels;
  const bool exists = in < channels.inputs && out < channels.outputs;
  dw += slice * problem.slice_stride + out * problem.dw.outer + tap * problem.dw.cell +
        group * problem.dw.group + in * problem.dw.channel;
  const bool wanted = exists && !(problem.repair && isfinite(*dw));
  if (!__any_sync(~0u, wanted)) return;

  float totals[kWeights] = {};
  const i64 first = slice * problem.slice_pixels;
  sum_pixels(totals, x + group * problem.x.group + first_in * problem.x.channel,
             channels.inputs - first_in,
             dy + group * problem.dy.group + first_out * problem.dy.channel,
             channels.outputs - first_out, tap, first + threadIdx.x,
             min(first + problem.slice_pixels, problem.pixels), problem);

  float* shared = reinterpret_cast<float*>(ptx::shared_memory());
#pragma unroll
  for (int i = 0; i < kWeights; ++i) shared[i * kPitch + threadIdx.x] = totals[i];
  __syncthreads();
  if (threadIdx.x >= kWeights || !wanted) return;
  float total = 0;
#pragma unroll 16
  for (int i = 0; i < kThreads; ++i) total += shared[threadIdx.x * kPitch + i];
  *dw = total;
}
