// Convolution as an implicit GEMM, on tensors packed as [image][cell][group][channel]. The im2col
// matrix is never written: its packs are copied from the source straight into shared memory.
#include "conv/epilogue.cuh"
#include "main_loop.cuh"

// The number of blocks that must fit a multiprocessor's registers. `Tile.resident` in tiling.py
// must agree.
template <class T, int kWidth>
constexpr int kResident = kWidth == kWidest                ? 1
                          : sizeof(T) == 2 && kWidth == 64 ? 3
                                                           : 2;

// Stores the totals with a warp along each column, for a result in which rows are adjacent.
template <int kWidth, class Store>
DEVICE void store_by_rows(i64 column_stride, int columns, Store store) {
  constexpr int kSharing = kThreads<kWidth> / kHeight;
  const unsigned row = threadIdx.x % kHeight;
  const int first = threadIdx.x / kHeight % kSharing * 4;
  i64 at = SharedTiles<kWidth>::row_offsets()[row];
  if (at < 0) return;
  at += first * column_stride;
#pragma unroll 2
  for (int column = first; column < columns; column += 4 * kSharing) {
    const unsigned from = TotalsTile<kWidth>::offset(row, column / 4);
    const auto totals = shared_at<Pack<float>>(SharedTiles<kWidth>::totals() + from);
#pragma unroll
    for (int e = 0; e < 4; ++e, at += column_stride) {
      if (column + e < columns) store(at, column + e, totals.items[e]);
    }
    at += 4 * (kSharing - 1) * column_stride;
  }
}

// Stores the totals with a thread for each pack, for a result in which columns are adjacent.
template <int kWidth, class T>
DEVICE void store_by_packs(const Epilogue<T>& epilogue, bool whole_packs, int columns,
                           Bias<T> bias) {
  constexpr int kSize = kPackSize<T>, kAcross = kWidth / kSize;
  const int column = threadIdx.x % kAcross * kSize, count = columns - column;
  if (count <= 0) return;
  float biases[kSize];
#pragma unroll
  for (int e = 0; e < kSize; ++e) biases[e] = e < count ? bias[column + e] : 0.0f;
#pragma unroll 2
  for (unsigned row = threadIdx.x / kAcross; row < kHeight; row += kThreads<kWidth> / kAcross) {
    const i64 offset = SharedTiles<kWidth>::row_offsets()[row];
    if (offset < 0) return;
    float values[kSize];
#pragma unroll
    for (int first = 0; first < kSize; first += 4) {
      const unsigned from = TotalsTile<kWidth>::offset(row, (column + first) / 4);
      const auto totals = shared_at<Pack<float>>(SharedTiles<kWidth>::totals() + from);
#pragma unroll
      for (int e = 0; e < 4; ++e) values[first + e] = totals.items[e] + biases[first + e];
    }
    epilogue.store_pack(offset + column, values, whole_packs, 1, count);
  }
}

struct GemmCorrelation {
  Window window;
  // The grid's axes are groups, then these three: tiles of pixels, phases, tiles of channels.
  Array<Divisor, 3> grid;
  Divisor tap_packs;
  unsigned images, out_channels, filter_row_pitch, filter_tap_pitch;
  Strides target;
  Clamp clamp;
  bool whole_packs;
};

