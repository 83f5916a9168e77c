// The index arithmetic of convolution, in 32 bits: which source cell a pixel reads through a tap.
// geometry.py defines the terms.
#pragma once

#include "common.cuh"

// Mixed-radix digits of an index. The last varies fastest, and `rest` is what overflows the first.
struct Digits {
  unsigned rest, at[3];
};

DEVICE Digits digits_of(unsigned index, const Divisor& a, const Divisor& b, const Divisor& c) {
  const unsigned third = c.split(index), second = b.split(index), first = a.split(index);
  return {index, {first, second, third}};
}

// Splits blockIdx.x into four coordinates. Grids are 1-D, because their y and z end at 65,535.
DEVICE Digits block_digits(const Array<Divisor, 3>& grid) {
  return digits_of(blockIdx.x, grid[0], grid[1], grid[2]);
}

// What a pixel or a tap contributes to a position in the source. The two contributions are summed
// modulo 2^32, so a negative coordinate becomes a large one and fails the same bounds test.
struct Place {
  unsigned offset;  // In packs of 16 bytes.
  unsigned cell[3];
};

// Here `first_tap` and `tap_step` count the taps of the whole filter, not of one axis.
struct Phase {
  Divisor pixels, taps;
  unsigned origin, first_tap, first_target;
};

struct WindowAxis {
  unsigned source, target, stride, step, tap_step;
  Divisor period;
};

struct Window {
  Array<WindowAxis, 3> axes;
  Array<Phase, 3> phases;
  unsigned pitch;  // Packs from one cell of the source to the next.

  // Switches to phase `index`. The table lists the phases of each axis in turn, and is null if
  // there is only one phase.
  DEVICE void enter_phase(const unsigned* table, unsigned index) {
    if (!table) return;
    const Digits phase = digits_of(index, axes[0].period, axes[1].period, axes[2].period);
    const Phase* listed = reinterpret_cast<const Phase*>(table);
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      phases[a] = listed[phase.at[a]];
      listed += axes[a].period.value;
    }
  }

  DEVICE unsigned image_pixels() const {
    return phases[0].pixels.value * phases[1].pixels.value * phases[2].pixels.value;
  }
  DEVICE unsigned taps() const {
    return phases[0].taps.value * phases[1].taps.value * phases[2].taps.value;
  }

  DEVICE Place pixel(unsigned index) const {
    const Digits pixel = pixel_digits(index);
    Place place{pixel.rest};
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      place.cell[a] = pixel.at[a] * axes[a].stride + phases[a].origin;
      place.offset = place.offset * axes[a].source + place.cell[a];
    }
    place.offset *= pitch;
    return place;
  }

  DEVICE Place tap(unsigned index) const {
    const Digits tap = tap_digits(index);
    Place place{};
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      place.cell[a] = tap.at[a] * axes[a].step;
      place.offset = place.offset * axes[a].source + place.cell[a];
    }
    place.offset *= pitch;
    return place;
  }

  // Whether this pixel and tap read a cell of the source, and not the padding.
  DEVICE bool holds(const Place& pixel, const Place& tap) const {
    bool inside = true;
#pragma unroll
    for (int a = 0; a < 3; ++a) inside &= pixel.cell[a] + tap.cell[a] < axes[a].source;
    return inside;
  }

  // Tap `index` of this phase is tap first_tap() + taps_after_first(index) of the whole filter.
  DEVICE unsigned first_tap() const {
    return phases[0].first_tap + phases[1].first_tap + phases[2].first_tap;
  }
  DEVICE unsigned taps_after_first(unsigned index) const {
    const Digits tap = tap_digits(index);
    return tap.at[0] * axes[0].tap_step + tap.at[1] * axes[1].tap_step +
           tap.at[2] * axes[2].tap_step;
  }

  DEVICE i64 target_offset(unsigned index, i64 image_stride, i64 cell_stride) const {
    const Digits pixel = pixel_digits(index);
    unsigned cell = 0;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      cell = cell * axes[a].target + pixel.at[a] * axes[a].period.value + phases[a].first_target;
    }
    return pixel.rest * image_stride + cell * cell_stride;
  }

  DEVICE Digits pixel_digits(unsigned index) const {
    return digits_of(index, phases[0].pixels, phases[1].pixels, phases[2].pixels);
  }
  DEVICE Digits tap_digits(unsigned index) const {
    const unsigned third = phases[2].taps.split(index), second = phases[1].taps.split(index);
    return {0, {index, second, third}};
  }
};
