#include "cpu/batch_norm/channel_blocks.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/runtime/non_temporal.h"

namespace ortgrad::cpu {
namespace {

// The limits on a task's elements. It must be long enough to pay for its partial sums and for
// starting the hardware prefetcher, and a still longer one gains nothing.
constexpr int64_t kLeastTask = 1 << 15, kLargestTask = 1 << 17;
constexpr int64_t kEnoughTasks = 128, kEnoughGroups = 32;
constexpr int64_t kCachedElements = 1 << 19;
constexpr int64_t kStretch = 512;  // This many contiguous elements are worth reading together.
constexpr int64_t kLeastColumns = 128, kLeastRows = 128;
constexpr int64_t kLeastSamples = 16, kMostSamples = 32;

// An extent cut into pieces of about `most`. No piece is shorter than a strip of two vectors,
// unless the whole extent is.
struct Pieces {
  static constexpr int64_t kUnit = 32;

  Pieces(int64_t extent, int64_t most) : extent(extent), count(ceil_div(extent, most)) {}
  Range operator[](int64_t i) const { return {start(i), start(i + 1) - start(i)}; }
  int64_t start(int64_t i) const {
    const int64_t units = extent / kUnit;
    return i == count ? extent : (units / count * i + std::min(i, units % count)) * kUnit;
  }

  int64_t extent, count;
};

}  // namespace

ChannelGroup::ChannelGroup(Runtime& runtime, const ChannelLayout& layout, Range channels,
                           bool parallel)
    : runtime_(runtime),
      layout_(layout),
      channels_(channels),
      parallel_(parallel),
      by_planes_(layout.inner >= 2 * runtime.simd().lanes) {
  const int64_t elements = channels.count * layout.per_channel();
  if (elements == 0) return;
  const int64_t task =
      parallel ? std::clamp(elements / kEnoughTasks, kLeastTask, kLargestTask) : elements;
  by_planes_ ? cut_planes(task) : cut_columns(task);
}

void ChannelGroup::cut_planes(int64_t task_elements) {
  const int64_t inner = layout_.inner, row_stride = layout_.channels * inner;
  const Pieces pieces(inner, task_elements);
  const Blocks planes = Blocks::balanced(channels_.count, ceil_div(kStretch, inner));
  const Blocks rows = Blocks::balanced(layout_.outer, task_elements / (inner * planes.size));
  slots_ = channels_.count;
  parts_ = rows.count() * pieces.count;
  for (int64_t task = 0; task < parts_ * planes.count(); ++task) {
    Digits digits(task);
    const int64_t piece = digits.next(pieces.count);
    const Range plane = digits.next(planes), row = rows[digits.rest()], span = pieces[piece];
    const int64_t offset =
        row.first * row_stride + (channels_.first + plane.first) * inner + span.first;
    tasks_.push_back({{offset, row.count, row_stride, plane.count, inner, span.count},
                      plane.first,
                      digits.rest() * pieces.count + piece});
  }
}

// Cuts the tensor into tasks for the column kernels. Short rows that are adjacent in memory are
// joined, into whole strips if possible.
void ChannelGroup::cut_columns(int64_t task_elements) {
  const int64_t width = channels_.count * layout_.inner, strip = 2 * runtime_.simd().lanes;
  int64_t joined = 1;
  if (channels_.count == layout_.channels) {
    const int64_t period = strip / std::gcd(width, strip);
    joined = round_up(ceil_div(kLeastColumns, width), period * width <= kMostColumns ? period : 1);
    joined = std::min(joined, layout_.outer);
  }
  slots_ = joined * width;
  const int64_t start = channels_.first * layout_.inner;
  const int64_t row_stride = joined * layout_.channels * layout_.inner;
  const Pieces pieces(slots_, kMostColumns - 2 * Pieces::kUnit);
  const Blocks rows = Blocks::balanced(layout_.outer / joined,
                                       std::max(kLeastRows, task_elements / pieces[0].count), 4);
  const auto add_part = [&](Range row, const Pieces& columns) {
    for (int64_t i = 0; i < columns.count; ++i) {
      const Range span = columns[i];
      const int64_t offset = start + row.first * row_stride + span.first;
      tasks_.push_back({{offset, row.count, row_stride, 1, 0, span.count}, span.first, parts_});
    }
    ++parts_;
  };
  for (int64_t i = 0; i < rows.count(); ++i) add_part(rows[i], pieces);
  if (const int64_t rest = layout_.outer % joined) {
    add_part({rows.extent, 1}, Pieces(rest * width, kMostColumns));
  }
}

// Calls `visit(slot, channel)`.
template <class Visit>
void ChannelGroup::for_each_slot(Visit visit) const {
  const int64_t repeats = by_planes_ ? 1 : layout_.inner;
  for (int64_t slot = 0; slot < slots_;) {
    for (int64_t channel = 0; channel < channels_.count; ++channel) {
      for (int64_t i = 0; i < repeats; ++i) visit(slot++, channel);
    }
  }
}

std::vector<float> ChannelGroup::by_slot(const std::vector<float>& values) const {
  std::vector<float> slots(slots_);
  for_each_slot([&](int64_t slot, int64_t c) {
    slots[slot] = std::isnan(values[c]) ? std::numeric_limits<float>::quiet_NaN() : values[c];
  });
  return slots;
}

void ChannelGroup::run(const std::function<void(int64_t)>& task) const {
  if (parallel_) return runtime_.run_tasks(tasks_.size(), task);
  for (size_t i = 0; i < tasks_.size(); ++i) task(i);
}

std::vector<float> ChannelGroup::sample_means(const Tensor& x) const {
  const auto [outer, channels, inner] = layout_;
  const int64_t count =
      std::min(kMostSamples, outer >= kLeastSamples ? outer : std::max(outer, inner));
  const int64_t steps = std::max<int64_t>(count - 1, 1);
  const int64_t diagonal = (outer - 1) / steps * channels * inner + (inner - 1) / steps;
  const int64_t stride = round_up(channels_.count, runtime_.simd().lanes);
  std::vector<float> samples(count * stride);
  runtime_.simd().load({x.at(channels_.first * inner), x.at(x.size()), x.type, count,
                        channels_.count, diagonal, inner},
                       samples.data(), stride);
  std::vector<double> totals(channels_.count);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t c = 0; c < channels_.count; ++c) totals[c] += samples[i * stride + c];
  }
  std::vector<float> means;
  for (double total : totals) means.push_back(std::isfinite(total) ? total / count : 0);
  return means;
}

