// The sums that are kept for a channel, and how threads and blocks merge them in a fixed order.
#pragma once

#include "clamp.cuh"
#include "streaming.cuh"

// Returns dy where the clamp that produced y let its input through, and zero elsewhere.
template <class T>
DEVICE Vector<T> apply_activation_mask(Vector<T> dy, const Vector<T>& y, Clamp clamp) {
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) {
    if (!clamp.passes(y[i])) dy.clear(i);
  }
  return dy;
}

// One element to be summed. `counts` is false for an element outside the channel.
struct Sample {
  float x, dy;
  bool counts;
};

// A channel's two sums in float64, which is used once only a few partial sums are left.
struct alignas(16) Totals {
  double first, second;

  DEVICE void merge(const Totals& other) {
    first += other.first;
    second += other.second;
  }
};

// The sums of x - center and of its square. The center follows the mean, so neither a large mean
// nor an outlier cancels the variance, and `sum` keeps the digits of the mean that float32 lacks.
struct alignas(16) Moments {
  static constexpr bool kReadsDy = false;
  float count, center, sum, squares;

  template <int kCount>
  DEVICE void add(const Sample (&samples)[kCount]) {
    float added = 0, total = 0;
#pragma unroll
    for (const Sample& sample : samples) {
      added += sample.counts ? 1.f : 0.f;
      total += sample.counts ? sample.x : -0.f;
    }
    move_to(center_with(added, total - added * center));
    count += added;
#pragma unroll
    for (const Sample& sample : samples) {
      const float deviation = sample.counts ? sample.x - center : 0;
      sum += deviation;
      squares = fmaf(deviation, deviation, squares);
    }
  }

  DEVICE void merge(Moments other) {
    move_to(center_with(other.count, other.count * (other.center - center) + other.sum));
    other.move_to(center);
    count += other.count;
    sum += other.sum;
    squares += other.squares;
  }

  DEVICE Totals around(float origin) const {
    const double step = static_cast<double>(center) - origin, moved = sum + count * step;
    return {moved, squares + step * (sum + moved)};
  }

 private:
  // Returns a center near the mean after `added` more values, whose deviations sum to `excess`. Any
  // center gives correct sums, so a one-instruction reciprocal is enough. The center must stay
  // finite, or an Inf in the data would become NaN.
  DEVICE float center_with(float added, float excess) const {
    const float root = rsqrtf(count + added), mean = fmaf((sum + excess) * root, root, center);
    return isfinite(mean) ? mean : center;
  }

  DEVICE void move_to(float target) {
    const float step = target - center, moved = fmaf(-count, step, sum);
    squares = fmaf(-step, sum + moved, squares);
    sum = moved;
    center = target;
  }
};

// The sums of dy and of dy * x, where the caller has already subtracted the mean from x.
struct alignas(8) GradientSums {
  static constexpr bool kReadsDy = true;
  float sum, products;

  template <int kCount>
  DEVICE void add(const Sample (&samples)[kCount]) {
#pragma unroll
    for (const Sample& sample : samples) {
      if (!sample.counts) continue;
      sum += sample.dy;
      products = fmaf(sample.dy, sample.x, products);
    }
  }

  DEVICE void merge(const GradientSums& other) {
    sum += other.sum;
    products += other.products;
  }

  // These sums are already relative to the mean, so the origin is ignored.
  DEVICE Totals around(float) const { return {sum, products}; }
};

// Adds the elements of one vector, all of one channel.
template <class Sums, class T>
DEVICE void add_vector(Sums& sums, const Vector<T>& x, const Vector<T>& dy, float mean,
                       unsigned mask) {
  Sample samples[kWidth<T>];
#pragma unroll
  for (int i = 0; i < kWidth<T>; ++i) samples[i] = {x[i] - mean, dy[i], (mask >> i & 1) != 0};
  sums.add(samples);
}

// Treats the block as rows of `lanes` threads, and merges all rows into the first by a tree
// reduction. It needs kCount Sums of shared memory for each thread. No slot is written twice, so
// one barrier for each level is enough.
template <class Sums, int kCount>
DEVICE void merge_rows(Sums (&sums)[kCount], unsigned lanes) {
  Sums* mine = reinterpret_cast<Sums*>(ptx::shared_memory()) + threadIdx.x;
  for (unsigned rows = blockDim.x / lanes; rows > 1; rows = (rows + 1) / 2) {
    const unsigned active = rows * lanes, kept = (rows + 1) / 2 * lanes;
    if (threadIdx.x >= kept && threadIdx.x < active) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) mine[i * blockDim.x] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x + kept < active) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Sums other = mine[i * blockDim.x + kept];
        sums[i].merge(other);
      }
    }
  }
}

// Merges the sums of all the block's threads. Only thread 0 receives the result.
template <class Sums>
DEVICE Sums merge_block(const Sums& mine) {
  Sums sums[] = {mine};
  merge_rows(sums, 1);
  return sums[0];
}

// Merges the partial sums of this block's channel. Only thread 0 receives the result.
template <class Sums>
DEVICE Totals merge_parts(const float* partials, i64 parts, float origin = 0) {
  Totals totals = {};
#pragma unroll 4
  for (i64 part = threadIdx.x; part < parts; part += blockDim.x) {
    const Sums sums = reinterpret_cast<const Sums*>(partials)[blockIdx.x * parts + part];
    totals.merge(sums.around(origin));
  }
  return merge_block(totals);
}