// Computes the forward or the data gradient. It is fast because patches go straight from the source
// into a pipeline of swizzled stages, and because a block of a strided gradient handles one phase,
// so it visits only the taps that contribute.
template <class T, template <class, int, Reduce> class Cores, int kWidth>
__global__ void __launch_bounds__(kThreads<kWidth>, kResident<T, kWidth>)
    gemm_correlate(const T* __restrict__ source, const T* __restrict__ filter,
                   const T* __restrict__ typed_bias, const float* __restrict__ float_bias,
                   T* __restrict__ target, const T* __restrict__ residual,
                   const unsigned* __restrict__ phases,
                   const __grid_constant__ GemmCorrelation problem) {
  const Digits block = block_digits(problem.grid);
  const unsigned group = block.rest, group_packs = group * problem.tap_packs.value;
  Window window = problem.window;
  window.enter_phase(phases, block.at[1]);
  const Range pixels{block.at[0] * kHeight, problem.images * window.image_pixels()};
  const Range channels{block.at[2] * kWidth, problem.out_channels};
  if (pixels.first >= pixels.end) return;

  const Strides& strides = problem.target;
  const unsigned pixel = pixels.first + threadIdx.x;
  const i64 corner = group * strides.group + channels.first * strides.channel;
  if (threadIdx.x < kHeight) {
    SharedTiles<kWidth>::row_offsets()[threadIdx.x] =
        pixel < pixels.end ? corner + window.target_offset(pixel, strides.outer, strides.cell) : -1;
  }

  const Patches<T> patches{source, group_packs, window, problem.tap_packs};
  const Filters<T> filters{filter,
                           group_packs,
                           window,
                           problem.tap_packs,
                           problem.filter_row_pitch,
                           problem.filter_tap_pitch};
  const Range depth{0, window.taps() * problem.tap_packs.value};
  gemm_tile<Cores<T, kWidth, Reduce::kAlongRows>>(patches, pixels, filters, channels, depth);

  const int columns = min(channels.end - channels.first, static_cast<unsigned>(kWidth));
  const auto bias = Bias<T>{typed_bias, float_bias}.from(group * channels.end + channels.first);
  const Epilogue<T> epilogue{target, residual, problem.clamp};
  if (strides.channel == 1) {
    store_by_packs<kWidth>(epilogue, problem.whole_packs, columns, bias);
  } else {
    store_by_rows<kWidth>(strides.channel, columns, [&](i64 at, int column, float total) {
      epilogue.store(at, total + bias[column]);
    });
  }
}

struct GemmWeightGradient {
  Window window;
  // The grid's axes are slices, then these three: groups, tiles of patch columns, tiles of
  // channels.
  Array<Divisor, 3> grid;
  Divisor tap_packs;
  unsigned in_channels, out_channels, dy_group_packs, dy_pitch, pixels, slice_pixels;
  Strides dw;
  i64 slice_stride;
};

// Computes one split-K slice of the weight gradient. It is fast because it uses the same pipeline,
// with both operands transposed as they leave shared memory, and because the blocks of a slice run
// together and share its pixels in the cache.
template <class T, template <class, int, Reduce> class Cores, int kWidth>
__global__ void __launch_bounds__(kThreads<kWidth>, kResident<T, kWidth>)
    gemm_weight_gradient(const T* __restrict__ x, const T* __restrict__ dy, float* __restrict__ dw,
                         const __grid_constant__ GemmWeightGradient problem) {
  constexpr unsigned kSize = kPackSize<T>;
  const Digits block = block_digits(problem.grid);
  const unsigned slice = block.rest, group = block.at[0], first_channel = block.at[2] * kWidth;
  const Window& window = problem.window;
  const Range patch_packs{block.at[1] * (kHeight / kSize), window.taps() * problem.tap_packs.value};
  const Range dy_packs{first_channel / kSize, problem.dy_group_packs};

  const Strides& strides = problem.dw;
  unsigned tap = patch_packs.first + threadIdx.x / kSize;
  const unsigned channel = problem.tap_packs.split(tap) * kSize + threadIdx.x % kSize;
  const bool exists = tap < window.taps() && channel < problem.in_channels;
  if (threadIdx.x < kHeight) {
    SharedTiles<kWidth>::row_offsets()[threadIdx.x] =
        exists ? tap * strides.cell + channel * strides.channel : -1;
  }

  const Patches<T> patches{x, group * problem.tap_packs.value, window, problem.tap_packs};
  const Pixels<T> gradients{dy, group * problem.dy_group_packs, problem.dy_pitch};
  const unsigned first_pixel = slice * problem.slice_pixels;
  const Range pixels{first_pixel, min(first_pixel + problem.slice_pixels, problem.pixels)};
  gemm_tile<Cores<T, kWidth, Reduce::kDownColumns>>(patches, patch_packs, gradients, dy_packs,
                                                    pixels);

  dw += slice * problem.slice_stride + group * strides.group + first_channel * strides.outer;
  const int columns = min(problem.out_channels - first_channel, static_cast<unsigned>(kWidth));
  store_by_rows<kWidth>(strides.outer, columns, [&](i64 at, int, float total) { dw[at] = total; });
}
