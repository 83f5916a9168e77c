// Depthwise convolution, and other grouped convolutions whose groups are too thin for a GEMM.
// Tensors are packed as [image][cell][channel][group], so each thread works on one 128-bit pack of
// adjacent groups.
#include "epilogue.cuh"
#include "window.cuh"

constexpr int kThreads = 128;
constexpr int kThreadPixels = 4;
constexpr int kThreadTaps = 9;
constexpr int kChainPixels = 256;  // The most terms in one running sum.
// The pitch of the totals in shared memory, odd to avoid bank conflicts.
constexpr int kPitch = kThreads + 1;

// A block has `rows` rows of threads, each with `across` packs side by side.
struct ThreadLayout {
  Divisor across;
  unsigned rows, packs, groups;
};

// Loads a pack, or gives zeros in the padding, so that the products need no branch.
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
  // The grid's axes are tiles of pixels, then these three: phases, output channels, tiles of packs.
  Array<Divisor, 3> grid;
  ThreadLayout layout;
  Divisor in_channels;
  unsigned images, filter_row_pitch, filter_tap_pitch;
  Strides target;
  Clamp clamp;
  bool whole_packs;
};

// Computes the forward or the data gradient. It is fast because accesses are 128 bits wide, and
// each weight and its index arithmetic serve several pixels.
template <class T>
__global__ void __launch_bounds__(kThreads, 5)
    depthwise_correlate(const T* __restrict__ source, const T* __restrict__ filter,
                        const T* __restrict__ typed_bias, const float* __restrict__ float_bias,
                        T* __restrict__ target, const T* __restrict__ residual,
                        const unsigned* __restrict__ phases,
                        const __grid_constant__ DepthwiseCorrelation problem) {
  constexpr int kSize = kPackSize<T>;
  const ThreadLayout& layout = problem.layout;
  const Digits block = block_digits(problem.grid);
  Window window = problem.window;
  window.enter_phase(phases, block.at[0]);
  unsigned row = threadIdx.x;
  const unsigned pack = block.at[2] * layout.across.value + layout.across.split(row);
  const unsigned out_channel = block.at[1], pixels = problem.images * window.image_pixels();
  const unsigned first = block.rest * kThreadPixels * layout.rows + row;
  if (row >= layout.rows || pack >= layout.packs || first >= pixels) return;

  Place places[kThreadPixels];
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) {
    places[i] = window.pixel(min(first + i * layout.rows, pixels - 1));
  }
  const unsigned filter_row =
      out_channel * problem.filter_row_pitch + window.first_tap() * problem.filter_tap_pitch;
  float sums[kThreadPixels][kSize] = {};
#pragma unroll 1
  for (unsigned term = 0; term < window.taps() * problem.in_channels.value; ++term) {
    unsigned number = term;
    const unsigned in_cell = problem.in_channels.split(number) * layout.packs + pack;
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
  const int count = layout.groups - group;
  const Bias<T> bias{typed_bias, float_bias};
#pragma unroll
  for (int e = 0; e < kSize; ++e) {
    const float value = e < count ? bias[(group + e) * problem.grid[1].value + out_channel] : 0.0f;
#pragma unroll
    for (int i = 0; i < kThreadPixels; ++i) sums[i][e] += value;
  }
  const Epilogue<T> epilogue{target, residual, problem.clamp};
  const i64 corner = group * strides.group + out_channel * strides.channel;
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) {
    const unsigned pixel = first + i * layout.rows;
    if (pixel >= pixels) return;
    const i64 at = corner + window.target_offset(pixel, strides.outer, strides.cell);
    epilogue.store_pack(at, sums[i], problem.whole_packs, strides.group, count);
  }
}

struct DepthwiseWeightGradient {
  Window window;
  // The grid's axes are slices, then these three: pairs of channels, runs of taps, tiles of packs.
  Array<Divisor, 3> grid;
  ThreadLayout layout;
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
    for (int link = 0; link < kChainPixels && index < end; ++link, index += problem.layout.rows) {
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

// Computes one split-K slice of the weight gradient. It is fast because a thread keeps the sums of
// a whole 3x3 filter in registers, so that dY is read once and X comes mostly from the cache.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    depthwise_weight_gradient(const T* __restrict__ x, const T* __restrict__ dy,
                              float* __restrict__ dw,
                              const __grid_constant__ DepthwiseWeightGradient problem) {
  constexpr int kSize = kPackSize<T>;
  const ThreadLayout& layout = problem.layout;
  const Digits block = block_digits(problem.grid);
  unsigned out_channel = block.at[0], row = threadIdx.x;
  const unsigned in_channel = problem.in_channels.split(out_channel);
  const unsigned slice = block.rest, first_tap = block.at[1] * kThreadTaps;
  const unsigned across = layout.across.value, own_column = layout.across.split(row);
  const unsigned pack = block.at[2] * across + own_column;
  const bool active = row < layout.rows && pack < layout.packs;

  float* totals = reinterpret_cast<float*>(ptx::shared_memory());
  if (active) {
    const unsigned first = slice * problem.slice_pixels;
    sum_pixels<T>(totals + threadIdx.x, reinterpret_cast<const Words*>(x),
                  in_channel * layout.packs + pack,
                  reinterpret_cast<const Words*>(dy) + out_channel * layout.packs + pack, first_tap,
                  first + row, min(first + problem.slice_pixels, problem.pixels), problem);
  }
  __syncthreads();

  const Strides& strides = problem.dw;
  dw += slice * problem.slice_stride + out_channel * strides.outer + in_channel * strides.channel;
  for (unsigned item = threadIdx.x; item < kThreadTaps * kSize * across; item += kThreads) {
    const unsigned sum = item % (kThreadTaps * kSize), column = item / (kThreadTaps * kSize);
    const unsigned tap = first_tap + sum / kSize;
    const unsigned group = (block.at[2] * across + column) * kSize + sum % kSize;
    if (tap >= problem.window.taps() || group >= layout.groups) continue;
    float total = 0;
    for (unsigned i = 0; i < layout.rows; ++i) total += totals[sum * kPitch + i * across + column];
    dw[tap * strides.cell + group * strides.group] = total;
  }
}
