#include "cpu/winograd/factors.h"

namespace ortgrad::cpu::winograd {
namespace {

constexpr int64_t kPlaneFloats = 5120;  // One plane of a portion leaves room in the L1 cache.
constexpr int64_t kFilterFloats = 4096;
constexpr int64_t kLineFloats = 16;
constexpr int64_t kMostChannels = 64;

Matrices from_cell(const Matrices& matrices, int64_t row, int64_t column) {
  return {matrices.data + row * matrices.pitch + column, matrices.point_step, matrices.pitch};
}

}  // namespace

// Neighbouring tiles along the last axis, and some of their channels.
struct TiledData::Strip {
  Tile cells;
  Channels channels;
  Staged staged;
  Matrices matrices;

  int64_t pitch() const { return staged.cell_steps[2]; }
};

// A strip is long in the direction in which the tensor is contiguous.
TiledData::TiledData(const Microkernels& simd, const Tiles& tiles, Factor factor, int64_t channels,
                     bool channels_last)
    : simd_(simd),
      tiles_(tiles),
      factor_(factor),
      channels_(channels),
      most_channels_(channels_last ? kMostChannels : kLineFloats) {}

template <class Body>
void TiledData::for_each_strip(Transformer& transformer, const Piece& piece,
                               const Matrices& matrices, Body body) const {
  const auto& [depths, rows, columns] = tiles_.axes;
  const Blocks portions = Blocks::balanced(piece.channels.count, most_channels_, simd_.lanes);
  const int64_t tile_floats = rows.scheme->points * columns.step(factor_) * portions.size;
  const int64_t most_tiles = std::max<int64_t>(1, kPlaneFloats / tile_floats);
  for (int64_t done = 0, count; done < piece.items.count; done += count) {
    Digits digits(piece.items.first + done);
    const int64_t column = digits.next(columns.tiles()), row = digits.next(rows.tiles());
    const int64_t depth = digits.next(depths.tiles());
    count = std::min({most_tiles, columns.tiles() - column, piece.items.count - done});
    const Tile cells{{digits.rest(), 1},
                     {depths.cells(factor_, {depth, 1}), rows.cells(factor_, {row, 1}),
                      columns.cells(factor_, {column, count})}};
    for (int64_t first = 0; first < portions.extent; first += portions.size) {
      const int64_t channels = std::min(portions.size, portions.extent - first);
      const int64_t pitch = round_up(channels, simd_.lanes);
      const int64_t row_floats = cells.axes[2].count * pitch;
      body(Strip{cells,
                 {piece.group * channels_ + piece.channels.first + first, 1, channels},
                 {transformer.stage(factor_, row_floats),
                  {cells.axes[1].count * row_floats, row_floats, pitch},
                  count,
                  columns.step(factor_) * pitch,
                  channels,
                  1,
                  row_floats,
                  false},
                 from_cell(matrices, done, first)});
    }
  }
}

void TiledData::spread(Transformer& transformer, const Images& from, const Piece& piece,
                       const Matrices& to) const {
  Window& window = transformer.window();
  for_each_strip(transformer, piece, to, [&](const Strip& strip) {
    window.images = strip.cells.images;
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      const Range cells = strip.cells.axes[axis];
      window.axes[axis].runs.assign({{cells.first, 1, cells.count}});
      window.axes[axis].extent = cells.count;
    }
    from.load_patch(window, strip.channels, strip.staged.data, strip.pitch());
    transformer.spread(factor_, strip.staged, strip.matrices);
  });
}

void TiledData::gather(Transformer& transformer, const Matrices& from, const Piece& piece,
                       const Results& to) const {
  for_each_strip(transformer, piece, from, [&](const Strip& strip) {
    transformer.gather(factor_, strip.matrices, strip.staged);
    const auto& cells = strip.cells.axes;
    const auto inside = [&](int axis) {
      return std::min(cells[axis].count, tiles_.axes[axis].correlation.results - cells[axis].first);
    };
    const auto& steps = strip.staged.cell_steps;
    for (int64_t depth = 0; depth < inside(0); ++depth) {
      for (int64_t row = 0; row < inside(1); ++row) {
        const Tile line{strip.cells.images,
                        {{{cells[0].first + depth, 1},
                          {cells[1].first + row, 1},
                          {cells[2].first, inside(2)}}}};
        to.store_tile(line, strip.channels, strip.staged.data + depth * steps[0] + row * steps[1],
                      strip.pitch());
      }
    }
  });
}

template <class Body>
void TiledFilter::for_each_portion(Transformer& transformer, const Piece& piece,
                                   const Matrices& matrices, Body body) const {
  const auto taps = [&](int axis) { return tiles_.axes[axis].scheme->filter.cells; };
  const Blocks columns = Blocks::balanced(piece.channels.count, kMostChannels, simd_.lanes);
  const int64_t item_floats = tiles_.axes[1].scheme->points * taps(2) * columns.size;
  const Blocks items =
      Blocks::balanced(piece.items.count, kFilterFloats / item_floats, simd_.lanes);
  for (int64_t portion = 0; portion < columns.count() * items.count(); ++portion) {
    Digits digits(portion);
    const Range depth = digits.next(items), channels = digits.next(columns);
    const int64_t pitch = round_up(channels.count, simd_.lanes);
    const FilterRows rows(contraction_,
                          {piece.group,
                           {piece.items.first + depth.first, depth.count},
                           {piece.channels.first + channels.first, channels.count}},
                          pitch);
    const int64_t tap_step = rows.tap_step(), run_length = taps(2) * tap_step;
    const int64_t runs = rows.channel_step() > tap_step ? depth.count : 1;
    const Staged staged{transformer.stage(&Scheme::filter, runs * run_length),
                        {taps(1) * run_length, run_length, tap_step},
                        depth.count,
                        rows.channel_step(),
                        channels.count,
                        runs,
                        run_length,
                        reversed_};
    body(rows, staged, from_cell(matrices, depth.first, channels.first));
  }
}

void TiledFilter::spread(Transformer& transformer, const Tensor& from, DType data_type,
                         const Piece& piece, const Matrices& to) const {
  for_each_portion(transformer, piece, to,
                   [&](const FilterRows& rows, const Staged& staged, const Matrices& matrices) {
                     rows.load(simd_, from, staged.data);
                     if (from.type != data_type) {
                       const int64_t pitch = round_up(staged.channels, simd_.lanes);
                       simd_.round(staged.data, staged.items * contraction_.taps * pitch,
                                   data_type);
                     }
                     transformer.spread(&Scheme::filter, staged, matrices);
                   });
}

void TiledFilter::gather(Transformer& transformer, const Matrices& from, const Piece& piece,
                         const Tensor& to) const {
  for_each_portion(transformer, piece, from,
                   [&](const FilterRows& rows, const Staged& staged, const Matrices& matrices) {
                     transformer.gather(&Scheme::filter, matrices, staged);
                     rows.store(simd_, staged.data, to);
                   });
}

}  // namespace ortgrad::cpu::winograd
