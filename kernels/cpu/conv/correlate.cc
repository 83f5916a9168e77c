// The forward convolution and the data gradient, as one implicit GEMM: rows are the pixels of a
// tile, columns are result channels, and the sum runs over taps and source channels.
#include "cpu/conv/direct.h"
#include "cpu/conv/nest.h"
#include "cpu/conv/packed_filter.h"
#include "cpu/conv/planar.h"
#include "cpu/conv/results.h"
#include "cpu/conv/stage.h"
#include "cpu/uncached.h"

namespace ortgrad::cpu {
namespace {

// A filter that so few tiles read comes from memory for a good part of them.
constexpr int64_t kFewTiles = 4;

struct Job {
  const ConvProblem& problem;
  Direction direction;
  const CorrelatePlan& plan;
  const PackedFilter& filter;
  Images source, result, addend;
  Results results;
  bool has_addend, has_epilogue, past_cache;
};

// Longer sums hide the reading of the result's lines, and then its next reader may still find them.
bool writes_past_cache(const ConvProblem& problem, const CorrelatePlan& plan,
                       const Tensor& result) {
  constexpr int64_t kShortSum = 32;
  const bool written_once = !plan.result_staged() && plan.depth.count() == 1;
  return written_once && result.type == DType::kFloat32 &&
         problem.taps() * plan.depth.size <= kShortSum &&
         bypasses_cache(result.data, result.type, result.size(), {plan.contraction.column.extent});
}

class Worker {
 public:
  Worker(Runtime& runtime, const Job& job)
      : simd_(runtime.simd()),
        job_(job),
        plan_(job.plan),
        contraction_(plan_.contraction),
        source_(runtime, job.source, plan_.source),
        result_(runtime, job.result, plan_.result),
        addend_(runtime, job.addend, Staging::kNone),
        filter_scratch_(runtime),
        products_(plan_.segment_steps) {}

  void run(Range tasks) {
    prepare(tasks.first, next_);
    for (int64_t task = tasks.first; task < tasks.end(); ++task) {
      std::swap(task_, next_);
      has_next_ = task + 1 < tasks.end();
      if (has_next_) prepare(task + 1, next_);
      run_task();
    }
  }

 private:
  struct Task {
    Tile tile;
    Window window;
    ChannelPart part;  // Of the first block of depth.
  };

  void prepare(int64_t number, Task& task) const {
    Digits digits(number);
    const Range columns = digits.next(plan_.columns);
    task.part = {digits.next(contraction_.set.extent), plan_.depth[0], columns};
    task.tile = plan_.tiling[digits.rest()];
    task.window.cover(job_.problem, job_.direction, task.tile, plan_.source_staged());
  }

  void run_task() {
    ChannelPart part = task_.part;
    const Channels channels = contraction_.result_channels(part);
    const Pixels sums = result_.reserve(task_.tile, channels);
    // Without source channels there is still one pass, which writes the epilogue.
    for (int64_t block = 0; block == 0 || block < plan_.depth.count(); ++block) {
      part.depth = plan_.depth[block];
      add_depth_block(part, sums);
    }
    if (plan_.result_staged()) {
      job_.results.store_tile(task_.tile, channels, sums.floats(), sums.strides.axes.back());
    }
  }

  void add_depth_block(const ChannelPart& part, const Pixels& sums) {
    const Pixels patch = source_.load(task_.window, contraction_.source_channels(part));
    const int64_t width = job_.filter.block_columns();
    for (int64_t column = 0; column < part.columns.count; column += width) {
      const ChannelPart block{
          part.set,
          part.depth,
          {part.columns.first + column, std::min(width, part.columns.count - column)}};
      const FilterBlock filter = job_.filter.block(block, filter_scratch_);
      if (column == 0) list_products(part, patch, filter, sums);

      Product product{};
      product.a = patch.at(contraction_.per_lane() ? column : 0);
      product.a_type = patch.type;
      product.b = filter.data;
      product.b_column = filter.column_step;
      product.c = sums.at(column);
      product.c_type = sums.type;
      product.columns = block.columns.count;
      product.accumulate = part.depth.first > 0;
      const Finish finish = finish_of(block);
      const bool finishes = is_last(part) && !plan_.result_staged();
      product.trims =
          finishes && (sums.type != DType::kFloat32 || product.columns % simd_.lanes != 0);
      product.finish = product.trims || (finishes && job_.has_epilogue) ? &finish : nullptr;
      product.past_cache = job_.past_cache;
      product.fetches = look_ahead(block);
      products_.for_each(
          product, plan_.lanes == Lanes::kDepth ? simd_.multiply_dots : contraction_.kernel(simd_));
    }
  }

