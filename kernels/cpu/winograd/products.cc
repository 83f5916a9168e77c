#include "cpu/winograd/products.h"

#include "cpu/winograd/spread_factor.h"

namespace ortgrad::cpu::winograd {
namespace {

struct Job {
  const Tiles& tiles;
  const Blocking& blocking;
  const SpreadFactor &left, &right;
  const TiledTensor& product;
};

// The product of two blocks.
struct Step {
  int64_t left, right;
  Piece sums;
  int64_t depth;
  bool opens, closes;  // It is the first, or the last, to add to those sums.
};

class Worker {
 public:
  Worker(Runtime& runtime, const Job& job)
      : simd_(runtime.simd()),
        job_(job),
        blocking_(job.blocking),
        transformer_(runtime, job.tiles),
        memory_(runtime) {
    lay_out_memory();
  }

  // Each step waits until the next is known, so as to fetch that one's operands.
  void run(Range tasks) {
    std::optional<Step> waiting;
    for (int64_t task = tasks.first; task < tasks.end(); ++task) {
      for_each_step(task, [&](const Step& step) {
        if (waiting) take(*waiting, &step);
        waiting = step;
      });
    }
    take(*waiting, nullptr);
  }

 private:
  // Room for a block of a factor, and the block that was last put there.
  struct Held {
    Matrices matrices;
    int64_t block = -1;
  };

  void lay_out_memory() {
    const int64_t points = job_.tiles.points();
    BlockLayout left = job_.left.layout(), sums(simd_, blocking_.rows.size, blocking_.columns.size);
    const BlockLayout& right = job_.right.layout();
    const bool overwrites = blocking_.overwrites_left();
    if (overwrites) left.point_step = sums.point_step = std::max(left.point_step, sums.point_step);
    const int64_t left_first = (overwrites ? 1 : points) * sums.point_step;
    const int64_t right_first = left_first + !blocking_.shares_left * points * left.point_step;
    float* data =
        memory_.reserve(right_first + !blocking_.shares_right * points * right.point_step);
    sums_ = sums.at(data);
    left_.matrices = left.at(data + left_first);
    right_.matrices = right.at(data + right_first);
  }

  template <class Body>
  void for_each_step(int64_t task, Body body) const {
    Digits digits(task);
    int64_t row = 0;
    // Neighbouring tasks need the same block of the factor that is worth keeping.
    const bool rows_first = !blocking_.shares_right && blocking_.slices.size == 1;
    if (rows_first) row = digits.next(blocking_.rows.count());
    const Range band = digits.next(blocking_.bands);
    if (!rows_first) row = digits.next(blocking_.rows.count());
    const int64_t slice = digits.next(blocking_.slices.count()), group = digits.rest();
    const Range depths = blocking_.slices[slice];
    for (int64_t column = band.first; column < band.end(); ++column) {
      for (int64_t depth = depths.first; depth < depths.end(); ++depth) {
        body({blocking_.left_transposed ? job_.left.block(group, depth, row)
                                        : job_.left.block(group, row, depth),
              job_.right.block(group, depth, column),
              {group, blocking_.rows[row], blocking_.columns[column], slice},
              blocking_.depth[depth].count,
              depth == depths.first,
              depth == depths.end() - 1});
      }
    }
  }

  void hold(const SpreadFactor& factor, bool shared, int64_t block, Held& held) {
    if (shared) {
      held.matrices = factor.shared_block(block);
    } else if (held.block != block) {
      factor.spread(transformer_, block, held.matrices);
    }
    held.block = block;
  }

  void take(const Step& step, const Step* next) {
    const bool spills = job_.tiles.points() * blocking_.held_floats() > kNearFloats;
    hold(job_.right, blocking_.shares_right, step.right, right_);
    hold(job_.left, blocking_.shares_left, step.left, left_);
    lookahead_.clear();
    if (step.closes) job_.product.foresee(step.sums, lookahead_);
    if (next && next->left != step.left) job_.left.foresee(next->left, lookahead_);
    if (next && next->right != step.right) job_.right.foresee(next->right, lookahead_);
    simd_.winograd.multiply({left_.matrices, right_.matrices, sums_, job_.tiles.points(),
                             step.sums.items.count, step.sums.channels.count, step.depth,
                             blocking_.left_transposed, !step.opens,
                             blocking_.shares_left || spills, blocking_.shares_right || spills,
                             spills && !blocking_.overwrites_left(), lookahead_.spread_over(1)});
    if (blocking_.overwrites_left()) left_.block = -1;
    if (step.closes) job_.product.gather(transformer_, sums_, step.sums);
  }

  const Microkernels& simd_;
  const Job& job_;
  const Blocking& blocking_;
  Transformer transformer_;
  Lookahead lookahead_;
  Workspace memory_;
  Held left_, right_;
  Matrices sums_;
};

}  // namespace

void multiply_blocks(Runtime& runtime, const Tiles& tiles, const Blocking& blocking,
                     const Factors& factors) {
  const bool transposed = blocking.left_transposed;
  SpreadFactor left(runtime.simd(), tiles, factors.left,
                    transposed ? blocking.depth : blocking.rows,
                    transposed ? blocking.rows : blocking.depth);
  SpreadFactor right(runtime.simd(), tiles, factors.right, blocking.depth, blocking.columns);
  if (blocking.shares_left) left.share(runtime, blocking.groups, nullptr);
  if (blocking.shares_right) right.share(runtime, blocking.groups, factors.right_cache);
  const Job job{tiles, blocking, left, right, factors.product};
  runtime.run_workers(blocking.tasks(), [&](TaskQueue& queue) {
    Worker worker(runtime, job);
    for (Range tasks; queue.take_run(tasks);) worker.run(tasks);
  });
}

}  // namespace ortgrad::cpu::winograd
