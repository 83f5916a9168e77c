#include "cpu/conv/winograd/tiled_filter.h"

namespace ortgrad::cpu::winograd {
namespace {

// With this size, one plane of a portion leaves room in L1.
constexpr int64_t kFilterFloats = 4096;
constexpr int64_t kMostChannels = 64;

}  // namespace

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
                        reversed_,
                        false};
    body(rows, staged, from_cell(matrices, depth.first, channels.first));
  }
}

void TiledFilter::transform_input(Transformer& transformer, const Piece& piece,
                                  const Matrices& to) const {
  for_each_portion(transformer, piece, to,
                   [&](const FilterRows& rows, const Staged& staged, const Matrices& matrices) {
                     rows.load(simd_, filter_, staged.data);
                     if (filter_.type != data_type_) {
                       const int64_t pitch = round_up(staged.channels, simd_.lanes);
                       simd_.round(staged.data, staged.items * contraction_.taps * pitch,
                                   data_type_);
                     }
                     transformer.transform_input(&Scheme::filter, staged, matrices);
                   });
}

void TiledFilter::transform_output(Transformer& transformer, const Matrices& from,
                                   const Piece& piece) const {
  for_each_portion(transformer, piece, from,
                   [&](const FilterRows& rows, const Staged& staged, const Matrices& matrices) {
                     transformer.transform_output(&Scheme::filter, matrices, staged);
                     rows.store(simd_, staged.data, slice(piece.slice));
                   });
}

void TiledFilter::list_prefetches(const Piece& piece, PrefetchList& prefetches) const {
  FilterRows(contraction_, {piece.group, piece.items, piece.channels}, 0)
      .for_each_run(slice(piece.slice),
                    [&](const MatrixView& run, int64_t) { prefetches.add(run); });
}

Tensor TiledFilter::slice(int64_t index) const {
  if (index == 0) return filter_;
  return {later_slices_ + (index - 1) * filter_.size(), filter_.type, filter_.shape};
}

}  // namespace ortgrad::cpu::winograd
