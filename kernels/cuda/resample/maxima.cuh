// A thread's search for the maxima of its windows, and the gradient of that.
#pragma once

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

// Finds the largest element of each window, after `key` has mapped each access. The first maximum
// wins, and a NaN beats any number. The winners go to `argmax`, unless it is null.
template <class Walk, class T, class Key>
DEVICE void find_maxima(typename Walk::Results& best, const Walk& walk, i64 x_line,
                        const unsigned* rows, const unsigned* columns, const T* x,
                        unsigned char* argmax, Key key) {
  unsigned numbers[Walk::kPlanes][Walk::kCount] = {};
#pragma unroll
  for (int i = 0; i < Walk::kPlanes * Walk::kCount; ++i) {
    best[i / Walk::kCount][i % Walk::kCount] = minus_infinity();
  }
  const auto load = [&](i64 at) { return Walk::Data::load(x + at); };
  walk.run(x_line, rows, columns, load,
           [&](int p, const auto& loaded, unsigned row, unsigned column) {
             const auto term = key(loaded);
#pragma unroll
             for (int i = 0; i < Walk::kCount; ++i) {
               const float value = term[i];
               const bool wins = !(value <= best[p][i]) & (best[p][i] == best[p][i]);
               best[p][i] = wins ? value : best[p][i];
               numbers[p][i] = wins ? row + column : numbers[p][i];
             }
           });
  if (!argmax) return;
  walk.for_each_result([&](int p, i64 at) {
    Argmax<Walk::kCount> packed = {};
#pragma unroll
    for (int i = 0; i < Walk::kCount; ++i) packed.fill(i, numbers[p][i]);
    *reinterpret_cast<Argmax<Walk::kCount>*>(argmax + at) = packed;
  });
}

// Adds the dY of each window that an input won to its sum. It takes the transposed tables of
// find_maxima, so the taps of an input are the windows that cover it.
template <class Walk, class T>
DEVICE void add_windows_won(typename Walk::Results& sums, const Walk& walk, i64 dy_line,
                            const unsigned* rows, const unsigned* columns, const T* dy,
                            const unsigned char* argmax) {
  struct Window {
    typename Walk::Data dy;
    Argmax<Walk::kCount> argmax;
  };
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
}
