// Per-channel sums and affine maps. Sums are kept in float64, so one pass over memory is enough
// for a variance that survives a large mean.
#pragma once

#include "cpu/simd/vector.h"
#include "cpu/streaming_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int kWideLanes = kLanes / 2;
using Doubles = double __attribute__((vector_size(8 * kWideLanes)));

// One vector of floats, as two of doubles.
struct Wide {
  Doubles half[2];

  ORTGRAD_INLINE double lane(int64_t i) const { return half[i / kWideLanes][i % kWideLanes]; }
};

ORTGRAD_INLINE Wide widen(Floats values) {
#if defined(__AVX2__) && ORTGRAD_LANES == 8
  // GCC passes the generic form through the stack.
  return {{_mm256_cvtps_pd(_mm256_castps256_ps128(values)),
           _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))}};
#else
  using Both = double __attribute__((vector_size(8 * kLanes)));
  const Both both = __builtin_convertvector(values, Both);
  return read<Wide>(&both);
#endif
}

template <bool kWithDy>
struct Moments {
  Wide sums{}, products{};

  ORTGRAD_INLINE void add(Floats x, Floats dy, const Wide& center) {
    const Wide wide_x = widen(x), wide_dy = widen(dy);
    ORTGRAD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Doubles v = wide_x.half[i] - center.half[i];
      const Doubles u = kWithDy ? wide_dy.half[i] : v;
      sums.half[i] += u;
      products.half[i] += u * v;
    }
  }
};

// The two tensors of a block. Without a dY, it reads as zero.
template <class T, bool kWithDy>
struct Operands {
  const T *x, *dy;

  explicit Operands(const ChannelBlock& block)
      : x(static_cast<const T*>(block.x)), dy(static_cast<const T*>(block.dy)) {}
  ORTGRAD_INLINE Floats load_x(int64_t at, int64_t count) const { return load_some(x + at, count); }
  ORTGRAD_INLINE Floats load_dy(int64_t at, int64_t count) const {
    return kWithDy ? load_some(dy + at, count) : Floats{};
  }
};

template <class T, bool kWithDy>
void sum_planes(const ChannelBlock block, const float* center, double* sums, double* products) {
  const Operands<T, kWithDy> in(block);
  for (int64_t channel = 0; channel < block.channels; ++channel) {
    const Floats middle = splat(center[channel]);
    const Wide wide_middle = widen(middle);
    Moments<kWithDy> moments;
    for (int64_t outer = 0; outer < block.outer; ++outer) {
      const int64_t row = outer * block.outer_stride + channel * block.channel_stride;
      for_each_vector(block.inner, [&](int64_t i, int64_t count) ORTGRAD_INLINE_LAMBDA {
        // Lanes past the row take the centre, and so add nothing.
        const Ints inside = lane_numbers(LaneIndices{}) < static_cast<int32_t>(count);
        moments.add(inside ? in.load_x(row + i, count) : middle, in.load_dy(row + i, count),
                    wide_middle);
      });
    }
    const Moments<kWithDy> total = moments;  // Indexing `moments` itself would pin it to memory.
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[channel] += total.sums.lane(lane);
      products[channel] += total.products.lane(lane);
    }
  }
}

template <class T, bool kWithDy>
void sum_interleaved(const ChannelBlock block, const float* center, double* sums,
                     double* products) {
  constexpr int64_t kBand = 32;  // Rows that stay in the cache while their columns are walked.
  const Operands<T, kWithDy> in(block);
  for (int64_t band = 0; band < block.outer; band += kBand) {
    const int64_t end = smaller(band + kBand, block.outer);
    for_each_vector(block.channels, [&](int64_t c, int64_t count) ORTGRAD_INLINE_LAMBDA {
      const Wide middle = widen(load_some(center + c, count));
      Moments<kWithDy> moments;
      for (int64_t outer = band; outer < end; ++outer) {
        const int64_t at = outer * block.outer_stride + c;
        moments.add(in.load_x(at, count), in.load_dy(at, count), middle);
      }
      const Moments<kWithDy> total = moments;
      for (int64_t lane = 0; lane < count; ++lane) {
        sums[c + lane] += total.sums.lane(lane);
        products[c + lane] += total.products.lane(lane);
      }
    });
  }
}

// `spread(values, first, count)` gives the map's values for the lanes that start at `first`.
template <class T, bool kWithDy, class Spread>
ORTGRAD_INLINE void map_row(const Operands<T, kWithDy>& in, const ChannelMap& map, int64_t row,
                            int64_t length, T* out, Spread spread) {
  for_each_vector(length, [&](int64_t i, int64_t count) ORTGRAD_INLINE_LAMBDA {
    const Floats centered = in.load_x(row + i, count) - spread(map.center, i, count);
    Floats result = centered * spread(map.gain, i, count) + spread(map.offset, i, count);
    if (kWithDy) result += in.load_dy(row + i, count) * spread(map.dy_gain, i, count);
    store_some(out + row + i, result, count);
  });
}

template <class T, bool kWithDy>
void map_block(const ChannelBlock block, const ChannelMap map, T* out) {
  const Operands<T, kWithDy> in(block);
  for (int64_t outer = 0; outer < block.outer; ++outer) {
    const int64_t row = outer * block.outer_stride;
    if (block.channel_stride == 1) {
      map_row(in, map, row, block.channels, out, [](const float* values, int64_t i, int64_t count) {
        return load_some(values + i, count);
      });
      continue;
    }
    for (int64_t c = 0; c < block.channels; ++c) {
      // Copies, which a store to `out` cannot alias.
      const float center = map.center[c], gain = map.gain[c], offset = map.offset[c];
      const float dy_gain = kWithDy ? map.dy_gain[c] : 0;
      map_row(in, {&center, &gain, &offset, &dy_gain}, row + c * block.channel_stride, block.inner,
              out, [](const float* value, int64_t, int64_t) { return splat(*value); });
    }
  }
}

void channel_sums(const ChannelBlock& block, const float* center, double* sums, double* products) {
  with_type(block.type, [&](auto element) {
    using T = decltype(element);
    const auto planes = block.dy ? sum_planes<T, true> : sum_planes<T, false>;
    const auto interleaved = block.dy ? sum_interleaved<T, true> : sum_interleaved<T, false>;
    (block.channel_stride == 1 ? interleaved : planes)(block, center, sums, products);
  });
}

void channel_map(const ChannelBlock& block, const ChannelMap& map, void* out) {
  with_type(block.type, [&](auto element) {
    using T = decltype(element);
    (block.dy ? map_block<T, true> : map_block<T, false>)(block, map, static_cast<T*>(out));
  });
}

}  // namespace
}  // namespace ortgrad::cpu
