// The gradient of nearest resize, for cells that are too small for the vectors of taps.cu. Both
// kernels are gathers with no atomics: each dX has one writer and one order of terms.
//
// Column c of X is read by the columns of Y from column_bounds[c] up to column_bounds[c + 1].
// row_bounds likewise gives a range of row_offsets, which tells where those rows of Y start.
#include "streaming.cuh"

struct Doubling {
  i64 planes, y_plane;
  i64 rows, vectors;  // The rows of X, and the vectors in a row of Y.
};

// Sums dY where cells are single elements and columns were doubled, as in NCHW upsampling by two.
// It is fast because the grid has an axis each for vectors, rows and planes, so there is no
// division, and each vector holds whole pairs.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sum_pairs(Doubling shape, const i64* __restrict__ row_bounds,
              const i64* __restrict__ row_offsets, const T* __restrict__ dy, T* __restrict__ dx) {
  constexpr int kPairs = kWidth<T> / 2, kPlanes = 2, kRows = kLoads / kPlanes;
  const i64 vector = thread_in_grid(), row = blockIdx.y * blockDim.y + threadIdx.y;
  if (vector >= shape.vectors || row >= shape.rows) return;
  const i64 first_reader = row_bounds[row], end_reader = row_bounds[row + 1];
  dy += vector * kWidth<T>;
  dx += (row * shape.vectors + vector) * kPairs;

  for (i64 plane = (blockIdx.z * blockDim.z + threadIdx.z) * kPlanes; plane < shape.planes;
       plane += gridDim.z * blockDim.z * kPlanes) {
    float sums[kPlanes][kPairs] = {};
#pragma unroll 1
    for (i64 reader = first_reader; reader < end_reader; reader += kRows) {
      Vector<T> terms[kRows][kPlanes];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const i64 offset = row_offsets[min(reader + r, end_reader - 1)];
#pragma unroll
        for (int p = 0; p < kPlanes; ++p) {
          const bool exists = reader + r < end_reader && plane + p < shape.planes;
          const T* from = dy + (plane + p) * shape.y_plane + offset;
          terms[r][p] = exists ? load_vector(from) : Vector<T>{};
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int p = 0; p < kPlanes; ++p) {
#pragma unroll
          for (int i = 0; i < kWidth<T>; ++i) sums[p][i / 2] += terms[r][p][i];
        }
      }
    }
#pragma unroll
    for (int p = 0; p < kPlanes && plane + p < shape.planes; ++p) {
      Pack<unsigned, 2> words;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kSame<T, float>) {
          words.items[i] = bits_of(sums[p][i]);
        } else {
          words.items[i] = pack_pair<T>(sums[p][2 * i], sums[p][2 * i + 1]);
        }
      }
      T* to = dx + (plane + p) * shape.rows * shape.vectors * kPairs;
      *reinterpret_cast<Pack<unsigned, 2>*>(to) = words;
    }
  }
}

// The rows of X are cut into bands. Each band is read by consecutive rows of Y.
struct Bands {
  WideDivisor count;
  i64 planes, rows, y_plane;
  Divisor x_line, cell;  // A line is the elements of a row.
  unsigned y_line, band_rows;
  unsigned slot;  // The elements of shared memory for one plane's band.
};

// Sums dY for small cells at any scale. It is fast because a band of dY is copied to shared memory
// in aligned vectors wherever its rows start, and each table lookup serves kWidth planes. Here the
// bounds count elements, from the start of a plane or of a row.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sum_bands(Bands bands, const i64* __restrict__ row_bounds,
              const unsigned* __restrict__ column_bounds, const T* __restrict__ dy,
              T* __restrict__ dx) {
  constexpr int kPlanes = kWidth<T>;
  i64 group = blockIdx.x;
  const i64 first_row = bands.count.split(group) * bands.band_rows, plane = group * kPlanes;
  const unsigned rows = min(static_cast<i64>(bands.band_rows), bands.rows - first_row);
  const int planes = min(static_cast<i64>(kPlanes), bands.planes - plane);
  row_bounds += first_row;
  const i64 band_start = row_bounds[0];
  const unsigned length = row_bounds[rows] - band_start;

  T* staged = reinterpret_cast<T*>(ptx::shared_memory());
  unsigned starts[kPlanes];
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    const i64 start = (plane + p) * bands.y_plane + band_start;
    const unsigned lead = start & (kWidth<T> - 1), end = p < planes ? lead + length : 0;
    starts[p] = p == 0 || p < planes ? p * bands.slot + lead : starts[0];
#pragma unroll 1
    for (unsigned i = threadIdx.x * kWidth<T>; i < end; i += blockDim.x * kWidth<T>) {
      ptx::copy_async(ptx::shared_address(staged + p * bands.slot + i), dy + (start - lead) + i,
                      true);
    }
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();

  const i64 x_plane = bands.rows * bands.x_line.value;
  dx += plane * x_plane + first_row * bands.x_line.value;
  for (unsigned at = threadIdx.x; at < rows * bands.x_line.value; at += blockDim.x) {
    unsigned row = at, column = bands.x_line.split(row);
    const unsigned within_cell = bands.cell.split(column);
    const unsigned top = row_bounds[row] - band_start, bottom = row_bounds[row + 1] - band_start;
    const unsigned left = column_bounds[column] + within_cell, right = column_bounds[column + 1];
    float sums[kPlanes] = {};
#pragma unroll 1
    for (unsigned line = top; line < bottom; line += bands.y_line) {
#pragma unroll 1
      for (unsigned term = line + left; term < line + right; term += bands.cell.value) {
#pragma unroll
        for (int p = 0; p < kPlanes; ++p) sums[p] += widen(staged[starts[p] + term]);
      }
    }
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      if (p < planes) dx[p * x_plane + at] = narrow<T>(sums[p]);
    }
  }
}
