// Layer norm and softmax along the last axis, and their gradients. They are fast because a row
// stays in registers through all its passes, so each tensor is read or written once.
#include "row.cuh"

DEVICE i64 row_of_team(const Rows& rows) {
  return static_cast<i64>(blockIdx.x) * rows.teams() + rows.team();
}

// The variance is taken around the mean, so a large mean costs it no digits.
struct Statistics {
  float mean, inv_std;

  template <class Row, class Values>
  DEVICE Statistics(const Row& row, const Values& x, float epsilon) {
    mean = mean_of(row, [&](auto at) { return x[at]; });
    const float variance = mean_of(row, [&](auto at) { return (x[at] - mean) * (x[at] - mean); });
    inv_std = 1 / sqrtf(variance + epsilon);
  }

  DEVICE float normalized(float x) const { return (x - mean) * inv_std; }
};

// `bias` may be null.
template <class T, class Row>
__global__ void __launch_bounds__(kThreads, 2)
    layer_norm(const __grid_constant__ Rows rows, float epsilon, const T* __restrict__ data,
               const float* __restrict__ scale, const float* __restrict__ bias, T* __restrict__ y) {
  const Row row(rows, row_of_team(rows));
  const auto x = row.load(data);
  const Statistics statistics(row, x, epsilon);
  const auto gain = row.load_vector(scale);
  if (bias) {
    const auto shift = row.load_vector(bias);
    row.store(y, [&](auto at) { return statistics.normalized(x[at]) * gain[at] + shift[at]; });
  } else {
    row.store(y, [&](auto at) { return statistics.normalized(x[at]) * gain[at]; });
  }
}

// A block takes every gridDim.x-th group of rows. `partials` is [2, blocks, width], and gets the
// block's share of dscale and of dB. `residual` may be null.
template <class T, class Row>
__global__ void __launch_bounds__(kThreads, 2)
    layer_norm_gradient(const __grid_constant__ Rows rows, float epsilon,
                        const T* __restrict__ gradient, const T* __restrict__ data,
                        const float* __restrict__ scale, const T* __restrict__ residual,
                        T* __restrict__ dx, float* __restrict__ partials) {
  float* const scale_partial = partials + blockIdx.x * rows.width;
  float* const bias_partial = scale_partial + gridDim.x * rows.width;
  typename Row::ColumnSums dscale(rows, scale_partial), dbias(rows, bias_partial);
#pragma unroll 1
  for (i64 group = blockIdx.x; group * rows.teams() < rows.count; group += gridDim.x) {
    const Row row(rows, group * rows.teams() + rows.team());
    const auto x = row.load(data), dy = row.load(gradient);
    const auto z = row.load(residual ? residual : data);
    const Statistics statistics(row, x, epsilon);
    const auto normal = [&](auto at) { return statistics.normalized(x[at]); };
    // The scale is read again for each row, and dY is used up early, so neither keeps registers.
    const auto gain = row.load_vector(scale);
    const auto scaled = [&](auto at) { return dy[at] * gain[at]; };
    const float level = mean_of(row, [&](auto at) {
      dscale[at] += dy[at] * normal(at);
      dbias[at] += dy[at];
      return scaled(at);
    });
    const float along = mean_of(row, [&](auto at) { return scaled(at) * normal(at); });
    row.store(dx, [&](auto at) {
      const float own = (scaled(at) - level - normal(at) * along) * statistics.inv_std;
      return residual ? own + z[at] : own;
    });
  }
  dscale.finish(rows, scale_partial);
  dbias.finish(rows, bias_partial);
}

// Adds the partial sums of `layer_norm_gradient` in a fixed order. A block takes 32 columns of
// dscale, or in the grid's second row of dB. Either result may be null.
__global__ void __launch_bounds__(kThreads)
    sum_partial_rows(unsigned count, i64 width, const float* __restrict__ partials,
                     float* __restrict__ dscale, float* __restrict__ dbias) {
  constexpr unsigned kWarps = kThreads / 32;
  float* const result = blockIdx.y ? dbias : dscale;
  if (!result) return;
  const i64 column = static_cast<i64>(blockIdx.x) * 32 + threadIdx.x % 32;
  float sum = 0;
#pragma unroll 8
  for (unsigned row = threadIdx.x / 32; row < (column < width ? count : 0); row += kWarps) {
    sum += partials[(blockIdx.y * count + row) * width + column];
  }
  float* const sums = reinterpret_cast<float*>(ptx::shared_memory()) + threadIdx.x;
  *sums = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || column >= width) return;
#pragma unroll
  for (unsigned warp = 1; warp < kWarps; ++warp) sum += sums[32 * warp];
  result[column] = sum;
}

template <class T, class Row>
__global__ void __launch_bounds__(kThreads, 1)
    softmax(const __grid_constant__ Rows rows, const T* __restrict__ data, T* __restrict__ y) {
  const Row row(rows, row_of_team(rows));
  const auto x = row.load(data);
  const float peak = maximum_of(row, [&](auto at) { return x[at]; });
  const auto powers = row.map([&](auto at) { return expf(x[at] - peak); });
  const float share = 1 / sum_of(row, powers);
  row.store(y, [&](auto at) { return powers(at) * share; });
}

template <class T, class Row>
__global__ void __launch_bounds__(kThreads)
    softmax_gradient(const __grid_constant__ Rows rows, const T* __restrict__ gradient,
                     const T* __restrict__ result, T* __restrict__ dx) {
  const Row row(rows, row_of_team(rows));
  const auto dy = row.load(gradient), y = row.load(result);
  const float dot = sum_of(row, [&](auto at) { return dy[at] * y[at]; });
  row.store(dx, [&](auto at) { return (dy[at] - dot) * y[at]; });
}
