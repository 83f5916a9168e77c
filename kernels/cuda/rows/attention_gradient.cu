// FusedAttentionGrad, in two launches. With P the softmax and W what dropout leaves of it,
//   dP = dY·Vᵀ where kept,   dS = (dP - Σ dP·P) · P,
//   dQ = alpha dS·K,   dK = alpha dSᵀ·Q,   dV = Wᵀ·dY.
// In the first a warp owns queries, and in the second keys. Both compute the scores anew, so that
// every result has one writer and needs no atomics.
#include "attention.cuh"

struct GradientStrides {
  Strides dy, dq, dk, dv;
};

// What the first launch finds for each query. Queries past the end, up to a whole block, get one
// too.
struct alignas(16) RowSummary {
  float level, share, dot, unused;

  DEVICE float weight(float score) const { return fmaxf(exponential(score - level), 0) * share; }
  // A share of zero marks a row that counts for nothing, whatever its gradient holds.
  DEVICE float score_gradient(float weight, float gradient) const {
    return share == 0 ? 0 : (gradient - dot) * weight;
  }
};

// The tensors that only the gradient has. A result that is not wanted is null.
template <class T>
struct Gradients {
  const GradientStrides& strides;
  const T* dy;
  T *dq, *dk, *dv;
};

// A Head, with the matrices of dY and of the results that belong to it.
template <class T, bool kTurned>
struct GradientHead : Head<T, kTurned> {
  Corner<const T> dy;
  Corner<T> dq, dk, dv;

  template <class Offsets>
  DEVICE GradientHead(const Attention& problem, const Inputs<T>& inputs, const Gradients<T>& all,
                      const Offsets& at, int row)
      : Head<T, kTurned>(problem, inputs, at, row),
        dy{all.dy + at[kDy], all.strides.dy, problem.queries, problem.value_width},
        dq{all.dq + at[kDq], all.strides.dq, problem.queries, problem.width},
        dk{all.dk + at[kDk], all.strides.dk, problem.keys, problem.width},
        dv{all.dv + at[kDv], all.strides.dv, problem.keys, problem.value_width} {}

  // Starts to copy the block's tokens of the two tensors that it owns.
  template <class Tiles>
  DEVICE void fetch_owned() const {
    const int first = this->steps.row - Tiles::warp_row();
    const Corner<const T>& compared = kTurned ? this->keys : this->queries;
    Tiles::owned(0).template fetch<Tiles::kBlock>(compared.from(first, 0));
    Tiles::owned(1).template fetch<Tiles::kBlock>((kTurned ? this->values : dy).from(first, 0));
  }

  // Visits each tile of the other two tensors with its scores and its dP.
  template <class Tiles, class Visit>
  DEVICE void sweep(Visit visit) const {
    const ScoreSteps<kTurned>& steps = this->steps;
    const auto compare = [&](int token, auto first_tile, auto second_tile) {
      typename Tiles::Scores scores, gradients;
      Tiles::compare(scores, Tiles::owned(0), first_tile);
      steps.score(scores, token);
      Tiles::compare(gradients, Tiles::owned(1), second_tile);
      steps.drop(gradients, token);
      visit(token, scores, gradients, first_tile, second_tile);
    };
    Tiles::sweep(kTurned ? this->queries : this->keys, kTurned ? dy : this->values,
                 steps.row >= steps.rows(), compare);
  }
};

