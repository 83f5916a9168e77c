// A resampled tensor is seen as [planes, rows, columns, cell]. The leading and the trailing axes
// that are merely copied make the planes and the cell, and the last other axis makes the columns.
#pragma once

#include "streaming.cuh"

struct Place {
  i64 plane, row, column, within_cell;
};

// The shape of a plane of the tensor that a kernel writes. The cell is counted in accesses.
struct PlaneShape {
  WideDivisor rows, columns, cell;

  DEVICE Place find(i64 position) const {
    const i64 within_cell = cell.split(position);
    const i64 column = columns.split(position);
    const i64 row = rows.split(position);
    return {position, row, column, within_cell};
  }

  DEVICE void advance(Place& place) const {
    if (++place.within_cell < cell.value) return;
    place.within_cell = 0;
    if (++place.column < columns.value) return;
    place.column = 0;
    if (++place.row < rows.value) return;
    place.row = 0;
    ++place.plane;
  }
};

// The sizes of one resampling pass. X is whichever tensor the kernel reads, and Y the one it
// writes.
struct Resampling {
  PlaneShape shape;
  i64 planes, x_plane, y_plane;  // x_plane and y_plane are the elements in a plane.
};
