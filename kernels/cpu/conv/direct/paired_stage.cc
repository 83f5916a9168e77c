#include "cpu/conv/direct/paired_stage.h"

namespace ortgrad::cpu {

Pixels PairedStage::load_channel_pairs(const Window& window, Channels channels, bool seen) {
  Pixels patch = first_.load(window, channels);
  if (staging_ == Staging::kNone) {
    const auto note = [&](const MatrixView& line, int64_t, int64_t) {
      least_.note(kernels_.least_exponent(line.data, line.rows, line.columns, line.row_stride));
    };
    if (!seen) images_.for_each_line(window, channels, note);
    patch.strides.image /= 2;
    for (int64_t& stride : patch.strides.axes) stride /= 2;
    return patch;
  }
  float* planes = patch.floats();
  const int64_t step = patch.strides.channel;
  join_adjacent_rows(kernels_, planes, step, channels.count, window.pixels(), planes, step, least_);
  return patch;
}

void PairedStage::join(const Pixels& first, const Pixels& second, int64_t pixels,
                       int64_t channels) {
  const auto join_rows = [&](int64_t rows, int64_t columns, int64_t stride) {
    least_.note(kernels_.join(first.floats(), second.floats(), stride, rows, columns,
                              first.floats(), stride));
  };
  if (staging_ == Staging::kPlanes) return join_rows(channels, pixels, first.strides.channel);
  if (staging_ == Staging::kDense) return join_rows(1, pixels * channels, 0);
  join_rows(pixels, channels, first.strides.axes.back());
}

}  // namespace ortgrad::cpu
