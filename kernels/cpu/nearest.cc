// Both directions gather through index tables, so each element has one writer and one order.
// A tensor is seen as rows, each a line along the last resized axis of cells that are copied whole.
#include "cpu/nearest.h"

#include <cstring>
#include <numeric>

#include "cpu/blocks.h"
#include "cpu/streaming_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kTaskElements = 16384;

using Table = std::vector<int64_t>;

struct Axis {
  int64_t input, output;
  int64_t x_stride, y_stride;
  Table table;
};

struct Geometry {
  std::vector<Axis> row_axes;
  Axis line;
  int64_t cell = 1;

  // The tables hold each output's source.
  explicit Geometry(const NearestProblem& problem) {
    size_t rank = problem.x_shape.size();
    while (rank > 1 && problem.copies(rank - 1)) cell *= problem.x_shape[--rank];
    row_axes.resize(rank);
    int64_t x_stride = cell, y_stride = cell;
    for (size_t i = rank; i-- > 0;) {
      row_axes[i] = {problem.x_shape[i], problem.y_shape[i], x_stride, y_stride,
                     problem.source_indices(i)};
      x_stride *= problem.x_shape[i];
      y_stride *= problem.y_shape[i];
    }
    line = std::move(row_axes.back());
    row_axes.pop_back();
  }

  // Afterwards input i is read by the outputs from table[i] up to table[i + 1].
  void invert() {
    invert(line);
    for (Axis& axis : row_axes) invert(axis);
  }

 private:
  static void invert(Axis& axis) {
    Table bounds(axis.input + 1);
    for (int64_t source : axis.table) ++bounds[source + 1];
    std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    axis.table = std::move(bounds);
  }
};

// Walks the rows of X or of Y in order, without dividing.
class RowCursor {
 public:
  RowCursor(const std::vector<Axis>& axes, int64_t Axis::* extent, int64_t row)
      : axes_(axes), extent_(extent), index_(axes.size()) {
    Digits digits(row);
    for (size_t i = axes.size(); i-- > 0;) index_[i] = digits.next(axes[i].*extent);
  }

  void advance() {
    for (size_t i = axes_.size(); i-- > 0 && ++index_[i] == axes_[i].*extent_;) index_[i] = 0;
  }

  // For a row of Y: the offset of the row of X that it reads.
  int64_t source() const {
    int64_t offset = 0;
    for (size_t i = 0; i < axes_.size(); ++i) {
      offset += axes_[i].table[index_[i]] * axes_[i].x_stride;
    }
    return offset;
  }

  // For a row of X, with inverted tables: appends the offsets of the rows of Y that read it.
  void list_readers(Table& offsets, size_t axis = 0, int64_t offset = 0) const {
    if (axis == axes_.size()) return offsets.push_back(offset);
    const Table& bounds = axes_[axis].table;
    for (int64_t j = bounds[index_[axis]]; j < bounds[index_[axis] + 1]; ++j) {
      list_readers(offsets, axis + 1, offset + j * axes_[axis].y_stride);
    }
  }

 private:
  const std::vector<Axis>& axes_;
  int64_t Axis::* extent_;
  Table index_;
};

// Cuts rows of `length` cells into tasks. `weight` is the number of elements moved for each cell.
struct Tasks {
  Blocks spans, rows;

  Tasks(int64_t row_count, int64_t length, int64_t weight)
      : spans(Blocks::balanced(length, kTaskElements / weight)),
        rows(Blocks::balanced(row_count, kTaskElements / (weight * spans.size))) {}
  int64_t count() const { return spans.count() * rows.count(); }
};

template <class T>
void gather_cells(const T* from, const int64_t* sources, int64_t count, int64_t cell, T* to) {
  if (cell == 1) {
    for (int64_t j = 0; j < count; ++j) to[j] = from[sources[j]];
    return;
  }
  for (int64_t j = 0; j < count; ++j) {
    std::memcpy(to + j * cell, from + sources[j] * cell, cell * sizeof(T));
  }
}

template <class T>
void resize(Runtime& runtime, const Geometry& geometry, const Tensor& x, const Tensor& y) {
  const int64_t cell = geometry.cell, row_size = geometry.line.output * cell;
  const Tasks tasks(y.size() / row_size, geometry.line.output, cell);
  runtime.run_tasks(tasks.count(), [&](int64_t task) {
    Digits digits(task);
    const Range span = digits.next(tasks.spans), rows = digits.next(tasks.rows);
    RowCursor cursor(geometry.row_axes, &Axis::output, rows.first);
    int64_t previous = -1;
    for (int64_t row = rows.first; row < rows.end(); ++row, cursor.advance()) {
      T* to = y.as<T>() + row * row_size + span.first * cell;
      const int64_t source = cursor.source();
      if (source == previous) {
        std::memcpy(to, to - row_size, span.count * cell * sizeof(T));
      } else {
        gather_cells(x.as<T>() + source, &geometry.line.table[span.first], span.count, cell, to);
      }
      previous = source;
    }
  });
}

