// Depthwise convolution, and other groups too thin for a matrix product. Tensors are packed as
// [image][cell][channel][group], so a thread works on a pack of groups.
#include "epilogue.cuh"
#include "window.cuh"

constexpr int kThreads = 128;
constexpr int kThreadPixels = 4;
constexpr int kThreadTaps = 9;
constexpr int kChainPixels = 256;
constexpr int kPitch = kThreads + 1;  // Of the totals in shared memory.

// A block has `rows` rows of threads, each with `across` packs side by side.
struct Seating {
  Divisor across;
  unsigned rows, packs, groups;
};

// Zeros in the padding, so that the products need no branch.
DEVICE Words load_if(bool inside, const Words* source, unsigned offset) {
  Words words{};
  if (inside) words = source[offset];
  return words;
}

template <class T, int kCount>
DEVICE void add_products(float (&sums)[kCount][kPackSize<T>], const Words common,
                         const Words (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int e = 0; e < kPackSize<T>; ++e) {
      sums[i][e] = fmaf(element<T>(common, e), element<T>(values[i], e), sums[i][e]);
    }
  }
}

struct DepthwiseCorrelation {
  Window window;
  Array<Divisor, 3> grid;  // Phases, output channels, tiles of packs. Tiles of pixels come before.
  Seating seating;
  Divisor in_channels;
  unsigned images, filter_row_pitch, filter_tap_pitch;
  Strides target;
  Clamp clamp;
  bool whole_packs;
};

// Forward and data gradient. Fast because accesses are 128 bits wide, and a weight and its index
// arithmetic serve several pixels.
template <class T>
__global__ void __launch_bounds__(kThreads, 5)
    depthwise_correlate(const T* __restrict__ source, const T* __restrict__ filter,
                        const T* __restrict__ typed_bias, const float* __restrict__ single_bias,
                        T* __restrict__ target, const T* __restrict__ addend,
                        const unsigned* __restrict__ phases,
                        const __grid_constant__ DepthwiseCorrelation problem) {
  constexpr int kSize = kPackSize<T>;
  const Seating& seating = problem.seating;
  const Digits block = block_digits(problem.grid);
  Window window = problem.window;
  window.enter_phase(phases, block.at[0]);
  unsigned row = threadIdx.x;
  const unsigned pack = block.at[2] * seating.across.value + seating.across.split(row);
  const unsigned out_channel = block.at[1], pixels = problem.images * window.image_pixels();
  const unsigned first = block.rest * kThreadPixels * seating.rows + row;
  if (row >= seating.rows || pack >= seating.packs || first >= pixels) return;

  Place places[kThreadPixels];
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) {
    places[i] = window.pixel(min(first + i * seating.rows, pixels - 1));
  }
  const unsigned filter_row =
      out_channel * problem.filter_row_pitch + window.first_tap() * problem.filter_tap_pitch;
  float sums[kThreadPixels][kSize] = {};
#pragma unroll 1
  for (unsigned term = 0; term < window.taps() * problem.in_channels.value; ++term) {
    unsigned number = term;
    const unsigned in_cell = problem.in_channels.split(number) * seating.packs + pack;
    const Place tap = window.tap(number);
    Words values[kThreadPixels];
#pragma unroll
    for (int i = 0; i < kThreadPixels; ++i) {
      values[i] = load_if(window.holds(places[i], tap), reinterpret_cast<const Words*>(source),
                          places[i].offset + tap.offset + in_cell);
    }
    const unsigned weight =
        filter_row + window.taps_after_first(number) * problem.filter_tap_pitch + in_cell;
    add_products<T>(sums, reinterpret_cast<const Words*>(filter)[weight], values);
  }

  const Strides& strides = problem.target;
  const unsigned group = pack * kSize;
  const int count = seating.groups - group;
  const Bias<T> bias{typed_bias, single_bias};
#pragma unroll
  for (int e = 0; e < kSize; ++e) {
    const float value = e < count ? bias[(group + e) * problem.grid[1].value + out_channel] : 0.0f;
#pragma unroll
    for (int i = 0; i < kThreadPixels; ++i) sums[i][e] += value;
  }
  const Epilogue<T> epilogue{target, addend, problem.clamp};
  const i64 corner = group * strides.group + out_channel * strides.channel;
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) {
    const unsigned pixel = first + i * seating.rows;
    if (pixel >= pixels) return;
    const i64 at = corner + window.target_offset(pixel, strides.outer, strides.cell);
    epilogue.store_pack(at, sums[i], problem.whole_packs, strides.group, count);
  }
}

