#include "cpu/conv/correlate.h"

#include "cpu/conv/packed_filter.h"
#include "cpu/conv/results.h"
#include "cpu/conv/tiling.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kPanelDepth = 288;       // Rows of a filter panel that stay in the L1 cache.
constexpr int64_t kPhasePixels = 256;      // Rows of a product that repay fetching its panel.
constexpr int64_t kScratchFloats = 49152;  // For the patch and for the sums; both stay in L2.
constexpr int64_t kLeastColumns = 64;      // Fewer would not repay staging the patch.
constexpr int64_t kLeastPixels = 48;
constexpr int64_t kWantedTasks = 32;

Blocks plan_depth(const Contraction& contraction, int64_t lanes) {
  const int64_t most = contraction.per_lane() ? 1 : kPanelDepth / contraction.taps;
  const bool whole_vectors = most >= lanes && contraction.depth.extent > most;
  return Blocks::balanced(contraction.depth.extent, most, whole_vectors ? lanes : 1);
}

// A task is one tile of pixels and one block of columns.
struct Plan {
  Tiling tiling;
  Blocks columns;

  int64_t tasks(const Contraction& contraction) const {
    return contraction.set.extent * tiling.count() * columns.count();
  }
};

Plan plan_tasks(const Microkernels& simd, const ConvProblem& problem, Direction direction,
                const Contraction& contraction, const Blocks& depth) {
  const auto column_blocks = [&](int64_t most) {
    return Blocks::balanced(contraction.column.extent, std::max(most, kLeastColumns), simd.panel);
  };
  const int64_t least_columns = column_blocks(0).size;
  const int64_t patch_pitch =
      pixel_pitch(simd, contraction.per_lane() ? least_columns : depth.size);
  const auto tiles = [&](int64_t pixels) {
    return Tiling::fit(problem, direction, pixels, kScratchFloats / patch_pitch);
  };

  int64_t pixels = kPhasePixels;
  for (const ConvAxis& axis : problem.axes) {
    if (direction == Direction::kBackward) pixels *= std::min<int64_t>(axis.stride, 4);
  }
  pixels = std::min(pixels, kScratchFloats / least_columns);

  Plan plan{tiles(pixels), column_blocks(0)};
  // Wider blocks share a patch, unless each column has its own.
  for (int64_t most = kScratchFloats / plan.tiling.tile_pixels();
       !contraction.per_lane() && most > least_columns; most /= 2) {
    const Plan wider{plan.tiling, column_blocks(most)};
    if (wider.tasks(contraction) >= kWantedTasks) return wider;
  }
  while (plan.tasks(contraction) < kWantedTasks / 4 && pixels / 2 >= kLeastPixels) {
    plan.tiling = tiles(pixels /= 2);
  }
  return plan;
}

struct Job {
  const ConvProblem& problem;
  Direction direction;
  const Contraction& contraction;
  const Blocks& depth;
  const Plan& plan;
  const PackedFilter& filter;
  Images source;
  Results result;
};

class Worker {
 public:
  Worker(Runtime& runtime, const Job& job)
      : simd_(runtime.simd()),
        job_(job),
        contraction_(job.contraction),
        patch_pitch_(
            pixel_pitch(simd_, contraction_.per_lane() ? job.plan.columns.size : job.depth.size)),
        patch_memory_(runtime),
        sums_memory_(runtime),
        start_(job.plan.columns.size) {}

  void run(int64_t task) {
    Digits digits(task);
    const Range columns = digits.next(job_.plan.columns);
    ChannelPart part{digits.next(contraction_.set.extent), {}, columns};
    const Tile tile = job_.plan.tiling[digits.rest()];
    window_.cover(job_.problem, job_.direction, tile);
    sums_pitch_ = pixel_pitch(simd_, columns.count);
    list_rows(tile);

    sums_ = sums_memory_.reserve(tile.pixels() * sums_pitch_);
    // Without source channels there is still one pass, which writes zeros.
    for (int64_t block = 0; block == 0 || block < job_.depth.count(); ++block) {
      part.depth = job_.depth[block];
      patch_ = patch_memory_.reserve(window_.pixels() * patch_pitch_);
      job_.source.load_patch(window_, contraction_.source_channels(part), patch_, patch_pitch_);
      for (const PhaseRows& phase : phases_) multiply(phase, part);
    }
    job_.result.store_tile(tile, contraction_.result_channels(part), sums_, sums_pitch_);
  }

 private:
  struct PhaseRows {
    std::array<const Phase*, kSpatialAxes> axes;
    Range rows;  // In patch_rows_ and sum_rows_.
  };

  void list_rows(const Tile& tile) {
    phases_.clear();
    patch_rows_.resize(tile.pixels());
    sum_rows_.resize(tile.pixels());
    int64_t first = 0;
    for (const Phase& depth : window_.axes[0].phases) {
      for (const Phase& row : window_.axes[1].phases) {
        for (const Phase& column : window_.axes[2].phases) {
          const int64_t count = tile.images.count * depth.count * row.count * column.count;
          phases_.push_back({{&depth, &row, &column}, {first, count}});
          list_phase_rows(tile, phases_.back());
          first += count;
        }
      }
    }
  }

