// Describes Pad as strided copies and fills, one for each region of the output.
#include <algorithm>

#include "problem/error.h"
#include "problem/movement.h"

namespace ortgrad {
namespace {

// Adjacent positions along one axis of the output, which read the input with a constant step.
struct Run {
  int64_t length, first, step;
  bool fills;
};

// Returns the run that starts at `place` and stops by `end`. Both are relative to the first of the
// `size` input cells that are kept.
Run run_at(int64_t place, int64_t end, int64_t size, PadMode mode) {
  if (0 <= place && place < size) return {std::min(size, end) - place, place, 1, false};
  const int64_t left = (place < 0 ? std::min<int64_t>(end, 0) : end) - place;
  if (mode == PadMode::kConstant) return {left, 0, 0, true};
  require(size > 0, "an empty axis can be padded only with a constant");
  if (mode == PadMode::kEdge || size == 1) return {left, place < 0 ? 0 : size - 1, 0, false};
  const int64_t period = mode == PadMode::kWrap ? size : 2 * size - 2;
  const int64_t phase = (place % period + period) % period;
  if (mode == PadMode::kWrap || phase < size - 1) {
    return {std::min(left, size - phase), phase, 1, false};
  }
  return {std::min(left, period - phase + 1), period - phase, -1, false};
}

// Splits one axis of the output into runs. A negative pad first cuts cells off the input.
std::vector<Run> runs_along(int64_t size, int64_t before, int64_t after, PadMode mode) {
  const int64_t cut = std::max<int64_t>(-before, 0);
  const int64_t kept = std::max<int64_t>(size - cut + std::min<int64_t>(after, 0), 0);
  std::vector<Run> runs;
  for (int64_t place = -before - cut, end = size + after - cut; place < end;) {
    runs.push_back(run_at(place, end, kept, mode));
    runs.back().first += cut;
    place += runs.back().length;
  }
  return runs;
}

// Adds a move for each combination of runs along the axes from `axis` on. A fill covers the
// remaining axes whole.
void add_moves(const std::vector<std::vector<Run>>& runs, size_t axis, const Move& outer,
               std::vector<Move>& moves) {
  if (axis == runs.size() || outer.input == kFill) return moves.push_back(outer);
  int64_t written = 0;
  for (const Run& run : runs[axis]) {
    Move move = outer;
    if (run.fills) move.input = kFill;
    move.shape[axis] = run.length;
    move.from.offset += run.first * move.from.strides[axis];
    move.from.strides[axis] *= run.step;
    move.to.offset += written * move.to.strides[axis];
    written += run.length;
    add_moves(runs, axis + 1, move, moves);
  }
}

}  // namespace

Movement pad(const Shape& x, const Shape& pads, const Shape& axes, PadMode mode) {
  const std::vector<size_t> places = checked_axes(axes, x.size(), x.size());
  require(pads.size() == 2 * places.size(), "pads ", pads, " does not fit ", places.size(),
          " axes");
  for (int64_t each : pads) {
    require(-kMaxElements <= each && each <= kMaxElements, "pads ", pads, " is too large");
  }
  Shape y = x, before(x.size()), after(x.size());
  for (size_t i = 0; i < places.size(); ++i) {
    y[places[i]] += (before[places[i]] = pads[i]) + (after[places[i]] = pads[places.size() + i]);
  }
  check_shape("the output's shape", y);
  Movement movement{{y}, {}};
  if (element_count(y) == 0) return movement;
  std::vector<std::vector<Run>> runs;
  for (size_t axis = 0; axis < x.size(); ++axis) {
    runs.push_back(runs_along(x[axis], before[axis], after[axis], mode));
  }
  add_moves(runs, 0, {0, 0, y, dense_view(x), dense_view(y)}, movement.moves);
  return movement;
}

}  // namespace ortgrad
