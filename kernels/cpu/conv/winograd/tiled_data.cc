#include "cpu/conv/winograd/tiled_data.h"

namespace ortgrad::cpu::winograd {
namespace {

constexpr int64_t kPlaneFloats = 4096;  // With this size, one plane of a strip leaves room in L1.
constexpr int64_t kWideChannels = 64;
constexpr int64_t kLeastTiles = 2;  // Strips may be this short in order to keep pixels whole.

}  // namespace

// What is transformed at once: adjacent tiles along the last axis, and some of their channels.
struct TiledData::Strip {
  Tile cells, inside;
  Channels channels;
  Staged staged;
  Matrices matrices;

  int64_t pitch() const { return staged.cell_steps[2]; }
  int64_t skipped(int axis) const { return inside.axes[axis].first - cells.axes[axis].first; }
};

// The pass along the outer axis, which reads or writes a channels-last tensor in place of a copy.
struct TiledData::OuterPass {
  const Transform& transform;
  Pass pass;
  TensorCells cells;
};

TiledData::TiledData(const Microkernels& simd, const Tiles& tiles, Operand operand,
                     const Tensor& tensor, int64_t channels, bool channels_last,
                     const Results* results)
    : simd_(simd),
      tiles_(tiles),
      operand_(operand),
      tensor_(tensor),
      images_(simd, tensor, channels_last),
      channels_(channels),
      channels_last_(channels_last),
      results_(results) {}

// Calls `body(cells, tiles, tiles before them)` for runs of neighbours along the last axis.
template <class Body>
void TiledData::for_each_row(Range items, int64_t most_tiles, Body body) const {
  const auto& [depths, rows, columns] = tiles_.axes;
  const int64_t depth_tiles = depths.tiles(), row_tiles = rows.tiles(),
                column_tiles = columns.tiles();
  for (int64_t done = 0, count; done < items.count; done += count) {
    Digits digits(items.first + done);
    const int64_t column = digits.next(column_tiles), row = digits.next(row_tiles);
    const int64_t depth = digits.next(depth_tiles);
    count = std::min({most_tiles, column_tiles - column, items.count - done});
    body(Tile{{digits.rest(), 1},
              {depths.cells(operand_, {depth, 1}), rows.cells(operand_, {row, 1}),
               columns.cells(operand_, {column, count})}},
         count, done);
  }
}

// Cuts a piece into strips, which are long in the direction in which the tensor is contiguous.
template <class Body>
void TiledData::for_each_strip(Transformer& transformer, const Piece& piece,
                               const Matrices& matrices, Body body) const {
  const TiledAxis& columns = tiles_.axes[2];
  const int64_t step = columns.step(operand_), tile_cells = tiles_.axes[1].scheme->points * step;
  const int64_t fitting =
      kPlaneFloats /
      (tile_cells * (channels_last_ ? std::min(columns.tiles(), kLeastTiles) : columns.tiles()));
  const Blocks portions = Blocks::balanced(
      piece.channels.count, std::max(channels_last_ ? kWideChannels : kLineFloats, fitting),
      kLineFloats);
  const int64_t most_tiles =
      Blocks::balanced(columns.tiles(), kPlaneFloats / (tile_cells * portions.size)).size;
  for_each_row(piece.items, most_tiles, [&](const Tile& cells, int64_t tiles, int64_t done) {
    const Tile inside = tiles_.clipped(operand_, cells);
    for (int64_t first = 0; first < portions.extent; first += portions.size) {
      const int64_t channels = std::min(portions.size, portions.extent - first);
      const int64_t pitch = (channels + simd_.lanes - 1) & -simd_.lanes;
      const int64_t row_floats = cells.axes[2].count * pitch;
      body(Strip{cells,
                 inside,
                 {piece.group * channels_ + piece.channels.first + first, 1, channels},
                 {transformer.stage(operand_, row_floats),
                  {cells.axes[1].count * row_floats, row_floats, pitch},
                  tiles,
                  step * pitch,
                  channels,
                  1,
                  row_floats,
                  false,
                  channels_last_ && channels == pitch && inside.pixels() > 0},
                 from_cell(matrices, done, first)});
    }
  });
}

TiledData::OuterPass TiledData::outer_pass(const Strip& strip) const {
  const int axis = tiles_.outer_axis();
  const auto strides = images_.strides().axes;
  const auto& steps = strip.staged.cell_steps;
  const auto& inside = strip.inside.axes;
  const int64_t first = (axis == 0 ? strip.skipped(1) * steps[1] : 0) + strip.skipped(2) * steps[2];
  const int64_t offset = images_.offset_of(strip.inside, strip.channels);
  return {tiles_.axes[axis].scheme->*operand_,
          {{nullptr, strides[axis], strides[1], strides[2]},
           {strip.staged.data + first, steps[axis], steps[1], steps[2]},
           axis == 0 ? inside[1].count : 1,
           inside[2].count,
           strip.channels.count},
          {tensor_.at(offset), tensor_.type, strip.skipped(axis),
           strip.skipped(axis) + inside[axis].count,
           results_ ? results_->epilogue_at(offset, strip.channels.first) : Epilogue{}}};
}

// Zeroes the points of the lines that lie in the padding, which the outer pass skips.
void TiledData::clear_padding(const Strip& strip) const {
  const int axis = tiles_.outer_axis();
  const int64_t rows = axis == 0 ? strip.cells.axes[1].count : 1;
  const int64_t first_row = axis == 0 ? strip.skipped(1) : 0;
  const int64_t end_row = axis == 0 ? first_row + strip.inside.axes[1].count : 1;
  const int64_t first = strip.skipped(2) * strip.pitch();
  const int64_t length = strip.inside.axes[2].count * strip.pitch();
  float* cleared = strip.staged.data;
  float* line = cleared;
  for (int64_t point = 0; point < tiles_.axes[axis].scheme->points; ++point) {
    for (int64_t row = 0; row < rows; ++row, line += strip.staged.run_length) {
      if (row < first_row || row >= end_row) continue;
      std::fill(cleared, line + first, 0.0f);
      cleared = line + first + length;
    }
  }
  std::fill(cleared, line, 0.0f);
}

void TiledData::transform_input(Transformer& transformer, const Piece& piece,
                                const Matrices& to) const {
  for_each_strip(transformer, piece, to, [&](const Strip& strip) {
    if (strip.staged.outer_transformed) {
      clear_padding(strip);
      const OuterPass outer = outer_pass(strip);
      outer.transform.transform_input_tensor(outer.pass, outer.cells);
    } else {
      Window& window = transformer.window();
      window.images = strip.cells.images;
      for (int axis = 0; axis < kSpatialAxes; ++axis) {
        const Range cells = strip.cells.axes[axis];
        window.axes[axis].runs.assign({{cells.first, 1, cells.count}});
        window.axes[axis].extent = cells.count;
      }
      images_.load_patch(window, strip.channels, strip.staged.data, strip.pitch());
    }
    transformer.transform_input(operand_, strip.staged, strip.matrices);
  });
}

void TiledData::transform_output(Transformer& transformer, const Matrices& from,
                                 const Piece& piece) const {
  for_each_strip(transformer, piece, from, [&](const Strip& strip) {
    transformer.transform_output(operand_, strip.matrices, strip.staged);
    if (strip.staged.outer_transformed) {
      const OuterPass outer = outer_pass(strip);
      return outer.transform.transform_output_tensor(outer.pass, outer.cells);
    }
    const auto& [depths, rows, columns] = strip.inside.axes;
    const auto& steps = strip.staged.cell_steps;
    // Whole rows are contiguous, so they are stored together, in longer vectors.
    const int64_t height = columns.count == strip.cells.axes[2].count ? rows.count : 1;
    for (int64_t depth = 0; depth < depths.count; ++depth) {
      for (int64_t row = 0; row < rows.count; row += height) {
        const Tile part{strip.cells.images,
                        {{{depths.first + depth, 1}, {rows.first + row, height}, columns}}};
        results_->store_tile(part, strip.channels,
                             strip.staged.data + depth * steps[0] + row * steps[1], strip.pitch());
      }
    }
  });
}

void TiledData::list_prefetches(const Piece& piece, PrefetchList& prefetches) const {
  const Channels channels{piece.group * channels_ + piece.channels.first, 1, piece.channels.count};
  const int64_t step = tiles_.axes[1].step(operand_);
  for_each_row(piece.items, piece.items.count, [&](Tile cells, int64_t, int64_t) {
    Range& rows = cells.axes[1];
    if (rows.first > 0) rows = {rows.end() - step, step};  // The tiles above have read the others.
    const Tile inside = tiles_.clipped(operand_, cells);
    if (inside.pixels() == 0) return;
    images_.for_each_line(inside, channels, [&](MatrixView line, int64_t offset, int64_t) {
      prefetches.add(line);
      line.data = results_ ? const_cast<void*>(results_->epilogue_at(offset, 0).residual) : nullptr;
      if (line.data) prefetches.add(line);
    });
  });
}

}  // namespace ortgrad::cpu::winograd
