// Nearest-neighbour resize, as a gather. It only moves bits, so float and f16 stand for every type
// of their size. `rows` and `columns` hold the offset in a plane of X that each row and column of Y
// reads.
#include "tables.cuh"

constexpr int kRepeats = 2 * kLoads;  // nearest.py has the same.

// Resizes a tensor whose cells are whole vectors, as in NHWC. It is fast because a thread finds its
// source once, by multiply-high division, and copies that vector in kLoads planes.
template <class T>
__global__ void __launch_bounds__(kThreads)
    gather_cells(Resampling resize, const i64* __restrict__ rows, const i64* __restrict__ columns,
                 const T* __restrict__ x, T* __restrict__ y) {
  const i64 position = thread_in_grid();
  const Place place = resize.shape.find(position);
  const i64 plane = place.plane * kLoads;
  if (plane >= resize.planes) return;
  x += plane * resize.x_plane + rows[place.row] + columns[place.column] +
       place.within_cell * kWidth<T>;
  y += (plane - place.plane) * resize.y_plane + position * kWidth<T>;
  Vector<T> vectors[kLoads] = {};
#pragma unroll
  for (int k = 0; k < kLoads; ++k) {
    if (plane + k < resize.planes) vectors[k] = load_vector(x + k * resize.x_plane);
  }
#pragma unroll
  for (int k = 0; k < kLoads; ++k) {
    if (plane + k < resize.planes) store_vector(y, k * resize.y_plane, vectors[k]);
  }
}

// Resizes a tensor with cells of any size, as in NCHW. A period is the fewest planes that make
// whole vectors. It is fast because a thread finds the sources of one vector once, and writes that
// vector in kRepeats periods.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    gather_elements(Resampling resize, Extent extent, WideDivisor period_vectors, i64 period_planes,
                    const i64* __restrict__ rows, const i64* __restrict__ columns,
                    const T* __restrict__ x, T* __restrict__ y) {
  i64 group = thread_in_grid();
  i64 at = period_vectors.split(group) * kWidth<T>;
  const i64 x_period = period_planes * resize.x_plane, y_period = period_planes * resize.y_plane;
  Place place = resize.shape.find(at);
  at += group * kRepeats * y_period;
  const T* sources[kWidth<T>];
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i, resize.shape.advance(place)) {
    sources[i] = x + group * kRepeats * x_period + place.plane * resize.x_plane + rows[place.row] +
                 columns[place.column] + place.within_cell;
  }
  const auto gather = [&](int repeat, Spot spot) {
    Vector<T> vector = {};
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) {
      if (spot.has(i)) vector.fill(i, sources[i][repeat * x_period]);
    }
    return vector;
  };

  int repeat = 0;
#pragma unroll 1
  for (; repeat < kRepeats && at + (kLoads - 1) * y_period < extent.vectored; repeat += kLoads) {
    Vector<T> vectors[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) vectors[k] = gather(repeat + k, {at, kWhole<T>});
#pragma unroll
    for (int k = 0; k < kLoads; ++k, at += y_period) store_vector(y, at, vectors[k]);
  }
#pragma unroll 1
  for (; repeat < kRepeats && at < extent.size; ++repeat, at += y_period) {
    const Spot spot = extent.spot<T>(at);
    extent.store(y, spot, gather(repeat, spot));
  }
}
