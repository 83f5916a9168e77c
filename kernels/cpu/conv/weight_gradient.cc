// The weight gradient as an implicit GEMM: rows are taps and input channels, columns are output
// channels, and the sum runs over pixels, in slices that are added up in a fixed order.
#include "cpu/conv/direct.h"
#include "cpu/conv/nest.h"
#include "cpu/conv/plan.h"
#include "cpu/conv/planar.h"
#include "cpu/conv/slice_sums.h"
#include "cpu/conv/stage.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kRowsToAlign = 64;   // So many read dY often enough to repay a copy.
constexpr int64_t kTilesPerSum = 128;  // A second level of sums keeps long reductions accurate.

ChannelPart part_of(const WeightGradientPlan& plan, int64_t task) {
  Digits digits(task / plan.slices);
  const Range columns = digits.next(plan.columns), depth = digits.next(plan.depth);
  return {digits.rest(), depth, columns};
}

Range tiles_of(const WeightGradientPlan& plan, int64_t task) {
  const int64_t slice = task % plan.slices, tiles = plan.tiling.count();
  const int64_t each = tiles / plan.slices, longer = tiles % plan.slices;
  return {slice * each + std::min(slice, longer), each + (slice < longer)};
}

struct Job {
  const ConvProblem& problem;
  const WeightGradientPlan& plan;
  Images x, dy;
  const Tensor& dw;
  SliceSums& slices;
};

class Worker {
 public:
  Worker(Runtime& runtime, const Job& job)
      : runtime_(runtime),
        simd_(runtime.simd()),
        job_(job),
        plan_(job.plan),
        contraction_(plan_.contraction),
        x_(runtime, job.x, plan_.source),
        dy_(runtime, job.dy, plan_.result),
        sums_memory_(runtime),
        products_(plan_.segment_steps) {}

  void run(Range tasks) {
    cover(tiles_of(plan_, tasks.first).first, next_window_);
    for (int64_t task = tasks.first; task < tasks.end(); ++task) {
      auto sum = std::make_unique<Workspace>(runtime_);
      sum_tiles(task, task + 1 < tasks.end(), sum->reserve(plan_.block_floats()));
      if (const auto total =
              job_.slices.add(task / plan_.slices, task % plan_.slices, std::move(sum))) {
        FilterRows(contraction_, part_of(plan_, task), plan_.pitch)
            .store(simd_, total->data(), job_.dw);
      }
    }
  }

 private:
  // Sets `total` to the task's share of the gradient, as FilterRows.
  void sum_tiles(int64_t task, bool has_next, float* total) {
    const ChannelPart part = part_of(plan_, task);
    const Range tiles = tiles_of(plan_, task);
    const int64_t floats = plan_.block_floats();
    for (int64_t first = tiles.first; first < tiles.end(); first += kTilesPerSum) {
      float* sums = first == tiles.first ? total : sums_memory_.reserve(floats);
      std::fill_n(sums, floats, 0.0f);
      for (int64_t tile = first; tile < std::min(first + kTilesPerSum, tiles.end()); ++tile) {
        std::swap(window_, next_window_);
        lookahead_.clear();
        if (tile + 1 < tiles.end()) {
          look_ahead(part, tile + 1);
        } else if (has_next) {
          look_ahead(part_of(plan_, task + 1), tiles_of(plan_, task + 1).first);
        }
        if (tile + 1 == plan_.tiling.count()) fetch_dw(part);
        add_tile(part, plan_.tiling[tile], sums);
      }
      if (sums != total) add_into(total, sums, floats);
    }
  }

  void cover(int64_t tile, Window& window) const {
    window.cover(job_.problem, Direction::kForward, plan_.tiling[tile], plan_.source_staged());
  }

  void look_ahead(const ChannelPart& part, int64_t tile) {
    cover(tile, next_window_);
    x_.fetch(next_window_, contraction_.source_channels(part), lookahead_);
    dy_.fetch(plan_.tiling[tile], contraction_.result_channels(part), lookahead_);
  }

  void fetch_dw(const ChannelPart& part) {
    FilterRows(contraction_, part, 0).for_each_run(job_.dw, [&](const MatrixView& run, int64_t) {
      lookahead_.add(run);
    });
  }

  void add_tile(const ChannelPart& part, const Tile& tile, float* sums) {
    const Pixels x = x_.load(window_, contraction_.source_channels(part));
    const Channels columns = contraction_.result_channels(part);
    Pixels dy = dy_.load(tile, columns);
    if (contraction_.taps * part.depth.count >= kRowsToAlign) dy = dy_.aligned(dy, tile, columns);
    const FilterRows filter(contraction_, part, plan_.pitch);
    products_.clear();
    window_.for_each_phase([&](const Phases& phases) {
      products_.add(taps_of(job_.problem, phases, x.strides, filter.tap_step(),
                            {part.depth.count, x.strides.channel, filter.channel_step()}),
                    pixels_of(window_, phases, x.strides, dy.strides));
    });

    Product product{};
    product.a_type = x.type;
    product.b_column = 1;
    product.accumulate = true;
    product.fetches = lookahead_.spread_over(
        products_.segments_walked(simd_, part.columns.count, contraction_.per_lane()));
    // One panel of dY at a time stays in L1 while all rows pass over it.
    for (int64_t column = 0; column < part.columns.count; column += simd_.panel) {
      product.columns = std::min(simd_.panel, part.columns.count - column);
      product.a = x.at(contraction_.per_lane() ? column : 0);
      product.b = dy.floats() + column;
      product.c = sums + column;
      products_.for_each(product, contraction_.kernel(simd_));
    }
  }

  Runtime& runtime_;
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

}  // namespace

void weight_gradient_directly(Runtime& runtime, const ConvProblem& problem,
                              const WeightGradientOperands& operands) {
  const Microkernels& simd = runtime.simd();
  if (operands.split_k == 0 && suits_planes(simd, problem)) {
    return weight_gradient_of_planes(runtime, problem, operands);
  }
  const WeightGradientPlan plan =
      plan_weight_gradient(simd, problem, operands.x.type, operands.split_k);
  SliceSums slices(plan.slices, plan.block_floats());
  const Job job{problem,
                plan,
                Images(simd, operands.x, problem.channels_last),
                Images(simd, operands.dy, problem.channels_last),
                operands.dw,
                slices};
  runtime.run_workers(plan.blocks() * plan.slices, [&](TaskQueue& queue) {
    Worker worker(runtime, job);
    for (Range tasks; queue.take_run(tasks);) worker.run(tasks);
  });
}

}  // namespace ortgrad::cpu
