#include "cpu/conv/window.h"

#include <limits>

namespace ortgrad::cpu {
namespace {

void append(Run& run, int64_t value) {
  if (run.count == 0) run.first = value;
  if (run.count == 1) run.step = value - run.first;
  ++run.count;
}

}  // namespace

void AxisWindow::cover(const ConvAxis& axis, Direction direction, bool flip_filter, Range results,
                       bool staged) {
  list_phases(axis, direction, results);
  lay_out_patch(staged);
  if (!flip_filter) return;
  for (Phase& phase : phases) {
    phase.taps = {axis.kernel - 1 - phase.taps.first, -phase.taps.step, phase.taps.count};
  }
}

// A phase ends where a tap enters or leaves the source.
void AxisWindow::list_phases(const ConvAxis& axis, Direction direction, Range results) {
  const bool forward = direction == Direction::kForward;
  const int64_t size = forward ? axis.input : axis.output, step = forward ? 1 : axis.stride;
  cell_step = forward ? axis.stride : 1;
  phases.clear();
  for (int64_t remainder = 0; remainder < std::min(step, results.count); ++remainder) {
    for (int64_t first = remainder; first < results.count;
         first += phases.back().results.count * step) {
      Phase phase{{first, step, ceil_div(results.count - first, step)}, {}, {}};
      int64_t& count = phase.results.count;
      const int64_t result = results.first + first;
      for (int64_t tap = 0; tap < axis.kernel; ++tap) {
        const int64_t shift = tap * axis.dilation - axis.pad;
        if (!forward && (result - shift) % axis.stride != 0) continue;
        const int64_t cell =
            forward ? result * axis.stride + shift : (result - shift) / axis.stride;
        if (cell >= size) continue;
        count = std::min(count, ceil_div((cell < 0 ? 0 : size) - cell, cell_step));
        if (cell < 0) continue;
        append(phase.taps, tap);
        append(phase.cells, cell);
      }
      phases.push_back(phase);
    }
  }
}

// The patch is one stretch of the source that all taps share or, where a wide stride or dilation
// would leave that mostly unread, a run for each tap.
void AxisWindow::lay_out_patch(bool staged) {
  int64_t lowest = std::numeric_limits<int64_t>::max(), highest = -1, read = 0;
  for (const auto& [results, taps, cells] : phases) {
    if (cells.count == 0) continue;
    const int64_t last = cells.first + (cells.count - 1) * cells.step;
    lowest = std::min({lowest, cells.first, last});
    highest = std::max(highest, std::max(cells.first, last) + (results.count - 1) * cell_step);
    read += results.count * cells.count;
  }

  runs.clear();
  if (read > 0 && highest - lowest < read) {
    extent = highest - lowest + 1;
    runs.push_back({lowest, 1, extent});
    for (Phase& phase : phases) phase.cells.first -= staged ? lowest : 0;
    return;
  }
  extent = 0;
  for (auto& [results, taps, cells] : phases) {
    for (int64_t i = 0; i < cells.count; ++i) {
      runs.push_back({cells.first + i * cells.step, cell_step, results.count});
    }
    if (staged) cells = {extent, results.count, cells.count};
    extent += results.count * cells.count;
  }
  if (staged) cell_step = 1;
}

void Window::cover(const ConvProblem& problem, Direction direction, const Tile& tile, bool staged) {
  images = tile.images;
  for (int i = 0; i < kSpatialAxes; ++i) {
    axes[i].cover(problem.axes[i], direction, problem.flip_filter, tile.axes[i], staged);
  }
}

int64_t patch_extent(const ConvAxis& axis, Direction direction, int64_t results) {
  if (direction == Direction::kForward) {
    return std::min(
        {(results - 1) * axis.stride + axis.reach(), results * axis.kernel, axis.input});
  }
  return std::min({ceil_div(results - 1 + axis.reach(), axis.stride),
                   ceil_div(results, axis.stride) * axis.kernel, axis.output});
}

}  // namespace ortgrad::cpu