  void list_phase_rows(const Tile& tile, const PhaseRows& phase) {
    const auto result = [&](int axis, int64_t i) {
      return phase.axes[axis]->first + i * window_.axes[axis].result_step;
    };
    const auto position = [&](int axis, int64_t i) { return i * window_.axes[axis].position_step; };
    const int64_t width = phase.axes[2]->count;
    const int64_t patch_step = position(2, 1) * patch_pitch_;
    const int64_t sum_step = window_.axes[2].result_step * sums_pitch_;
    int64_t *patch_row = &patch_rows_[phase.rows.first], *sum_row = &sum_rows_[phase.rows.first];
    for (int64_t image = 0; image < tile.images.count; ++image) {
      for (int64_t d = 0; d < phase.axes[0]->count; ++d) {
        for (int64_t h = 0; h < phase.axes[1]->count; ++h) {
          const int64_t line =
              (image * tile.axes[0].count + result(0, d)) * tile.axes[1].count + result(1, h);
          const int64_t sum = (line * tile.axes[2].count + result(2, 0)) * sums_pitch_;
          const int64_t patch =
              window_.pixel(image, position(0, d), position(1, h), 0) * patch_pitch_;
          for (int64_t w = 0; w < width; ++w) {
            *patch_row++ = patch + w * patch_step;
            *sum_row++ = sum + w * sum_step;
          }
        }
      }
    }
  }

  // The inner loop runs along the channels or along a filter row, whichever is longer.
  void list_segments(const PhaseRows& phase, const ChannelPart& part, Product& product) {
    const FilterRows filter(contraction_, part, job_.filter.pitch());
    const auto tap = [&](int axis, int64_t i) -> const Tap& {
      return window_.axes[axis].taps[phase.axes[axis]->taps.first + i];
    };
    const int64_t row_taps = phase.axes[2]->taps.count, channels = part.depth.count;
    const bool along_taps = row_taps > std::max<int64_t>(channels, 1);
    product.a_step = along_taps ? (tap(2, 1).position - tap(2, 0).position) * patch_pitch_ : 1;
    product.b_step = along_taps ? (tap(2, 1).index - tap(2, 0).index) * filter.tap_step()
                                : filter.channel_step();

    segments_.clear();
    for (int64_t d = 0; d < phase.axes[0]->taps.count; ++d) {
      for (int64_t h = 0; h < phase.axes[1]->taps.count; ++h) {
        for (int64_t i = 0; i < (along_taps ? channels : row_taps); ++i) {
          const Tap& column = tap(2, along_taps ? 0 : i);
          const int64_t channel = along_taps ? i : 0;
          const int64_t pixel =
              window_.pixel(0, tap(0, d).position, tap(1, h).position, column.position);
          const int64_t number = tap_number(job_.problem, tap(0, d), tap(1, h), column);
          segments_.push_back({pixel * patch_pitch_ + channel,
                               number * filter.tap_step() + channel * filter.channel_step(),
                               along_taps ? row_taps : channels});
        }
      }
    }
    product.segments = segments_.data();
    product.segment_count = segments_.size();
  }

  void multiply(const PhaseRows& phase, const ChannelPart& part) {
    Product product{};
    product.a_rows = &patch_rows_[phase.rows.first];
    product.c_rows = &sum_rows_[phase.rows.first];
    product.rows = phase.rows.count;
    list_segments(phase, part, product);
    for (int64_t column = 0; column < part.columns.count; column += simd_.panel) {
      product.columns = std::min(simd_.panel, part.columns.count - column);
      product.a = patch_ + (contraction_.per_lane() ? column : 0);
      product.b =
          job_.filter.panel({part.set, part.depth, {part.columns.first + column, product.columns}});
      product.c = sums_ + column;
      product.start = part.depth.first == 0 ? &start_[column] : nullptr;
      contraction_.multiply(simd_, product);
    }
  }

  const Microkernels& simd_;
  const Job& job_;
  const Contraction& contraction_;
  const int64_t patch_pitch_;
  int64_t sums_pitch_ = 0;
  Workspace patch_memory_, sums_memory_;
  float *patch_ = nullptr, *sums_ = nullptr;
  std::vector<float> start_;
  Window window_;
  std::vector<PhaseRows> phases_;
  std::vector<int64_t> patch_rows_, sum_rows_;
  std::vector<Segment> segments_;
};

}  // namespace

void correlate(Runtime& runtime, const ConvProblem& problem, Direction direction,
               const Contraction& contraction, const CorrelateOperands& operands) {
  const Microkernels& simd = runtime.simd();
  const Blocks depth = plan_depth(contraction, simd.lanes);
  const PackedFilter filter(runtime, contraction, depth, operands);
  Plan plan = plan_tasks(simd, problem, direction, contraction, depth);
  if (problem.math == Math::kStrict && !filter.all_finite()) {
    plan.tiling = Tiling::by_position(problem, direction);
  }

  const Job job{problem,
                direction,
                contraction,
                depth,
                plan,
                filter,
                Images(simd, operands.source, problem.channels_last),
                Results(simd, operands, problem.channels_last)};
  runtime.run_workers(plan.tasks(contraction), [&](TaskQueue& queue) {
    Worker worker(runtime, job);
    for (int64_t task; queue.take(task);) worker.run(task);
  });
}

}  // namespace ortgrad::cpu
