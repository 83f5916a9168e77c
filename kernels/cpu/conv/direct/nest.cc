#include "cpu/conv/direct/nest.h"

#include <utility>

namespace ortgrad::cpu {
namespace {

constexpr int64_t kLongLoop = 12;  // A loop of this length repays the cost of starting a segment.

int64_t size_of(const Nest& nest) {
  int64_t size = 1;
  for (const Nest::Loop& loop : nest.loops) size *= loop.count;
  return size;
}

// Joins loops that continue each other, and makes sure that the innermost is a long one.
void lengthen_inner_loop(Nest& nest) {
  auto& loops = nest.loops;
  Nest::Loop* inner = &loops.back();
  for (auto outer = loops.rbegin() + 1; outer != loops.rend(); ++outer) {
    if (outer->count == 1) continue;
    if (outer->source == inner->count * inner->source &&
        outer->other == inner->count * inner->other) {
      inner->count *= std::exchange(outer->count, 1);
    } else {
      inner = &*outer;
    }
  }
  inner = &loops.back();
  for (auto outer = loops.rbegin() + 1; outer != loops.rend() && inner->count < kLongLoop;
       ++outer) {
    if (outer->count > inner->count) inner = &*outer;
  }
  std::swap(*inner, loops.back());
}

// Calls `body(source, other)` at each start of the innermost loop.
template <class Body>
void for_each_start(const Nest& nest, Body body) {
  const auto& [x, y, z, inner] = nest.loops;
  for (int64_t i = 0; i < x.count; ++i) {
    for (int64_t j = 0; j < y.count; ++j) {
      for (int64_t k = 0; k < z.count; ++k) {
        body(nest.source + i * x.source + j * y.source + k * z.source,
             nest.other + i * x.other + j * y.other + k * z.other);
      }
    }
  }
}

}  // namespace

Nest pixels_of(const Window& window, const Phases& phases, const Strides& source,
               const Strides& tile) {
  Nest nest;
  nest.loops[0] = {window.images.count, source.image, tile.image};
  for (int i = 0; i < kSpatialAxes; ++i) {
    const Run& results = phases[i]->results;
    nest.other += results.first * tile.axes[i];
    // A stride that is never taken may be too large to multiply.
    nest.loops[i + 1] = results.count == 1
                            ? Nest::Loop{1, 0, 0}
                            : Nest::Loop{results.count, window.axes[i].cell_step * source.axes[i],
                                         results.step * tile.axes[i]};
  }
  return nest;
}

Nest taps_of(const ConvProblem& problem, const Phases& phases, const Strides& source,
             int64_t tap_step, Nest::Loop channels) {
  Nest nest;
  nest.loops.back() = channels;
  for (int i = kSpatialAxes - 1; i >= 0; tap_step *= problem.axes[i--].kernel) {
    const auto& [results, taps, cells] = *phases[i];
    nest.source += cells.first * source.axes[i];
    nest.other += taps.first * tap_step;
    nest.loops[i] = {taps.count, cells.step * source.axes[i], taps.step * tap_step};
  }
  return nest;
}

void IgemmList::clear() {
  entries_.clear();
  segments_.clear();
  row_count_ = 0;
}

void IgemmList::add(const Nest& rows, const Nest& steps) {
  if (size_of(rows) == 0) return;
  Nest nest = steps;
  lengthen_inner_loop(nest);
  const Nest::Loop inner = nest.loops.back();
  const Blocks pieces = Blocks::balanced(inner.count, segment_steps_);
  const int64_t first = segments_.size();
  for_each_start(nest, [&](int64_t a, int64_t b) {
    for (int64_t at = 0; at < inner.count; at += pieces.size) {
      segments_.push_back(
          {a + at * inner.source, b + at * inner.other, std::min(pieces.size, inner.count - at)});
    }
  });
  const Range segments{first, static_cast<int64_t>(segments_.size()) - first};
  entries_.push_back({add_rows(rows), segments, inner.source, inner.other});
}

Range IgemmList::add_rows(const Nest& nest) {
  const Range rows{row_count_, size_of(nest)};
  row_count_ = rows.end();
  if (static_cast<int64_t>(a_rows_.size()) < row_count_) {
    a_rows_.resize(row_count_);
    c_rows_.resize(row_count_);
  }
  const Nest::Loop inner = nest.loops.back();
  int64_t *a_row = &a_rows_[rows.first], *c_row = &c_rows_[rows.first];
  for_each_start(nest, [&](int64_t a, int64_t c) {
    for (int64_t i = 0; i < inner.count; ++i, a += inner.source, c += inner.other) {
      *a_row++ = a;
      *c_row++ = c;
    }
  });
  return rows;
}

int64_t IgemmList::segments_walked(const Microkernels& simd, int64_t columns, bool per_lane) const {
  const int64_t rows = per_lane ? kDepthwiseMr : 2 * columns <= simd.nr ? kNarrowMr : simd.mr;
  int64_t total = 0;
  for (const Entry& entry : entries_) {
    total += ceil_div(entry.rows.count, rows) * entry.segments.count;
  }
  return total * ceil_div(columns, simd.nr);
}

}  // namespace ortgrad::cpu
