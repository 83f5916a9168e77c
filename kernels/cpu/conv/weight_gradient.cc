// The weight gradient as an implicit GEMM: rows are taps and input channels, columns are output
// channels, and the sum runs over pixels, in slices that are added up in a fixed order.
#include "cpu/conv/direct.h"
#include "cpu/conv/nest.h"
#include "cpu/conv/plan.h"
#include "cpu/conv/stage.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kTilesPerSum = 128;   // A second level of sums keeps long reductions accurate.
constexpr int64_t kTaskFloats = 32768;  // Of partial sums to add up.

ChannelPart part_of(const WeightGradientPlan& plan, int64_t block) {
  Digits digits(block);
  const Range columns = digits.next(plan.columns), depth = digits.next(plan.depth);
  return {digits.rest(), depth, columns};
}

Range tiles_of(const WeightGradientPlan& plan, int64_t slice) {
  const int64_t each = plan.tiling.count() / plan.slices,
                longer = plan.tiling.count() % plan.slices;
  return {slice * each + std::min(slice, longer), each + (slice < longer)};
}

void add_into(float* total, const float* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += terms[i];
}

struct Job {
  const ConvProblem& problem;
  const WeightGradientPlan& plan;
  Images x, dy;
};

class Worker {
 public:
  Worker(Runtime& runtime, const Job& job)
      : simd_(runtime.simd()),
        job_(job),
        plan_(job.plan),
        contraction_(plan_.contraction),
        x_(runtime, job.x, plan_.source_staged, contraction_.per_lane()),
        dy_(runtime, job.dy, plan_.result_staged, true),
        sums_memory_(runtime) {}

  // Sets `total` to the part's gradient over the tiles, as FilterRows.
  void sum_tiles(const ChannelPart& part, Range tiles, float* total) {
    const int64_t floats = plan_.block_floats();
    cover(tiles.first, next_window_);
    for (int64_t first = tiles.first; first < tiles.end(); first += kTilesPerSum) {
      float* sums = first == tiles.first ? total : sums_memory_.reserve(floats);
      std::fill_n(sums, floats, 0.0f);
      for (int64_t tile = first; tile < std::min(first + kTilesPerSum, tiles.end()); ++tile) {
        std::swap(window_, next_window_);
        lookahead_.clear();
        if (tile + 1 < tiles.end()) look_ahead(part, tile + 1);
        add_tile(part, plan_.tiling[tile], sums);
      }
      if (sums != total) add_into(total, sums, floats);
    }
  }

 private:
  void cover(int64_t tile, Window& window) const {
    window.cover(job_.problem, Direction::kForward, plan_.tiling[tile], plan_.source_staged);
  }

  void look_ahead(const ChannelPart& part, int64_t tile) {
    cover(tile, next_window_);
    x_.fetch(next_window_, contraction_.source_channels(part), lookahead_);
    dy_.fetch(plan_.tiling[tile], contraction_.result_channels(part), lookahead_);
  }

  void add_tile(const ChannelPart& part, const Tile& tile, float* sums) {
    const Pixels x = x_.load(window_, contraction_.source_channels(part));
    const Pixels dy = dy_.load(tile, contraction_.result_channels(part));
    const FilterRows filter(contraction_, part, plan_.pitch);
    products_.clear();
    window_.for_each_phase([&](const Phases& phases) {
      products_.add(taps_of(job_.problem, phases, x.strides, filter.tap_step(),
                            {part.depth.count, 1, filter.channel_step()}),
                    pixels_of(window_, phases, x.strides, dy.strides));
    });

    Product product{};
    product.b_column = 1;
    product.accumulate = true;
    product.fetches = lookahead_.spread_over(products_.segments_walked() *
                                             ceil_div(part.columns.count, simd_.panel));
    // One panel of dY at a time stays in L1 while all rows pass over it.
    for (int64_t column = 0; column < part.columns.count; column += simd_.panel) {
      product.columns = std::min(simd_.panel, part.columns.count - column);
      product.a = x.data + (contraction_.per_lane() ? column : 0);
      product.b = dy.data + column;
      product.c = sums + column;
      products_.for_each(product, contraction_.kernel(simd_));
    }
  }

  const Microkernels& simd_;
  const Job& job_;
  const WeightGradientPlan& plan_;
  const Contraction& contraction_;
  Stage x_, dy_;
  Workspace sums_memory_;
  Window window_, next_window_;
  ProductList products_;
  Lookahead lookahead_;
};

// Adds every slice's blocks to the first slice's.
void add_slices(Runtime& runtime, float* partials, int64_t slices, int64_t slice_floats) {
  const Blocks pieces = Blocks::balanced(slice_floats, kTaskFloats / slices, 256);
  runtime.run_tasks(pieces.count(), [&](int64_t piece) {
    float* total = partials + pieces[piece].first;
    for (int64_t slice = 1; slice < slices; ++slice) {
      add_into(total, total + slice * slice_floats, pieces[piece].count);
    }
  });
}

}  // namespace

void weight_gradient_directly(Runtime& runtime, const ConvProblem& problem,
                              const WeightGradientOperands& operands) {
  const Microkernels& simd = runtime.simd();
  const WeightGradientPlan plan =
      plan_weight_gradient(simd, problem, operands.x.type, operands.split_k);
  const Job job{problem, plan, Images(simd, operands.x, problem.channels_last),
                Images(simd, operands.dy, problem.channels_last)};
  const auto store = [&](int64_t block, const float* total) {
    FilterRows(plan.contraction, part_of(plan, block), plan.pitch).store(simd, total, operands.dw);
  };

  const bool sliced = plan.slices > 1;
  const int64_t blocks = plan.blocks(), floats = plan.block_floats(), tasks = plan.slices * blocks;
  Workspace partial_memory(runtime);
  float* partials = sliced ? partial_memory.reserve(tasks * floats) : nullptr;
  runtime.run_workers(tasks, [&](TaskQueue& queue) {
    Worker worker(runtime, job);
    Workspace own(runtime);
    for (int64_t task; queue.take(task);) {
      float* total = sliced ? partials + task * floats : own.reserve(floats);
      worker.sum_tiles(part_of(plan, task % blocks), tiles_of(plan, task / blocks), total);
      if (!sliced) store(task, total);
    }
  });
  if (!sliced) return;
  add_slices(runtime, partials, plan.slices, blocks * floats);
  runtime.run_tasks(blocks, [&](int64_t block) { store(block, partials + block * floats); });
}

}  // namespace ortgrad::cpu