struct DepthwiseWeightGradient {
  Window window;
  Array<Divisor, 3> grid;  // Pairs of channels, runs of taps, tiles of packs. Slices come before.
  Seating seating;
  Divisor in_channels;
  unsigned dy_pitch, pixels, slice_pixels;
  Strides dw;
  i64 slice_stride;
};

// Sums pixels `first`, `first + rows`, ... below `end` into the thread's own totals, which are
// kPitch apart. Short chains keep a long sum accurate. Without `volatile` the totals would move
// into registers, and fewer blocks would fit.
template <class T>
DEVICE void sum_pixels(volatile float* totals, const Words* x, unsigned x_pack, const Words* dy,
                       unsigned first_tap, unsigned first, unsigned end,
                       const DepthwiseWeightGradient& problem) {
  constexpr int kSize = kPackSize<T>;
  const Window& window = problem.window;
  Place places[kThreadTaps];
#pragma unroll
  for (int i = 0; i < kThreadTaps; ++i)
    places[i] = window.tap(min(first_tap + i, window.taps() - 1));
#pragma unroll 1
  for (int i = 0; i < kThreadTaps * kSize; ++i) totals[i * kPitch] = 0;

  for (unsigned index = first; index < end;) {
    float sums[kThreadTaps][kSize] = {};
#pragma unroll 1
    for (int link = 0; link < kChainPixels && index < end; ++link, index += problem.seating.rows) {
      Place pixel = window.pixel(index);
      pixel.offset += x_pack;
      Words values[kThreadTaps];
#pragma unroll
      for (int i = 0; i < kThreadTaps; ++i) {
        values[i] = load_if(window.holds(pixel, places[i]), x, pixel.offset + places[i].offset);
      }
      add_products<T>(sums, dy[index * problem.dy_pitch], values);
    }
#pragma unroll
    for (int i = 0; i < kThreadTaps * kSize; ++i) {
      totals[i * kPitch] = totals[i * kPitch] + sums[i / kSize][i % kSize];
    }
  }
}

// One slice of the weight gradient. Fast because a thread keeps the sums of a whole 3x3 filter in
// registers, so that dY is read once and X comes mostly from the cache.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    depthwise_weight_gradient(const T* __restrict__ x, const T* __restrict__ dy,
                              float* __restrict__ dw,
                              const __grid_constant__ DepthwiseWeightGradient problem) {
  constexpr int kSize = kPackSize<T>;
  const Seating& seating = problem.seating;
  const Digits block = block_digits(problem.grid);
  unsigned out_channel = block.at[0], row = threadIdx.x;
  const unsigned in_channel = problem.in_channels.split(out_channel);
  const unsigned slice = block.rest, first_tap = block.at[1] * kThreadTaps;
  const unsigned across = seating.across.value, seat = seating.across.split(row);
  const unsigned pack = block.at[2] * across + seat;
  const bool seated = row < seating.rows && pack < seating.packs;

  float* totals = reinterpret_cast<float*>(ptx::shared_memory());
  if (seated) {
    const unsigned first = slice * problem.slice_pixels;
    sum_pixels<T>(
        totals + threadIdx.x, reinterpret_cast<const Words*>(x), in_channel * seating.packs + pack,
        reinterpret_cast<const Words*>(dy) + out_channel * seating.packs + pack, first_tap,
        first + row, min(first + problem.slice_pixels, problem.pixels), problem);
  }
  __syncthreads();

  const Strides& strides = problem.dw;
  dw += slice * problem.slice_stride + out_channel * strides.outer + in_channel * strides.channel;
  for (unsigned item = threadIdx.x; item < kThreadTaps * kSize * across; item += kThreads) {
    const unsigned sum = item % (kThreadTaps * kSize), column = item / (kThreadTaps * kSize);
    const unsigned tap = first_tap + sum / kSize;
    const unsigned group = (block.at[2] * across + column) * kSize + sum % kSize;
    if (tap >= problem.window.taps() || group >= seating.groups) continue;
    float total = 0;
    for (unsigned i = 0; i < seating.rows; ++i) total += totals[sum * kPitch + i * across + column];
    dw[tap * strides.cell + group * strides.group] = total;
  }
}