uint16_t* ChannelGroup::reserve_mask_bits(Workspace& workspace) const {
  const int64_t pair = 2 * runtime_.simd().lanes;
  const auto in_whole_pairs = [&](const Task& task) {
    const ChannelBlock& block = task.block;
    return (block.offset | block.row_stride | block.plane_stride | block.length) % pair == 0;
  };
  if (!parallel_ || !std::all_of(tasks_.begin(), tasks_.end(), in_whole_pairs)) return nullptr;
  return reinterpret_cast<uint16_t*>(
      workspace.reserve(layout_.channels * layout_.per_channel() / pair));
}

ChannelSums ChannelGroup::sum(const ChannelOperands& operands,
                              const std::vector<float>& center) const {
  const StreamingKernels& simd = runtime_.simd().streaming;
  const std::vector<float> centers = by_slot(center);
  // Each part has its sums, then its products, then a gap that prevents false sharing.
  const int64_t part_size = 2 * slots_ + 8;
  std::vector<double> partial(parts_ * part_size);
  run([&](int64_t index) {
    const Task& task = tasks_[index];
    double* sums = &partial[task.part * part_size + task.first_slot];
    (by_planes_ ? simd.sum_planes : simd.sum_columns)(
        operands, task.block, &centers[task.first_slot], sums, sums + slots_);
  });

  for (int64_t part = 1; part < parts_; ++part) {
    for (int64_t i = 0; i < 2 * slots_; ++i) partial[i] += partial[part * part_size + i];
  }
  ChannelSums total{std::vector<double>(channels_.count), std::vector<double>(channels_.count)};
  for_each_slot([&](int64_t slot, int64_t c) {
    total.sums[c] += partial[slot];
    total.products[c] += partial[slots_ + slot];
  });
  return total;
}

void ChannelGroup::map(const ChannelOperands& operands,
                       const ChannelCoefficients& coefficients) const {
  const StreamingKernels& simd = runtime_.simd().streaming;
  const std::vector<float> center = by_slot(coefficients.center), gain = by_slot(coefficients.gain);
  const std::vector<float> offset = by_slot(coefficients.offset);
  const std::vector<float> dy_gain = by_slot(coefficients.dy_gain);
  const int64_t elements = layout_.channels * layout_.per_channel();
  run([&](int64_t index) {
    // Take the tasks in reverse, because the cache holds what was read or written last.
    const Task& task = tasks_[tasks_.size() - 1 - index];
    const int64_t slot = task.first_slot;
    const ChannelBlock& block = task.block;
    const bool non_temporal =
        use_non_temporal_stores(operands.out, operands.type, elements,
                                {block.offset, block.row_stride, block.plane_stride, block.length});
    (by_planes_ ? simd.map_planes : simd.map_columns)(
        operands, block, {&center[slot], &gain[slot], &offset[slot], &dy_gain[slot], non_temporal});
  });
}

void for_each_channel_group(Runtime& runtime, const ChannelLayout& layout,
                            const std::function<void(const ChannelGroup&)>& body) {
  const int64_t each = std::max<int64_t>(layout.per_channel(), 1);
  const int64_t stretch = ceil_div(kStretch, std::max<int64_t>(layout.inner, 1));
  const Blocks groups = Blocks::balanced(layout.channels, std::max(stretch, kLeastTask / each));
  const int64_t elements = groups.size * each;
  if (elements > (groups.count() >= kEnoughGroups ? kCachedElements : 2 * kLeastTask)) {
    return body(ChannelGroup(runtime, layout, {0, layout.channels}, true));
  }
  runtime.run_tasks(groups.count(),
                    [&](int64_t i) { body(ChannelGroup(runtime, layout, groups[i], false)); });
}

ChannelSums sum_channels(Runtime& runtime, const ChannelLayout& layout, const Tensor& x,
                         const Tensor& dy, const float* center) {
  return ChannelGroup(runtime, layout, {0, layout.channels}, true)
      .sum({x.type, x.data, dy.data, nullptr, nullptr, 0, 0}, {center, center + layout.channels});
}

}  // namespace ortgrad::cpu
