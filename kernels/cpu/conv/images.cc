#include "cpu/conv/images.h"

namespace ortgrad::cpu {
namespace {

template <class Body>
void for_each_coordinate(const AxisWindow& axis, Body body) {
  for (const Run& run : axis.runs) {
    for (int64_t i = 0; i < run.count; ++i) body(run.first + i * run.step);
  }
}

// Returns the steps of a run that fall inside an axis of `size` cells.
Range inside(const Run& run, int64_t size) {
  const auto steps_before = [&](int64_t bound) {
    return bound <= run.first ? 0 : std::min(run.count, ceil_div(bound - run.first, run.step));
  };
  return {steps_before(0), steps_before(size) - steps_before(0)};
}

}  // namespace

// Joins lines that continue each other, so that narrow images are still moved in whole vectors.
template <class Move>
class Images::LineJoiner {
 public:
  explicit LineJoiner(Move move) : move_(move) {}
  ~LineJoiner() { flush(); }

  void add(const Line& line) {
    const bool follows = pending_.count > 0 && line.staged == pending_.staged + pending_.count;
    if (follows && pending_.count == 1 && line.count == 1) {
      pending_.step = line.offset - pending_.offset;
    }
    if (follows && (line.count == 1 || line.step == pending_.step) &&
        line.offset == pending_.offset + pending_.count * pending_.step) {
      pending_.count += line.count;
      return;
    }
    flush();
    pending_ = line;
  }

 private:
  void flush() {
    if (pending_.count > 0) move_(pending_);
  }

  Move move_;
  Line pending_{};
};

int64_t pixel_pitch(const Microkernels& simd, int64_t channels) {
  const int64_t pitch = round_up(std::max<int64_t>(channels, 1), simd.lanes);
  return pitch % 64 == 0 ? pitch + 16 : pitch;
}

Images::Images(const Microkernels& simd, const Tensor& tensor, bool channels_last)
    : simd_(simd), tensor_(tensor), end_(tensor.at(tensor.size())) {
  const Shape& shape = tensor.shape;
  const size_t rank = shape.size() - 2;
  std::copy_n(shape.begin() + (channels_last ? 1 : 2), rank, sizes_.end() - rank);
  const int64_t channels = channels_last ? shape.back() : shape[1];
  const int64_t pixels = sizes_[0] * sizes_[1] * sizes_[2];
  image_stride_ = channels * pixels;
  pixel_stride_ = channels_last ? channels : 1;
  channel_stride_ = channels_last ? 1 : pixels;
}

int64_t Images::offset(int64_t image, int64_t depth, int64_t row, int64_t column) const {
  return image * image_stride_ + ((depth * sizes_[1] + row) * sizes_[2] + column) * pixel_stride_;
}

MatrixView Images::view(const Line& line, Channels channels) const {
  return {tensor_.at(line.offset + channels.first * channel_stride_),
          end_,
          tensor_.type,
          line.count,
          channels.count,
          line.step,
          channels.step * channel_stride_};
}

Strides Images::strides() const {
  return {image_stride_, {offset(0, 1, 0, 0), offset(0, 0, 1, 0), pixel_stride_}, channel_stride_};
}

int64_t Images::offset_of(const Tile& tile, Channels channels) const {
  const auto& [depths, rows, columns] = tile.axes;
  return offset(tile.images.first, depths.first, rows.first, columns.first) +
         channels.first * channel_stride_;
}

template <class Visit, class Pad>
void Images::walk_patch(const Window& window, Channels channels, Visit visit,
                        Pad visit_padding) const {
  if (channels.count == 0) return;
  const auto move = [&](const Line& line) {
    visit(view(line, channels), line.offset + channels.first * channel_stride_, line.staged);
  };
  LineJoiner<decltype(move)> lines(move);
  int64_t staged = 0;
  const auto pad = [&](int64_t pixels) {
    if (pixels > 0) visit_padding(Range{staged, pixels});
    staged += pixels;
  };
  const auto visit_row = [&](int64_t image, int64_t depth, int64_t row) {
    if (depth < 0 || depth >= sizes_[0] || row < 0 || row >= sizes_[1]) {
      return pad(window.axes[2].extent);
    }
    for (const Run& run : window.axes[2].runs) {
      const Range data = inside(run, sizes_[2]);
      pad(data.first);
      if (data.count > 0) {
        lines.add({offset(image, depth, row, run.first + data.first * run.step),
                   data.count > 1 ? run.step * pixel_stride_ : pixel_stride_, data.count, staged});
      }
      staged += data.count;
      pad(run.count - data.end());
    }
  };

  for (int64_t image = window.images.first; image < window.images.end(); ++image) {
    for_each_coordinate(window.axes[0], [&](int64_t depth) {
      for_each_coordinate(window.axes[1], [&](int64_t row) { visit_row(image, depth, row); });
    });
  }
}

void Images::load_patch(const Window& window, Channels channels, float* to, int64_t pitch) const {
  walk_patch(
      window, channels,
      [&](const MatrixView& line, int64_t, int64_t staged) {
        simd_.load(line, to + staged * pitch, pitch);
      },
      [&](Range pixels) { std::fill_n(to + pixels.first * pitch, pixels.count * pitch, 0.0f); });
}

void Images::for_each_line(const Window& window, Channels channels,
                           const LineVisitor& visit) const {
  walk_patch(window, channels, std::cref(visit), [](Range) {});
}

void Images::for_each_line(const Tile& tile, Channels channels, const LineVisitor& visit) const {
  const auto move = [&](const Line& line) {
    visit(view(line, channels), line.offset + channels.first * channel_stride_, line.staged);
  };
  LineJoiner<decltype(move)> lines(move);
  const auto& [depths, rows, columns] = tile.axes;
  int64_t staged = 0;
  for (int64_t image = tile.images.first; image < tile.images.end(); ++image) {
    for (int64_t depth = depths.first; depth < depths.end(); ++depth) {
      for (int64_t row = rows.first; row < rows.end(); ++row, staged += columns.count) {
        lines.add({offset(image, depth, row, columns.first), pixel_stride_, columns.count, staged});
      }
    }
  }
}

void Images::load_tile(const Tile& tile, Channels channels, float* to, int64_t pitch) const {
  for_each_line(tile, channels, [&](const MatrixView& line, int64_t, int64_t staged) {
    simd_.load(line, to + staged * pitch, pitch);
  });
}

}  // namespace ortgrad::cpu
