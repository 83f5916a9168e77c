#include "cpu/winograd/products.h"

namespace ortgrad::cpu::winograd {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr int64_t kDensePitch = 64;        // A run of wider rows would crowd a few cache sets.
constexpr int64_t kSharingFloats = 32768;  // What one task spreads of a shared factor.

// The blocks of one factor.
class SpreadFactor {
 public:
  SpreadFactor(Runtime& runtime, const Tiles& tiles, const Spread& spread, Blocks items,
               Blocks channels)
      : spread_(spread),
        items_(items),
        channels_(channels),
        layout_(runtime.simd(), tiles.points(), items.size, channels.size),
        memory_(runtime) {}

  void share(Runtime& runtime, const Tiles& tiles, int64_t groups) {
    const int64_t blocks = groups * items_.count() * channels_.count();
    shared_ = memory_.reserve(blocks * layout_.floats);
    const Blocks portions = Blocks::balanced(
        items_.size, kSharingFloats / (tiles.points() * layout_.pitch), runtime.simd().lanes);
    runtime.run_workers(blocks * portions.count(), [&](TaskQueue& queue) {
      Transformer transformer(runtime, tiles);
      for (int64_t task; queue.take(task);) {
        const int64_t block = task / portions.count();
        const Range portion = portions[task % portions.count()];
        Piece piece = piece_of(block);
        piece.items = {piece.items.first + portion.first,
                       std::min(portion.count, piece.items.count - portion.first)};
        if (piece.items.count <= 0) continue;
        spread_(transformer, piece,
                layout_.at(shared_ + block * layout_.floats + portion.first * layout_.pitch));
      }
    });
  }

  // The block that a worker spread last.
  struct Held {
    Workspace memory;
    int64_t block = -1;
    float* data = nullptr;
  };

  Matrices fetch(Transformer& transformer, Held& held, int64_t group, int64_t item_block,
                 int64_t channel_block) const {
    const int64_t block = (group * items_.count() + item_block) * channels_.count() + channel_block;
    if (shared_) return layout_.at(shared_ + block * layout_.floats);
    if (held.block != block) {
      held.block = block;
      held.data = held.memory.reserve(layout_.floats);
      spread_(transformer, piece_of(block), layout_.at(held.data));
    }
    return layout_.at(held.data);
  }

 private:
  Piece piece_of(int64_t block) const {
    Digits digits(block);
    const Range channels = digits.next(channels_), items = digits.next(items_);
    return {digits.rest(), items, channels};
  }

  const Spread& spread_;
  const Blocks items_, channels_;
  const BlockLayout layout_;
  Workspace memory_;
  float* shared_ = nullptr;
};

struct Job {
  const Tiles& tiles;
  const Blocking& blocking;
  const SpreadFactor &left, &right;
  const Gather& gather;
};

class Worker {
 public:
  Worker(Runtime& runtime, const Job& job)
      : simd_(runtime.simd()),
        job_(job),
        blocking_(job.blocking),
        layout_(simd_, job.tiles.points(), blocking_.rows.size, blocking_.columns.size),
        transformer_(runtime, job.tiles),
        left_{Workspace(runtime)},
        right_{Workspace(runtime)},
        sums_(runtime) {}

  void run(int64_t task) {
    Digits digits(task);
    const Range band = digits.next(blocking_.bands);
    const int64_t row = digits.next(blocking_.rows.count());
    const int64_t slice = digits.next(blocking_.slices.count()), group = digits.rest();
    for (int64_t column = band.first; column < band.end(); ++column) {
      const Matrices sums = multiply(group, row, column, blocking_.slices[slice]);
      job_.gather(transformer_, sums, {group, blocking_.rows[row], blocking_.columns[column]},
                  slice);
    }
  }

 private:
  Matrices multiply(int64_t group, int64_t row, int64_t column, Range slice) {
    const Matrices sums = layout_.at(sums_.reserve(layout_.floats));
    const bool transposed = blocking_.left_transposed;
    for (int64_t depth = slice.first; depth < slice.end(); ++depth) {
      simd_.winograd.multiply({job_.left.fetch(transformer_, left_, group, transposed ? depth : row,
                                               transposed ? row : depth),
                               job_.right.fetch(transformer_, right_, group, depth, column), sums,
                               job_.tiles.points(), blocking_.rows[row].count,
                               blocking_.columns[column].count, blocking_.depth[depth].count,
                               transposed, depth > slice.first});
    }
    return sums;
  }

  const Microkernels& simd_;
  const Job& job_;
  const Blocking& blocking_;
  const BlockLayout layout_;
  Transformer transformer_;
  SpreadFactor::Held left_, right_;
  Workspace sums_;
};

}  // namespace

// Points are an odd number of cache lines apart, because a transform touches several at once.
BlockLayout::BlockLayout(const Microkernels& simd, int64_t points, int64_t items, int64_t channels)
    : pitch(channels <= kDensePitch ? round_up(channels, simd.lanes) : pixel_pitch(simd, channels)),
      point_step((ceil_div(items * pitch, kLineFloats) | 1) * kLineFloats),
      floats(points * point_step) {}

void multiply_blocks(Runtime& runtime, const Tiles& tiles, const Blocking& blocking,
                     const Spread& spread_left, const Spread& spread_right, const Gather& gather) {
  const bool transposed = blocking.left_transposed;
  SpreadFactor left(runtime, tiles, spread_left, transposed ? blocking.depth : blocking.rows,
                    transposed ? blocking.rows : blocking.depth);
  SpreadFactor right(runtime, tiles, spread_right, blocking.depth, blocking.columns);
  if (blocking.shares_left) left.share(runtime, tiles, blocking.groups);
  if (blocking.shares_right) right.share(runtime, tiles, blocking.groups);
  const Job job{tiles, blocking, left, right, gather};
  runtime.run_workers(blocking.tasks(), [&](TaskQueue& queue) {
    Worker worker(runtime, job);
    for (int64_t task; queue.take(task);) worker.run(task);
  });
}

}  // namespace ortgrad::cpu::winograd