// Sweeps the keys once for each row's summary, and again for dQ. If there is a `score_sums`, the
// head's dS goes to that matrix, or with `adds` is added to it.
template <class Tiles, class T>
DEVICE void find_query_gradient(const GradientHead<T, false>& head, const Gradients<T>& wanted,
                                RowSummary* summaries, float* score_sums, bool adds) {
  const ScoreSteps<false>& steps = head.steps;
  const Attention& problem = steps.problem;
  head.template fetch_owned<Tiles>();
  RunningSoftmax<Tiles> softmax;
  float dots[2] = {};
  head.template sweep<Tiles>([&](int, auto& powers, auto& gradients, auto, auto) {
    softmax.add(powers);
    dots[0] *= softmax.shrink[0];
    dots[1] *= softmax.shrink[1];
    each_sum(powers,
             [&](float power, int, int j, int e) { dots[e / 2] += power * gradients[0][j][e]; });
  });
  RowSummary rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float share = softmax.share(half, problem.zero_nan), dot = row_total(dots[half]);
    const int query = steps.row_of(2 * half);
    rows[half] = {softmax.level(half), query < problem.queries ? share : 0, dot * share, 0};
    if (lane() % 4 == 0) summaries[query] = rows[half];
  }
  if (!wanted.dq && !score_sums) return;

  typename Tiles::Sums sums = {};
  head.template sweep<Tiles>([&](int key, auto& scores, auto& gradients, auto k_tile, auto) {
    each_sum(gradients, [&](float& own, int, int j, int e) {
      own = rows[e / 2].score_gradient(rows[e / 2].weight(scores[0][j][e]), own);
    });
    steps.clear_filled(gradients, key);
    Tiles::accumulate(sums, gradients, k_tile);
    if (!score_sums) return;
    each_sum(gradients, [&](float own, int, int j, int e) {
      const int query = steps.row_of(e), column = steps.column_of(key, j, e);
      if (query >= problem.queries || column >= problem.keys) return;
      float& sum = score_sums[i64{query} * problem.keys + column];
      sum = (adds ? sum : 0) + own * problem.gain;
    });
  });
  const float scale = problem.alpha * problem.gain;
  if (wanted.dq) Tiles::store(head.dq.from(steps.row, 0), sums, scale, scale);
  __syncthreads();  // The block's next head overwrites the owned tensors.
}

// Sweeps the queries for dK and dV.
template <class Tiles, class T>
DEVICE void find_key_gradients(const GradientHead<T, true>& head, const Gradients<T>& wanted,
                               const RowSummary* summaries) {
  const ScoreSteps<true>& steps = head.steps;
  head.template fetch_owned<Tiles>();
  typename Tiles::Sums key_sums = {}, value_sums = {};
  head.template sweep<Tiles>(
      [&](int query, auto& weights, auto& gradients, auto q_tile, auto dy_tile) {
        each_sum(weights, [&](float& own, int, int j, int e) {
          const RowSummary summary = summaries[steps.column_of(query, j, e)];
          own = summary.weight(own);
          gradients[0][j][e] = summary.score_gradient(own, gradients[0][j][e]);
        });
        steps.drop(weights, query);
        steps.clear_filled(gradients, query);
        Tiles::accumulate(value_sums, weights, dy_tile);
        Tiles::accumulate(key_sums, gradients, q_tile);
      });
  const float gain = steps.problem.gain, scale = steps.problem.alpha * gain;
  if (wanted.dk) Tiles::store(head.dk.from(steps.row, 0), key_sums, scale, scale);
  if (wanted.dv) Tiles::store(head.dv.from(steps.row, 0), value_sums, gain, gain);
}

// Computes dQ, or with kOwnsKeys dK and dV.
//
// `summaries` has `summaries_each` for each head, and `score_sums` is null or
// [groups, queries, keys]. A block that owns queries takes every `groups`-th head, and adds up
// their dS in its own rows of that. A block that owns keys takes one head.
template <class Tiles, class Batch, bool kOwnsKeys, class T = typename Tiles::T>
__global__ void __launch_bounds__(Tiles::kBlock, 2)
    attention_gradient(const __grid_constant__ Attention problem,
                       const __grid_constant__ Batch batch, Divisor blocks_each,
                       const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v,
                       const float* __restrict__ bias, const float* __restrict__ mask,
                       const float* __restrict__ fill, const bool* __restrict__ kept,
                       const __grid_constant__ GradientStrides strides, const T* __restrict__ dy,
                       T* __restrict__ dq, T* __restrict__ dk, T* __restrict__ dv,
                       float* __restrict__ summaries, i64 summaries_each,
                       float* __restrict__ score_sums, i64 groups) {
  unsigned group = blockIdx.x;
  const int row = blocks_each.split(group) * Tiles::kOwned + Tiles::warp_row();
  const Gradients<T> gradients{strides, dy, dq, dk, dv};
  const auto head = [&](i64 index) {
    return GradientHead<T, kOwnsKeys>(problem, {q, k, v, bias, mask, fill, kept}, gradients,
                                      batch.offsets(index), row);
  };
  const auto rows = [&](i64 index) {
    return reinterpret_cast<RowSummary*>(summaries) + index * summaries_each;
  };
  if constexpr (kOwnsKeys) {
    find_key_gradients<Tiles>(head(group), gradients, rows(group));
  } else {
    if (score_sums) score_sums += i64{group} * problem.queries * problem.keys;
#pragma unroll 1
    for (i64 index = group; index < batch.count; index += groups) {
      find_query_gradient<Tiles>(head(index), gradients, rows(index), score_sums, index != group);
    }
  }
}
