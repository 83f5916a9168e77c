// Pooling, linear resize, their gradients and the gradient of nearest resize, as gathers over
// tables of taps. They are fast because they divide by multiply-high, and keep the loads of kLoads
// taps in flight. Each result has one writer and one order of terms.
#include "taps.cuh"

// Holds one byte for each element of an access: the number of the tap that had its window's
// maximum.
template <int kCount>
struct alignas(kCount) Argmax {
  unsigned words[kCount / 4];

  DEVICE unsigned operator[](int i) const { return words[i / 4] >> i % 4 * 8 & 0xff; }
  // Sets element i, which must still be zero.
  DEVICE void fill(int i, unsigned number) { words[i / 4] |= number << i % 4 * 8; }
};

template <>
struct Argmax<1> {
  unsigned char byte;

  DEVICE unsigned operator[](int) const { return byte; }
  DEVICE void fill(int, unsigned number) { byte = number; }
};

// Computes each result as the weighted sum of its taps.
template <class T, bool kVectored>
__global__ void __launch_bounds__(kThreads, 3)
    sum_taps(Resampling map, i64 x_line, const unsigned* __restrict__ rows,
             const unsigned* __restrict__ columns, const T* __restrict__ x, T* __restrict__ y,
             float* __restrict__ unrounded) {
  using Walk = TapWalk<T, kVectored>;
  const Walk walk(map);
  if (!walk.has_plane(0)) return;
  typename Walk::Results sums = {};
  const auto load = [&](i64 at) { return Walk::Data::load(x + at); };
  walk.run(x_line, rows, columns, load,
           [&](int p, const auto& term, unsigned row, unsigned column) {
             const float weight = __uint_as_float(row) * __uint_as_float(column);
#pragma unroll
             for (int i = 0; i < Walk::kCount; ++i) sums[p][i] = fmaf(term[i], weight, sums[p][i]);
           });
  walk.store(sums, y, unrounded);
}

// Computes max pooling. The first maximum wins, and a NaN beats any number. `argmax` may be null.
template <class T, bool kVectored>
__global__ void __launch_bounds__(kThreads, 3)
    max_taps(Resampling map, i64 x_line, const unsigned* __restrict__ rows,
             const unsigned* __restrict__ columns, const T* __restrict__ x, T* __restrict__ y,
             float* __restrict__ unrounded, unsigned char* __restrict__ argmax) {
  using Walk = TapWalk<T, kVectored>;
  const Walk walk(map);
  if (!walk.has_plane(0)) return;
  typename Walk::Results best;
  unsigned numbers[Walk::kPlanes][Walk::kCount] = {};
#pragma unroll
  for (int i = 0; i < Walk::kPlanes * Walk::kCount; ++i) {
    best[i / Walk::kCount][i % Walk::kCount] = __uint_as_float(0xff800000);  // Minus infinity.
  }
  const auto load = [&](i64 at) { return Walk::Data::load(x + at); };
  walk.run(x_line, rows, columns, load,
           [&](int p, const auto& term, unsigned row, unsigned column) {
#pragma unroll
             for (int i = 0; i < Walk::kCount; ++i) {
               const bool wins = !(term[i] <= best[p][i]) & (best[p][i] == best[p][i]);
               best[p][i] = wins ? term[i] : best[p][i];
               numbers[p][i] = wins ? row + column : numbers[p][i];
             }
           });
  walk.store(best, y, unrounded);
  if (!argmax) return;
  walk.for_each_result([&](int p, i64 at) {
    Argmax<Walk::kCount> packed = {};
#pragma unroll
    for (int i = 0; i < Walk::kCount; ++i) packed.fill(i, numbers[p][i]);
    *reinterpret_cast<Argmax<Walk::kCount>*>(argmax + at) = packed;
  });
}

// Computes the gradient of max pooling. It takes the transposed tables of max_taps, so the taps of
// an input are the windows that cover it.
template <class T, bool kVectored>
__global__ void __launch_bounds__(kThreads, kVectored ? 3 : 2)
    max_taps_gradient(Resampling map, i64 dy_line, const unsigned* __restrict__ rows,
                      const unsigned* __restrict__ columns, const T* __restrict__ dy,
                      T* __restrict__ dx, float* __restrict__ unrounded,
                      const unsigned char* __restrict__ argmax) {
  using Walk = TapWalk<T, kVectored>;
  struct Window {
    typename Walk::Data dy;
    Argmax<Walk::kCount> argmax;
  };
  const Walk walk(map);
  if (!walk.has_plane(0)) return;
  typename Walk::Results sums = {};
  const auto load = [&](i64 at) {
    return Window{Walk::Data::load(dy + at),
                  *reinterpret_cast<const Argmax<Walk::kCount>*>(argmax + at)};
  };
  walk.run(dy_line, rows, columns, load,
           [&](int p, const Window& window, unsigned row, unsigned column) {
#pragma unroll
             for (int i = 0; i < Walk::kCount; ++i) {
               if (window.argmax[i] == row + column) sums[p][i] += window.dy[i];
             }
           });
  walk.store(sums, dx, unrounded);
}

// Rounds the float32 results of the last of several passes to T.
template <class T>
__global__ void __launch_bounds__(kThreads)
    round_results(i64 size, const float* __restrict__ unrounded, T* __restrict__ y) {
  const i64 at = thread_in_grid();
  if (at < size) y[at] = narrow<T>(unrounded[at]);
}
