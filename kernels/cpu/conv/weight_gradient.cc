#include "cpu/conv/weight_gradient.h"

#include "cpu/conv/tiling.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kBlockRows = 288;      // Rows of dW that repay staging a tile of dY.
constexpr int64_t kBlockColumns = 128;   // Columns of dW that repay staging a patch of X.
constexpr int64_t kTilePixels = 224;     // A panel of dY stays in the L1 cache.
constexpr int64_t kPatchFloats = 49152;  // The patch stays in L2.
constexpr int64_t kSlicePixels = 1024;   // Fewer would not repay writing a partial sum.
constexpr int64_t kWantedTasks = 64;
constexpr int64_t kPartialFloats = int64_t{1} << 26;  // Caps what a large split_k may allocate.
constexpr int64_t kTilesPerSum = 256;  // A second level of sums keeps long reductions accurate.

// A task is one block of dW and one slice of the tiles.
struct Plan {
  Blocks depth, columns;
  int64_t patch_pitch, pitch;
  Tiling tiling;
  int64_t blocks, block_floats, slices;

  ChannelPart part(int64_t block) const {
    Digits digits(block);
    const Range block_columns = digits.next(columns), block_depth = digits.next(depth);
    return {digits.rest(), block_depth, block_columns};
  }

  Range tiles(int64_t slice) const {
    const int64_t each = tiling.count() / slices, longer = tiling.count() % slices;
    return {slice * each + std::min(slice, longer), each + (slice < longer)};
  }
};

Plan make_plan(const Microkernels& simd, const ConvProblem& problem, const Contraction& contraction,
               int64_t split_k, const Tensor& dy) {
  const bool per_lane = contraction.per_lane();
  const int64_t most_depth = std::max(kBlockRows / contraction.taps, simd.lanes);
  const Blocks depth =
      per_lane ? Blocks{contraction.depth.extent, 1}
               : Blocks::balanced(contraction.depth.extent, most_depth,
                                  contraction.depth.extent > most_depth ? simd.lanes : 1);
  const Blocks columns = Blocks::balanced(contraction.column.extent,
                                          per_lane ? kBlockColumns / 2 : kBlockColumns, simd.panel);
  const int64_t pitch = pixel_pitch(simd, std::min(columns.size, columns.extent));
  const int64_t patch_pitch = per_lane ? pitch : pixel_pitch(simd, depth.size);
  const bool skip_padding =
      problem.math == Math::kStrict && !simd.all_finite(dy.data, dy.size(), dy.type);
  const Tiling tiling = skip_padding ? Tiling::by_position(problem, Direction::kForward)
                                     : Tiling::fit(problem, Direction::kForward, kTilePixels,
                                                   kPatchFloats / patch_pitch);

  const int64_t blocks = contraction.set.extent * depth.count() * columns.count();
  const int64_t block_floats = depth.size * contraction.taps * pitch;
  const int64_t pixels = dy.size() / problem.out_channels;
  const int64_t wanted =
      split_k > 0 ? split_k : std::min(ceil_div(kWantedTasks, blocks), pixels / kSlicePixels);
  const int64_t slices = std::max<int64_t>(
      1, std::min({wanted, tiling.count(), kPartialFloats / block_floats / blocks}));
  return {depth, columns, patch_pitch, pitch, tiling, blocks, block_floats, slices};
}

void add_into(float* total, const float* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += terms[i];
}

struct Job {
  const ConvProblem& problem;
  const Contraction& contraction;
  const Plan& plan;
  Images x, dy;
};

class Worker {
 public:
  Worker(Runtime& runtime, const Job& job)
      : simd_(runtime.simd()),
        job_(job),
        plan_(job.plan),
        patch_memory_(runtime),
        dy_memory_(runtime),
        sums_memory_(runtime) {}

  // Sets `total` to the part's gradient over the tiles, as FilterRows.
  void sum_tiles(const ChannelPart& part, Range tiles, float* total) {
    for (int64_t first = tiles.first; first < tiles.end(); first += kTilesPerSum) {
      float* sums = first == tiles.first ? total : sums_memory_.reserve(plan_.block_floats);
      std::fill_n(sums, plan_.block_floats, 0.0f);
      for (int64_t tile = first; tile < std::min(first + kTilesPerSum, tiles.end()); ++tile) {
        add_tile(part, plan_.tiling[tile], sums);
      }
      if (sums != total) add_into(total, sums, plan_.block_floats);
    }
  }

