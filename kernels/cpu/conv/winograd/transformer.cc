#include "cpu/conv/winograd/transformer.h"

namespace ortgrad::cpu::winograd {

// The three passes of a transform. The first axis is transformed between the cells and `planes_`.
// Then, one plane at a time so as to stay in L1, the second is transformed between that plane and
// `rows_`, and the third between `rows_` and the matrices. If one of the first two axes has a
// single point, its pass is skipped.
class Transformer::Passes {
 public:
  Passes(Transformer& owner, Operand operand, const Staged& cells, const Matrices& matrices)
      : owner_(owner), operand_(operand), cells_(cells), planes_(cells), matrices_(matrices) {
    const int64_t row_floats = cells.runs * cells.run_length;
    if (owner.points(0) > 1) {
      const int64_t plane_floats = transform(1).cells * row_floats;
      planes_ =
          dense(in_place() ? cells.data : owner.planes_.reserve(owner.points(0) * plane_floats));
    }
    if (owner.points(1) > 1) {
      const bool alone = in_place() && owner.points(0) == 1;
      rows_ = dense(alone ? cells.data : owner.rows_.reserve(owner.points(1) * row_floats));
    }
  }

  using Way = void (*Transform::*)(const Pass&);

  void across_planes(Way way) const {
    if (!has_pass(0)) return;
    const auto lines = [](const Staged& side) {
      return Lines{side.data, side.cell_steps[0], side.cell_steps[1], side.item_step};
    };
    run(0, way,
        {lines(cells_), lines(planes_), transform(1).cells, cells_.runs, cells_.run_length});
  }

  void across_rows(Way way, int64_t plane) const {
    if (!has_pass(1)) return;
    const auto lines = [](const Staged& side) {
      return Lines{side.data, side.cell_steps[1], 0, side.item_step};
    };
    run(1, way, {lines(plane_at(plane)), lines(rows_), 1, cells_.runs, cells_.run_length});
  }

  void along_rows(Way way, int64_t plane) const {
    const Staged rows = owner_.points(1) == 1 ? plane_at(plane) : rows_;
    const int64_t row_step = owner_.points(2) * matrices_.point_step;
    run(2, way,
        {{rows.data, rows.cell_steps[2], rows.cell_steps[1], rows.item_step},
         {matrices_.data + plane * owner_.points(1) * row_step, matrices_.point_step, row_step,
          matrices_.pitch},
         owner_.points(1),
         rows.items,
         rows.channels});
  }

 private:
  const Transform& transform(int axis) const { return owner_.tiles_.axes[axis].scheme->*operand_; }
  bool has_pass(int axis) const {
    return owner_.points(axis) > 1 &&
           !(cells_.outer_transformed && axis == owner_.tiles_.outer_axis());
  }
  bool in_place() const { return cells_.runs == 1; }

  Staged dense(float* data) const {
    Staged side = cells_;
    side.data = data;
    side.cell_steps[1] = side.runs * side.run_length;
    side.cell_steps[0] = transform(1).cells * side.cell_steps[1];
    if (side.runs > 1) side.item_step = side.run_length;
    return side;
  }

  Staged plane_at(int64_t plane) const {
    Staged side = planes_;
    side.data += plane * side.cell_steps[0];
    return side;
  }

  void run(int axis, Way way, Pass pass) const {
    if (cells_.reversed) {
      pass.cells.data += (transform(axis).cells - 1) * pass.cells.element;
      pass.cells.element = -pass.cells.element;
    }
    (transform(axis).*way)(pass);
  }

  const Transformer& owner_;
  const Operand operand_;
  const Staged cells_;
  Staged planes_, rows_{};
  const Matrices matrices_;
};

// The outermost pass works in place, so there is room for its points too.
float* Transformer::stage(Operand operand, int64_t row_floats) {
  const auto cells = [&](int axis) { return (tiles_.axes[axis].scheme->*operand).cells; };
  const int64_t rows =
      points(0) > 1 ? std::max(points(0), cells(0)) * cells(1) : std::max(points(1), cells(1));
  return staged_.reserve(rows * row_floats);
}

void Transformer::transform_input(Operand operand, const Staged& cells, const Matrices& matrices) {
  const Passes passes(*this, operand, cells, matrices);
  passes.across_planes(&Transform::transform_input);
  for (int64_t plane = 0; plane < points(0); ++plane) {
    passes.across_rows(&Transform::transform_input, plane);
    passes.along_rows(&Transform::transform_input, plane);
  }
}

void Transformer::transform_output(Operand operand, const Matrices& matrices, const Staged& cells) {
  const Passes passes(*this, operand, cells, matrices);
  for (int64_t plane = 0; plane < points(0); ++plane) {
    passes.along_rows(&Transform::transform_output, plane);
    passes.across_rows(&Transform::transform_output, plane);
  }
  passes.across_planes(&Transform::transform_output);
}

}  // namespace ortgrad::cpu::winograd
