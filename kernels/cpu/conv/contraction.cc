#include "cpu/conv/contraction.h"

namespace ortgrad::cpu {

Contraction Contraction::within_groups(const ConvProblem& problem, Direction direction) {
  const int64_t inputs = problem.in_channels / problem.groups;
  const int64_t outputs = problem.out_channels / problem.groups;
  const int64_t taps = problem.taps();
  const int64_t tap_stride = problem.filter_channels_last ? inputs : 1;
  const int64_t input_stride = problem.filter_channels_last ? 1 : taps;
  const int64_t output_stride = inputs * taps, group_stride = outputs * output_stride;
  if (direction == Direction::kForward) {
    return {{problem.groups, inputs, outputs, group_stride},
            {inputs, 1, 0, input_stride},
            {outputs, 0, 1, output_stride},
            taps,
            tap_stride};
  }
  return {{problem.groups, outputs, inputs, group_stride},
          {outputs, 1, 0, output_stride},
          {inputs, 0, 1, input_stride},
          taps,
          tap_stride};
}

Contraction Contraction::across_groups() const { return {column, depth, set, taps, tap_stride}; }

Channels Contraction::source_channels(const ChannelPart& part) const {
  const int64_t first =
      part.set * set.source + part.depth.first * depth.source + part.columns.first * column.source;
  if (per_lane()) return {first, column.source, part.columns.count};
  return {first, depth.source, part.depth.count};
}

Channels Contraction::result_channels(const ChannelPart& part) const {
  return {part.set * set.result + part.columns.first * column.result, column.result,
          part.columns.count};
}

FilterRows::FilterRows(const Contraction& contraction, const ChannelPart& part, int64_t pitch)
    : contraction_(contraction),
      part_(part),
      pitch_(pitch),
      taps_inner_(contraction.taps > 1 && contraction.tap_stride <= contraction.depth.filter) {}

void FilterRows::for_each_run(const Tensor& filter,
                              const std::function<void(const MatrixView&, int64_t)>& move) const {
  struct Loop {
    int64_t count, stride;
  } inner{part_.depth.count, contraction_.depth.filter},
      outer{contraction_.taps, contraction_.tap_stride};
  if (taps_inner_) std::swap(inner, outer);
  if (outer.stride == inner.count * inner.stride) {
    inner.count *= outer.count;
    outer.count = 1;
  }
  const int64_t first = part_.set * contraction_.set.filter +
                        part_.depth.first * contraction_.depth.filter +
                        part_.columns.first * contraction_.column.filter;
  const void* end = filter.at(filter.size());
  for (int64_t i = 0; i < outer.count; ++i) {
    move(MatrixView{filter.at(first + i * outer.stride), end, filter.type, inner.count,
                    part_.columns.count, inner.stride, contraction_.column.filter},
         i * inner.count * pitch_);
  }
}

void FilterRows::load(const Microkernels& simd, const Tensor& filter, float* to) const {
  for_each_run(filter, [&](const MatrixView& run, int64_t at) { simd.load(run, to + at, pitch_); });
}

void FilterRows::store(const Microkernels& simd, const float* from, const Tensor& filter) const {
  for_each_run(filter,
               [&](const MatrixView& run, int64_t at) { simd.store(from + at, pitch_, run); });
}

}  // namespace ortgrad::cpu
