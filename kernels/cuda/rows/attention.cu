// FusedAttention. It is fast because the scores never leave the registers: Q and Y pass through
// memory once, and the blocks of one matrix run together and share K and V in the cache.
#include "attention.cuh"

template <class Tiles, class Batch, class T = typename Tiles::T>
__global__ void __launch_bounds__(Tiles::kBlock)
    attention(const __grid_constant__ Attention problem, const __grid_constant__ Batch batch,
              Divisor blocks_each, const T* __restrict__ q, const T* __restrict__ k,
              const T* __restrict__ v, const float* __restrict__ bias,
              const float* __restrict__ mask, const float* __restrict__ fill,
              const bool* __restrict__ kept, Strides y_strides, T* __restrict__ y) {
  unsigned matrix = blockIdx.x;
  const int first = blocks_each.split(matrix) * Tiles::kOwned, row = first + Tiles::warp_row();
  const auto at = batch.offsets(matrix);
  const Head<T, false> head(problem, {q, k, v, bias, mask, fill, kept}, at, row);

  Tiles::owned(0).template fetch<Tiles::kBlock>(head.queries.from(first, 0));
  RunningSoftmax<Tiles> softmax;
  typename Tiles::Sums sums = {};
  const bool idle = row >= problem.queries;
  Tiles::sweep(head.keys, head.values, idle, [&](int key, auto k_tile, auto v_tile) {
    typename Tiles::Scores weights;
    Tiles::compare(weights, Tiles::owned(0), k_tile);
    head.steps.score(weights, key);
    softmax.add(weights);
    head.steps.drop(weights, key);
    each_sum(sums, [&](float& sum, int, int, int e) { sum *= softmax.shrink[e / 2]; });
    Tiles::accumulate(sums, weights, v_tile);
  });

  const Corner<T> result{y + at[kY], y_strides, problem.queries, problem.value_width};
  const float upper = softmax.share(0, problem.zero_nan),
              lower = softmax.share(1, problem.zero_nan);
  Tiles::store(result.from(row, 0), sums, upper * problem.gain, lower * problem.gain);
}
