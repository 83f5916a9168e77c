#include "cpu/conv/direct/packed_filter.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kTaskFloats = 16384;
constexpr int64_t kFilterFloats = 32768;

Blocks cut_panels(const Microkernels& simd, const CorrelatePlan& plan) {
  const int64_t columns = plan.contraction.column.extent;
  if (plan.lanes == Lanes::kDepth) return {columns, columns};
  return {columns, std::min(simd.nr, round_up(columns, simd.lanes))};
}

}  // namespace

PackedFilter::PackedFilter(Runtime& runtime, const CorrelatePlan& plan,
                           const CorrelateOperands& operands)
    : simd_(runtime.simd()),
      plan_(plan),
      contraction_(plan.contraction),
      filter_(operands.filter),
      data_type_(operands.source.type),
      dots_(plan.lanes == Lanes::kDepth),
      panels_(cut_panels(simd_, plan)),
      panel_floats_(contraction_.taps *
                    round_up(plan.steps(plan.depth.size), dots_ ? simd_.lanes : 1) * panels_.size) {
  if (filter_.size() == 0 || (!operands.cache && plan.tiling.count() == 1)) return;
  // The least exponent follows the values, so that a cache keeps it too.
  const int64_t count = offset({contraction_.set.extent, {}, {}});
  const PackingForm form{"direct", {plan.depth.size, dots_, plan.pairs}};
  values_.emplace(runtime, operands.cache, form, count + 1, [&](float* to) {
    pack_all(runtime, to);
    to[count] = least_.value();
  });
  least_.note(values_->data()[count]);
}

FilterBlock PackedFilter::block(const ChannelPart& part, Scratch& scratch) const {
  FilterBlock block = layout(part);
  if (values_) {
    block.data = values_->data() + offset(part);
  } else if (part.depth.count > 0) {
    float* packed = scratch.block.reserve(floats(part));
    pack(part, scratch, packed);
    block.data = packed;
  }
  return block;
}

int64_t PackedFilter::block_columns() const {
  return std::max<int64_t>(kFilterFloats / panel_floats_, 1) * panels_.size;
}

void PackedFilter::list_prefetches(const ChannelPart& part, PrefetchList& prefetches) const {
  if (values_) return prefetches.add(values_->data() + offset(part), floats(part) * sizeof(float));
  if (part.depth.count == 0) return;
  FilterRows(contraction_, part, 0).for_each_run(filter_, [&](const MatrixView& run, int64_t) {
    prefetches.add(run);
  });
}

int64_t PackedFilter::offset(const ChannelPart& part) const {
  const int64_t block = part.set * plan_.depth.count() + part.depth.first / plan_.depth.size;
  return (block * panels_.count() + part.columns.first / panels_.size) * panel_floats_;
}

int64_t PackedFilter::floats(const ChannelPart& part) const {
  return ceil_div(part.columns.count, panels_.size) * panel_floats_;
}

FilterBlock PackedFilter::layout(const ChannelPart& part) const {
  if (!dots_)
    return {nullptr, plan_.steps(part.depth.count) * panels_.size, panels_.size,
            panel_floats_ / panels_.size};
  const Contraction turned = contraction_.turned();
  const FilterRows rows(turned, {part.set, part.columns, part.depth},
                        round_up(part.depth.count, simd_.lanes));
  return {nullptr, rows.tap_step(), simd_.lanes, rows.channel_step()};
}

void PackedFilter::pack_all(Runtime& runtime, float* to) const {
  const int64_t panels = contraction_.set.extent * panels_.count() * plan_.depth.count();
  const Blocks tasks = Blocks::balanced(panels, kTaskFloats / panel_floats_);
  runtime.run_workers(
      {tasks.count(), cycles_to_stream(2 * panels * panel_floats_)}, [&](TaskQueue& queue) {
        Scratch scratch(runtime);
        for (int64_t task; queue.take(task);) {
          for (int64_t panel = tasks[task].first; panel < tasks[task].end(); ++panel) {
            Digits digits(panel);
            const Range columns = digits.next(panels_), depth = digits.next(plan_.depth);
            const ChannelPart part{digits.rest(), depth, columns};
            pack(part, scratch, to + offset(part));
          }
        }
      });
}

void PackedFilter::pack(const ChannelPart& part, Scratch& scratch, float* to) const {
  for (int64_t first = part.columns.first; first < part.columns.end();
       first += panels_.size, to += panel_floats_) {
    const Range columns{first, std::min(panels_.size, part.columns.end() - first)};
    if (plan_.pairs) {
      pack_pairs({part.set, part.depth, columns}, scratch, to);
      continue;
    }
    pack_panel({part.set, part.depth, columns}, scratch, to);
    if (filter_.type != data_type_) simd_.round(to, panel_floats_, data_type_);
  }
}

// Packs one panel tap by tap, so that the microkernel reads it from start to end. A filter whose
// taps are innermost is first widened in its own order, because that copies it in long runs.
void PackedFilter::pack_panel(const ChannelPart& part, Scratch& scratch, float* to) const {
  if (dots_) {
    const Contraction turned = contraction_.turned();
    return FilterRows(turned, {part.set, part.columns, part.depth},
                      round_up(part.depth.count, simd_.lanes))
        .load(simd_, filter_, to);
  }
  const FilterRows rows(contraction_, part, panels_.size);
  const int64_t tap_step = layout(part).tap_step;
  if (rows.tap_step() == tap_step) return rows.load(simd_, filter_, to);
  float* unordered = scratch.rows.reserve(panel_floats_);
  rows.load(simd_, filter_, unordered);
  for (int64_t tap = 0; tap < contraction_.taps; ++tap) {
    simd_.load(
        {unordered + tap * rows.tap_step(), unordered + panel_floats_, DType::kFloat32,
         part.depth.count, round_up(part.columns.count, simd_.lanes), rows.channel_step(), 1},
        to + tap * tap_step, panels_.size);
  }
}

void PackedFilter::pack_pairs(const ChannelPart& part, Scratch& scratch, float* to) const {
  const int64_t pitch = panels_.size, columns = part.columns.count;
  const int64_t floats = contraction_.taps * part.depth.count * pitch;
  const FilterRows rows(contraction_, part, pitch);
  float* from = scratch.rows.reserve(floats);
  rows.load(simd_, filter_, from);
  if (filter_.type != data_type_) simd_.round(from, floats, data_type_);
  const PairKernels& kernels = *pair_kernels(simd_);
  const int64_t step = rows.channel_step(), tap_step = layout(part).tap_step;
  for (int64_t tap = 0; tap < contraction_.taps; ++tap, from += rows.tap_step(), to += tap_step) {
    join_adjacent_rows(kernels, from, step, part.depth.count, columns, to, pitch, least_);
  }
}

}  // namespace ortgrad::cpu