// Computes spans of dX's rows.
class GradientWorker {
 public:
  GradientWorker(Runtime& runtime, const Geometry& geometry, const Tensor& dy, const Tensor& dx)
      : simd_(runtime.simd()),
        geometry_(geometry),
        bounds_(geometry.line.table),
        dy_(dy),
        dx_(dx),
        summed_(runtime),
        folded_(runtime) {}

  void run(Range rows, Range span) {
    const int64_t cell = geometry_.cell;
    const bool pairs = cell == 1 && doubles(span);
    RowCursor cursor(geometry_.row_axes, &Axis::input, rows.first);
    for (int64_t row = rows.first; row < rows.end(); ++row, cursor.advance()) {
      readers_.clear();
      cursor.list_readers(readers_);
      const int64_t to = (row * geometry_.line.input + span.first) * cell;
      if (cell >= simd_.lanes) {
        sum_cells(span, to);
      } else if (pairs) {
        simd_.streaming.sum_pairs(sum_lines(span), span.count, dx_.type, dx_.at(to));
      } else {
        fold(sum_lines(span), span, to);
      }
    }
  }

 private:
  bool doubles(Range span) const {
    for (int64_t i = span.first; i < span.end(); ++i) {
      if (bounds_[i + 1] - bounds_[i] != 2) return false;
    }
    return true;
  }

  void sum_readers(int64_t first_cell, int64_t repeats, int64_t length, DType type, void* out) {
    simd_.streaming.sum_rows({dy_.type, dy_.at(first_cell * geometry_.cell), readers_.data(),
                              static_cast<int64_t>(readers_.size()), repeats, length, type, out});
  }

  // Cells that fill a vector are summed straight into dX.
  void sum_cells(Range span, int64_t to) {
    for (int64_t i = span.first; i < span.end(); ++i, to += geometry_.cell) {
      sum_readers(bounds_[i], bounds_[i + 1] - bounds_[i], geometry_.cell, dx_.type, dx_.at(to));
    }
  }

  // Smaller cells are summed across rows first, where the data is contiguous.
  const float* sum_lines(Range span) {
    const int64_t length = (bounds_[span.end()] - bounds_[span.first]) * geometry_.cell;
    float* line = summed_.reserve(length);
    sum_readers(bounds_[span.first], 1, length, DType::kFloat32, line);
    return line;
  }

  void fold(const float* line, Range span, int64_t to) {
    const int64_t cell = geometry_.cell, count = span.count * cell;
    float* folded = folded_.reserve(round_up(count, simd_.lanes));
    for (int64_t i = 0; i < span.count; ++i) {
      const int64_t length = (bounds_[span.first + i + 1] - bounds_[span.first + i]) * cell;
      for (int64_t lane = 0; lane < cell; ++lane) {
        double total = 0;
        for (int64_t j = lane; j < length; j += cell) total += line[j];
        folded[i * cell + lane] = static_cast<float>(total);
      }
      line += length;
    }
    simd_.store(folded, 0, {dx_.at(to), dx_.at(to + count), dx_.type, 1, count, 0, 1});
  }

  const Microkernels& simd_;
  const Geometry& geometry_;
  const Table& bounds_;
  const Tensor &dy_, &dx_;
  Table readers_;
  Workspace summed_, folded_;
};

}  // namespace

void nearest_interp(Runtime& runtime, const NearestProblem& problem, const Tensor& x,
                    const Tensor& y) {
  if (y.size() == 0) return;
  (element_bytes(x.type) == 4 ? resize<uint32_t> : resize<uint16_t>)(runtime, Geometry(problem), x,
                                                                     y);
}

void nearest_interp_grad(Runtime& runtime, const NearestProblem& problem, const Tensor& dy,
                         const Tensor& dx) {
  if (dx.size() == 0) return;
  if (dy.size() == 0) {
    std::memset(dx.data, 0, dx.size() * element_bytes(dx.type));
    return;
  }
  Geometry geometry(problem);
  geometry.invert();
  const int64_t length = geometry.line.input;
  const Tasks tasks(dx.size() / (length * geometry.cell), length,
                    geometry.cell * ceil_div(dy.size(), dx.size()));
  runtime.run_workers(tasks.count(), [&](TaskQueue& queue) {
    GradientWorker worker(runtime, geometry, dy, dx);
    for (int64_t task; queue.take(task);) {
      Digits digits(task);
      const Range span = digits.next(tasks.spans);
      worker.run(digits.next(tasks.rows), span);
    }
  });
}

}  // namespace ortgrad::cpu