 private:
  void add_tile(const ChannelPart& part, const Tile& tile, float* sums) {
    const Contraction& contraction = job_.contraction;
    window_.cover(job_.problem, Direction::kForward, tile);
    float* patch = patch_memory_.reserve(window_.pixels() * plan_.patch_pitch);
    float* dy = dy_memory_.reserve(tile.pixels() * plan_.pitch);
    job_.x.load_patch(window_, contraction.source_channels(part), patch, plan_.patch_pitch);
    job_.dy.load_tile(tile, contraction.result_channels(part), dy, plan_.pitch);

    Product product{};
    list_rows(part, product);
    list_segments(tile, product);
    for (int64_t column = 0; column < part.columns.count; column += simd_.panel) {
      product.columns = std::min(simd_.panel, part.columns.count - column);
      product.a = patch + (contraction.per_lane() ? column : 0);
      product.b = dy + column;
      product.c = sums + column;
      contraction.multiply(simd_, product);
    }
  }

  void list_rows(const ChannelPart& part, Product& product) {
    const FilterRows filter(job_.contraction, part, plan_.pitch);
    const int64_t channel_step = filter.channel_step();
    patch_rows_.clear();
    sum_rows_.clear();
    for (const Tap& depth : window_.axes[0].taps) {
      for (const Tap& row : window_.axes[1].taps) {
        for (const Tap& column : window_.axes[2].taps) {
          const int64_t patch_row =
              window_.pixel(0, depth.position, row.position, column.position) * plan_.patch_pitch;
          const int64_t sum_row = tap_number(job_.problem, depth, row, column) * filter.tap_step();
          for (int64_t channel = 0; channel < part.depth.count; ++channel) {
            patch_rows_.push_back(patch_row + channel);
            sum_rows_.push_back(sum_row + channel * channel_step);
          }
        }
      }
    }
    product.a_rows = patch_rows_.data();
    product.c_rows = sum_rows_.data();
    product.rows = patch_rows_.size();
  }

  // One segment for each line of the tile, or for several where the patch has no margin.
  void list_segments(const Tile& tile, Product& product) {
    const auto position = [&](int axis, int64_t i) { return i * window_.axes[axis].position_step; };
    product.a_step = position(2, 1) * plan_.patch_pitch;
    product.b_step = plan_.pitch;
    const int64_t width = tile.axes[2].count;
    int64_t b = 0;
    segments_.clear();
    for (int64_t image = 0; image < tile.images.count; ++image) {
      for (int64_t d = 0; d < tile.axes[0].count; ++d) {
        for (int64_t h = 0; h < tile.axes[1].count; ++h, b += width * product.b_step) {
          const int64_t a =
              window_.pixel(image, position(0, d), position(1, h), 0) * plan_.patch_pitch;
          if (b > 0 && a == segments_.back().a + segments_.back().length * product.a_step) {
            segments_.back().length += width;
          } else {
            segments_.push_back({a, b, width});
          }
        }
      }
    }
    product.segments = segments_.data();
    product.segment_count = segments_.size();
  }

  const Microkernels& simd_;
  const Job& job_;
  const Plan& plan_;
  Workspace patch_memory_, dy_memory_, sums_memory_;
  Window window_;
  std::vector<int64_t> patch_rows_, sum_rows_;
  std::vector<Segment> segments_;
};

}  // namespace

void weight_gradient(Runtime& runtime, const ConvProblem& problem, const Contraction& contraction,
                     const WeightGradientOperands& operands) {
  const Tensor &dy = operands.dy, &x = operands.x, &dw = operands.dw;
  const Microkernels& simd = runtime.simd();
  const Plan plan = make_plan(simd, problem, contraction, operands.split_k, dy);
  const Job job{problem, contraction, plan, Images(simd, x, problem.channels_last),
                Images(simd, dy, problem.channels_last)};
  const auto store = [&](int64_t block, const float* total) {
    FilterRows(contraction, plan.part(block), plan.pitch).store(simd, total, dw);
  };

  const bool sliced = plan.slices > 1;
  const int64_t tasks = plan.slices * plan.blocks;
  Workspace partial_memory(runtime);
  float* partials = sliced ? partial_memory.reserve(tasks * plan.block_floats) : nullptr;
  runtime.run_workers(tasks, [&](TaskQueue& queue) {
    Worker worker(runtime, job);
    Workspace own(runtime);
    for (int64_t task; queue.take(task);) {
      const int64_t block = task % plan.blocks;
      float* total = sliced ? partials + task * plan.block_floats : own.reserve(plan.block_floats);
      worker.sum_tiles(plan.part(block), plan.tiles(task / plan.blocks), total);
      if (!sliced) store(block, total);
    }
  });
  if (!sliced) return;

  runtime.run_tasks(plan.blocks, [&](int64_t block) {
    float* total = partials + block * plan.block_floats;
    for (int64_t task = block + plan.blocks; task < tasks; task += plan.blocks) {
      add_into(total, partials + task * plan.block_floats, plan.block_floats);
    }
    store(block, total);
  });
}

}  // namespace ortgrad::cpu
