// What attention and its gradient share: the sweep over tiles of tokens, and the steps between a
// tile's products. opset/rows/attention.py has the formula.
//
// Each warp owns 16 tokens, and meets all the tokens of the other side, a tile at a time. So scores
// exist only in registers.
#pragma once

#include "axes.cuh"
#include "matrices.cuh"

struct Attention {
  int queries, keys, width, value_width;
  float alpha, gain;
  bool zero_nan;
  Strides q, k, v, bias, mask, kept;
};

// The order of the tensors in a batch's offsets. The results follow the inputs.
enum Tensor { kQ, kK, kV, kBias, kMask, kKept, kY, kDy = kY, kDq, kDk, kDv };

// The tensors that every kernel reads. `bias` and those after it may be null.
template <class T>
struct Inputs {
  const T *q, *k, *v;
  const float *bias, *mask, *fill;
  const bool* kept;
};

// This takes two instructions. It errs by a further rounding of x, as the scores do already.
DEVICE float exponential(float x) { return exp2f(x * 1.44269504f); }

// Both widths are padded to kHead with zeros. A block owns kOwned tokens.
template <class Element, class Cores, int kHead, int kWarps, int kTile>
struct Tiles {
  using T = Element;
  static constexpr int kBlock = 32 * kWarps, kOwned = 16 * kWarps, kAcross = kTile / 8;
  using Owned = SharedMatrix<T, kOwned, kHead>;
  using Swept = SharedMatrix<T, kTile, kHead>;
  using Scores = float[1][kAcross][4];
  using Sums = float[1][kHead / 8][4];

  static DEVICE int warp_row() { return threadIdx.x / 32 * 16; }

  // Shared memory has two stages of two swept tensors, and then the owned ones.
  static DEVICE Swept swept(int index) {
    return {reinterpret_cast<T*>(ptx::shared_memory()) + index * Swept::kSize};
  }
  static DEVICE Owned owned(int index) { return {swept(4).data + index * Owned::kSize}; }

  // Visits each tile of two tensors, while the next one is copied. It also waits for copies that
  // the block began earlier. An idle warp only helps to copy.
  template <class Visit>
  static DEVICE void sweep(const Corner<const T>& first, const Corner<const T>& second, bool idle,
                           Visit visit) {
#pragma unroll 1
    for (int token = -kTile, stage = 2; token < first.rows; token += kTile, stage ^= 2) {
      if (token >= 0) {
        ptx::wait_for_copies<0>();
        __syncthreads();
      }
      if (token + kTile < first.rows) {
        swept(stage ^ 2).template fetch<kBlock>(first.from(token + kTile, 0));
        swept(stage ^ 3).template fetch<kBlock>(second.from(token + kTile, 0));
        ptx::commit_copies();
      }
      if (token >= 0 && !idle) visit(token, swept(stage), swept(stage + 1));
    }
    __syncthreads();
  }

  // scores = own · tileᵀ
  static DEVICE void compare(Scores& scores, Owned own, Swept tile) {
    each_sum(scores, [](float& score, int, int, int) { score = 0; });
    Cores::template multiply<kHead>(scores, SharedFactor<Owned, false>{own, warp_row()},
                                    SharedFactor<Swept, false>{tile, 0});
  }

  // sums += weights · tile
  static DEVICE void accumulate(Sums& sums, const Scores& weights, Swept tile) {
    Cores::template multiply<kTile>(sums, HeldFactor<T, kAcross>{weights[0]},
                                    SharedFactor<Swept, true>{tile, 0});
  }

  // Stores the warp's rows. It overwrites the warp's part of the first owned tensor.
  static DEVICE void store(const Corner<T>& target, Sums& sums, float upper, float lower) {
    each_sum(sums, [&](float& sum, int, int, int e) { sum *= e < 2 ? upper : lower; });
    __syncwarp();
    store_sums(target, sums[0], SharedMatrix<T, 16, kHead>{owned(0).at(warp_row(), 0)});
  }
};

// Does to a warp's tile of one matrix what the optional inputs ask. Its rows are queries from
// `row` on, and its columns keys, or with kTurned the other way round.
template <bool kTurned>
struct ScoreSteps {
  const Attention& problem;
  const float *bias, *mask, *fill;
  const bool* kept;
  int row;

  template <class T, class Offsets>
  DEVICE ScoreSteps(const Attention& problem, const Inputs<T>& inputs, const Offsets& at, int row)
      : problem(problem),
        bias(inputs.bias ? inputs.bias + at[kBias] : nullptr),
        mask(inputs.mask ? inputs.mask + at[kMask] : nullptr),
        fill(inputs.fill),
        kept(inputs.kept ? inputs.kept + at[kKept] : nullptr),
        row(row) {}

  DEVICE int row_of(int e) const { return row + lane() / 4 + e / 2 * 8; }
  static DEVICE int column_of(int column, int j, int e) {
    return column + lane() % 4 * 2 + 8 * j + e % 2;
  }
  DEVICE int rows() const { return kTurned ? problem.keys : problem.queries; }
  DEVICE int columns() const { return kTurned ? problem.queries : problem.keys; }