  void list_products(const ChannelPart& part, const Pixels& patch, const FilterBlock& filter,
                     const Pixels& sums) {
    const int64_t step = plan_.lanes == Lanes::kDepth ? simd_.lanes : 1;
    const Nest::Loop channels{ceil_div(part.depth.count, step), step * patch.strides.channel,
                              filter.depth_step};
    products_.clear();
    task_.window.for_each_phase([&](const Phases& phases) {
      products_.add(pixels_of(task_.window, phases, patch.strides, sums.strides),
                    taps_of(job_.problem, phases, patch.strides, filter.tap_step, channels));
    });
  }

  bool is_last(const ChannelPart& part) const { return part.depth.end() == plan_.depth.extent; }

  Finish finish_of(const ChannelPart& block) const {
    const Channels channels = contraction_.result_channels(block);
    return job_.results.finish_at(job_.result.offset_of(task_.tile, channels), channels.first);
  }

  // Lists what is needed after this block of the filter has been applied.
  Fetches* look_ahead(const ChannelPart& block) {
    const bool ends_columns = block.columns.end() == task_.part.columns.end();
    const bool ends_task = ends_columns && is_last(block);
    lookahead_.clear();
    if (ends_task && plan_.result_staged()) fetch_results(task_);
    if (!ends_task || has_next_) {
      const Task& task = ends_task ? next_ : task_;
      ChannelPart part = task.part;
      if (!ends_columns) {
        part = {block.set,
                block.depth,
                {block.columns.end(), task.part.columns.end() - block.columns.end()}};
      } else if (!ends_task) {
        part.depth = plan_.depth[block.depth.first / plan_.depth.size + 1];
      }
      if (ends_columns) source_.fetch(task.window, contraction_.source_channels(part), lookahead_);
      if (ends_task && !plan_.result_staged()) fetch_results(task);
      part.columns.count = std::min(part.columns.count, job_.filter.block_columns());
      if (plan_.tiling.count() <= kFewTiles) job_.filter.fetch(part, lookahead_);
    }
    return lookahead_.spread_over(
        products_.segments_walked(simd_, block.columns.count, contraction_.per_lane()));
  }

  void fetch_results(const Task& task) {
    const Channels channels = contraction_.result_channels(task.part);
    if (!job_.past_cache) result_.fetch(task.tile, channels, lookahead_);
    if (job_.has_addend) addend_.fetch(task.tile, channels, lookahead_);
  }

  const Microkernels& simd_;
  const Job& job_;
  const CorrelatePlan& plan_;
  const Contraction& contraction_;
  Stage source_, result_, addend_;
  PackedFilter::Scratch filter_scratch_;
  Task task_{}, next_{};
  bool has_next_ = false;
  ProductList products_;
  Lookahead lookahead_;
};

}  // namespace

void correlate_directly(Runtime& runtime, const ConvProblem& problem, Direction direction,
                        const CorrelateOperands& operands, const std::vector<Tile>* boxes) {
  const Microkernels& simd = runtime.simd();
  if (!boxes && suits_planes(simd, problem))
    return correlate_planes(runtime, problem, direction, operands);
  CorrelatePlan plan = plan_correlation(simd, problem, direction, operands.source.type);
  if (boxes) plan.tiling.replace_by(*boxes);
  const PackedFilter filter(runtime, plan, operands);
  const auto& [bias, addend, clamp] = operands.epilogue;
  const bool last = problem.channels_last;

  const Job job{problem,
                direction,
                plan,
                filter,
                Images(simd, operands.source, last),
                Images(simd, operands.result, last),
                Images(simd, addend ? addend : operands.result, last),
                Results(simd, operands, last),
                bool(addend),
                bias || addend || is_bounded(clamp),
                writes_past_cache(problem, plan, operands.result)};
  runtime.run_workers(plan.tasks(), [&](TaskQueue& queue) {
    Worker worker(runtime, job);
    for (Range tasks; queue.take_run(tasks);) worker.run(tasks);
  });
}

}  // namespace ortgrad::cpu
