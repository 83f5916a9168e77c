// One thread's share of a row of a matrix. A team of adjacent threads works on each row.
//
// A kernel is written once, as passes over "places". With a HeldRow the places are registers, so
// the row is read only once. With a LongRow they are columns, which each pass reads again.
#pragma once

#include "streaming.cuh"

struct Rows {
  i64 count, width;
  unsigned team_bits;  // A team has 2^team_bits threads, and a block has kThreads.

  DEVICE unsigned members() const { return 1u << team_bits; }
  DEVICE unsigned member() const { return threadIdx.x & (members() - 1); }
  DEVICE unsigned teams() const { return kThreads >> team_bits; }
  DEVICE unsigned team() const { return threadIdx.x >> team_bits; }

  // Gives each member of a team the same total of their values. The whole block must call it.
  template <class Combine>
  DEVICE float combine(float value, Combine both) const {
#pragma unroll
    for (unsigned flip = 1; flip < 32; flip *= 2) {
      if (flip < members()) value = both(value, __shfl_xor_sync(~0u, value, flip));
    }
    if (members() <= 32) return value;
    float* of_warp = reinterpret_cast<float*>(ptx::shared_memory());
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    const unsigned warps = members() / 32, first = team() * warps;
    value = of_warp[first];
#pragma unroll 1
    for (unsigned warp = 1; warp < warps; ++warp) value = both(value, of_warp[first + warp]);
    __syncthreads();
    return value;
  }
};

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

// Holds kTurns packs of kSize elements. A team's packs of one turn are adjacent.
template <int kSize, int kTurns>
class HeldRow {
 public:
  static constexpr int kPlaces = kSize * kTurns;
  using Values = Array<float, kPlaces>;

  // A row past the last one is empty.
  DEVICE HeldRow(const Rows& rows, i64 row)
      : rows(rows), start_(row * rows.width), packs_(row < rows.count ? rows.width / kSize : 0) {}

  // Elements stay as they were loaded, which for 16-bit ones takes half the registers.
  template <class T>
  struct Loaded {
    static constexpr int kPart = kSize == 1 ? 1 : kWidth<T>;
    using Part = typename Choice<kSize == 1, T, Vector<T>>::Type;
    Part parts[kPlaces / kPart];

    DEVICE float operator[](int at) const {
      if constexpr (kSize == 1) {
        return widen(parts[at]);
      } else {
        return parts[at / kPart][at % kPart];
      }
    }
  };

  template <class T>
  DEVICE Loaded<T> load(const T* matrix) const {
    return load_vector(matrix + start_);
  }

  // Loads a vector that all rows share.
  template <class T>
  DEVICE Loaded<T> load_vector(const T* vector) const {
    constexpr int kParts = kSize / Loaded<T>::kPart;
    const auto* parts = reinterpret_cast<const typename Loaded<T>::Part*>(vector);
    Loaded<T> loaded = {};
#pragma unroll
    for (int i = 0; i < kTurns * kParts; ++i) {
      if (has(i / kParts)) loaded.parts[i] = parts[pack(i / kParts) * kParts + i % kParts];
    }
    return loaded;
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll
    for (int at = 0; at < kPlaces; ++at) {
      if (has(at / kSize)) visit(at);
    }
  }

  // Returns a function like `value` that computes each place only once.
  template <class Value>
  DEVICE auto map(Value value) const {
    Values values;
#pragma unroll
    for (int at = 0; at < kPlaces; ++at) values[at] = value(at);
    return [values](int at) { return values[at]; };
  }

  template <class T, class Value>
  DEVICE void store(T* matrix, Value value) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!has(turn)) continue;
      float values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = value(turn * kSize + i);
      if constexpr (kSize == 1) {
        matrix[start_ + pack(turn)] = narrow<T>(values[0]);
      } else {
        store_vector(matrix, start_ + pack(turn) * kSize, Vector<T>::rounded(values));
      }
    }
  }

  // Sums each column over the rows that a block takes.
  struct ColumnSums {
    Values sums;

    DEVICE ColumnSums(const Rows&, float*) {
#pragma unroll
      for (int at = 0; at < kPlaces; ++at) sums[at] = 0;
    }
    DEVICE float& operator[](int at) { return sums[at]; }

    // Adds up the teams' sums in order, through shared memory.
    DEVICE void finish(const Rows& rows, float* totals) const {
      const HeldRow row(rows, 0);
      const unsigned width = rows.width;
      float* of_team = reinterpret_cast<float*>(ptx::shared_memory());
      row.each([&](int at) {
        of_team[rows.team() * width + row.pack(at / kSize) * kSize + at % kSize] = sums[at];
      });
      __syncthreads();
#pragma unroll 1
      for (unsigned column = threadIdx.x; column < width; column += kThreads) {
        float total = 0;
        for (unsigned team = 0; team < rows.teams(); ++team)
          total += of_team[team * width + column];
        totals[column] = total;
      }
      __syncthreads();
    }
  };

  const Rows& rows;

 private:
  DEVICE unsigned pack(int turn) const { return rows.member() + (turn << rows.team_bits); }
  DEVICE bool has(int turn) const { return pack(turn) < packs_; }

  const i64 start_;
  const unsigned packs_;
};

// A row that is too long for a block's registers. Its team is the whole block.
class LongRow {
 public:
  template <class T>
  struct Values {
    const T* data;
    DEVICE float operator[](i64 at) const { return widen(data[at]); }
  };

  DEVICE LongRow(const Rows& rows, i64 row) : rows(rows), start_(row * rows.width) {}

  template <class T>
  DEVICE Values<T> load(const T* matrix) const {
    return {matrix + start_};
  }
  template <class T>
  DEVICE Values<T> load_vector(const T* vector) const {
    return {vector};
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll 4
    for (i64 at = threadIdx.x; at < rows.width; at += kThreads) visit(at);
  }

  template <class Value>
  DEVICE auto map(Value value) const {
    return value;
  }

  template <class T, class Value>
  DEVICE void store(T* matrix, Value value) const {
    each([&](i64 at) { matrix[start_ + at] = narrow<T>(value(at)); });
  }

  // The sums are kept where they end up, and each has one writer.
  struct ColumnSums {
    float* sums;

    DEVICE ColumnSums(const Rows& rows, float* totals) : sums(totals) {
      LongRow(rows, 0).each([&](i64 at) { sums[at] = 0; });
    }
    DEVICE float& operator[](i64 at) { return sums[at]; }
    DEVICE void finish(const Rows&, float*) const {}
  };

  const Rows& rows;

 private:
  const i64 start_;
};

template <class Row, class Term>
DEVICE float sum_of(const Row& row, Term term) {
  float sum = 0;
  row.each([&](auto at) { sum += term(at); });
  return row.rows.combine(sum, [](float a, float b) { return a + b; });
}

template <class Row, class Term>
DEVICE float mean_of(const Row& row, Term term) {
  return sum_of(row, term) / static_cast<float>(row.rows.width);
}

// Returns the largest term that is not NaN.
template <class Row, class Term>
DEVICE float maximum_of(const Row& row, Term term) {
  float most = minus_infinity();
  row.each([&](auto at) { most = fmaxf(most, term(at)); });
  return row.rows.combine(most, [](float a, float b) { return fmaxf(a, b); });
}