  // Turns products into scores. Those past the last column become -∞.
  template <int kAcross>
  DEVICE void score(float (&tile)[1][kAcross][4], int column) const {
    // The product is never fused into a sum, so that every kernel finds the same scores.
    each_sum(tile, [&](float& own, int, int, int) { own = __fmul_rn(own, problem.alpha); });
    const auto add = [](float& own, float term) { own += term; };
    if (bias) apply(tile, column, bias, problem.bias, add);
    if (mask) {
      const float filler = fill ? *fill : 0;
      apply(tile, column, mask, problem.mask, [&](float& own, float given) {
        own = !fill ? own + given : given != 0 ? own : filler;
      });
    }
    if (column + 8 * kAcross <= columns()) return;
    each_sum(tile, [&](float& own, int, int j, int e) {
      if (column_of(column, j, e) >= columns()) own = minus_infinity();
    });
  }

  // Clears what dropout drops. The gain is left to the caller.
  template <int kAcross>
  DEVICE void drop(float (&tile)[1][kAcross][4], int column) const {
    if (kept)
      apply(tile, column, kept, problem.kept, [](float& own, bool k) { own = k ? own : 0; });
  }

  // Clears the gradient of each score that the mask replaced.
  template <int kAcross>
  DEVICE void clear_filled(float (&tile)[1][kAcross][4], int column) const {
    if (!fill) return;
    apply(tile, column, mask, problem.mask, [](float& own, float m) { own = m != 0 ? own : 0; });
  }

 private:
  // Places past the end repeat the last row or column.
  template <int kAcross, class Item, class Visit>
  DEVICE void apply(float (&tile)[1][kAcross][4], int column, const Item* data,
                    const Strides& strides, Visit visit) const {
    each_sum(tile, [&](float& own, int, int j, int e) {
      const i64 down = min(row_of(e), rows() - 1);
      const i64 across = min(column_of(column, j, e), columns() - 1);
      visit(own, data[down * (kTurned ? strides.column : strides.row) +
                      across * (kTurned ? strides.row : strides.column)]);
    });
  }
};

// The inputs of one head of one example, whose matrices lie at the offsets `at`. The warp owns the
// tokens from `row` on: queries, or with kTurned keys.
template <class T, bool kTurned>
struct Head {
  Corner<const T> queries, keys, values;
  ScoreSteps<kTurned> steps;

  template <class Offsets>
  DEVICE Head(const Attention& problem, const Inputs<T>& inputs, const Offsets& at, int row)
      : queries{inputs.q + at[kQ], problem.q, problem.queries, problem.width},
        keys{inputs.k + at[kK], problem.k, problem.keys, problem.width},
        values{inputs.v + at[kV], problem.v, problem.keys, problem.value_width},
        steps(problem, inputs, at, row) {}
};

// Combines the values of the four threads that share a row.
template <class Combine>
DEVICE float across_row(float value, Combine both) {
  value = both(value, __shfl_xor_sync(~0u, value, 1));
  return both(value, __shfl_xor_sync(~0u, value, 2));
}

DEVICE float row_total(float share) {
  return across_row(share, [](float a, float b) { return a + b; });
}

// The softmax of a thread's two rows, taken a tile at a time. Its powers are relative to the
// highest score so far, so what was summed earlier shrinks whenever that rises.
//
// A NaN is kept in the row's sum alone, and counts as zero elsewhere. So `zero_nan` costs nothing.
template <class Tiles>
struct RunningSoftmax {
  float peaks[2] = {minus_infinity(), minus_infinity()}, sums[2] = {}, shrink[2];

  // A row that has met only -∞ so far must not turn into NaN yet.
  DEVICE float level(int half) const { return peaks[half] == minus_infinity() ? 0 : peaks[half]; }

  // Turns scores into powers, and sets `shrink` to the factor for all earlier ones.
  DEVICE void add(typename Tiles::Scores& tile) {
    float highest[2] = {peaks[0], peaks[1]};
    each_sum(tile,
             [&](float own, int, int, int e) { highest[e / 2] = fmaxf(highest[e / 2], own); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = peaks[half];
      peaks[half] = across_row(highest[half], [](float a, float b) { return fmaxf(a, b); });
      shrink[half] = fmaxf(exponential(before - level(half)), 0);
      sums[half] *= shrink[half];
    }
    each_sum(tile, [&](float& own, int, int, int e) {
      const float power = exponential(own - level(e / 2));
      sums[e / 2] += power;
      own = fmaxf(power, 0);
    });
  }

  // Returns what turns a row's powers into its softmax.
  DEVICE float share(int half, bool zero_nan) const {
    const float total = row_total(sums[half]);
    return zero_nan && !(total > 0) ? 0 : 1 / total;
  }
};
