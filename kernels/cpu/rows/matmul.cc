// Batched products on the convolution's GEMM microkernel. That finds the rows of A and Y through
// offsets, so both stay in place. B is packed for each task, which also transposes and scales it.
#include "cpu/rows/matmul.h"

#include <array>
#include <limits>

namespace ortgrad::cpu {
namespace {

// A task's block of each size is at most this, so that its operands stay in the second-level cache.
constexpr int64_t kBlock = 256;
// Rows are cut finer until there are this many tasks, but a task must repay the packing of B.
constexpr int64_t kEnoughTasks = 12, kLeastRows = 48;
// Steps of a multiple of this many floats fall into few sets of the cache, and evict each other.
constexpr int64_t kConflictingStep = 128;

constexpr Epilogue no_epilogue() {
  Epilogue epilogue{};
  epilogue.highest = std::numeric_limits<float>::infinity();
  epilogue.lowest = -epilogue.highest;
  return epilogue;
}

MatrixView view_of(const Tensor& tensor, int64_t first, int64_t rows, int64_t columns,
                   int64_t row_stride, int64_t column_stride) {
  return {tensor.at(first), tensor.at(tensor.size()), tensor.type, rows, columns, row_stride,
          column_stride};
}

// Multiplies blocks, one after another, with one thread's scratch memory.
class Worker {
 public:
  Worker(Runtime& runtime, const MatMulProblem& problem, float alpha, const Tensor& a,
         const Tensor& b, const Tensor& y)
      : simd_(runtime.simd()),
        problem_(problem),
        alpha_(alpha),
        a_(a),
        b_(b),
        y_(y),
        packed_(runtime),
        staged_(runtime),
        sums_(runtime) {}

  void multiply(int64_t matrix, Range rows, Range columns) {
    const MatMulProblem& p = problem_;
    int64_t a = p.a.offset + rows.first * p.a.row_stride();
    int64_t b = p.b.offset + columns.first * p.b.column_stride();
    int64_t y = rows.first * p.y.row_stride() + columns.first;
    Digits digits(matrix);
    for (size_t axis = p.batch.size(); axis-- > 0;) {
      const int64_t index = digits.next(p.batch[axis]);
      a += index * p.a.strides[axis], b += index * p.b.strides[axis];
      y += index * p.y.strides[axis];
    }

    // A sum of several blocks is collected in scratch memory, whose rows are whole vectors.
    const Blocks depths = Blocks::balanced(p.depth, kBlock);
    const bool in_place = depths.count() == 1;
    const int64_t stride = in_place ? p.y.row_stride() : round_up(columns.count, simd_.lanes);
    for (int64_t row = 0; row < rows.count; ++row) c_rows_[row] = row * stride;
    PrefetchCursor nothing{};
    Segment segment{};
    IgemmArgs args{};
    args.rows = rows.count, args.columns = columns.count;
    args.c = in_place ? y_.at(y) : sums_.reserve(rows.count * stride);
    args.a_rows = a_rows_.data(), args.c_rows = c_rows_.data();
    args.segments = &segment, args.segment_count = 1, args.prefetch_cursor = &nothing;
    for (int64_t block = 0; block < depths.count(); ++block) {
      const Range depth = depths[block];
      segment.length = depth.count, args.accumulate = block > 0;
      set_left(args, a + depth.first * p.a.column_stride(), depth.count);
      pack_right(args, b + depth.first * p.b.row_stride(), depth.count);
      in_place ? store_exactly(args) : simd_.igemm(args);
    }
    if (in_place) return;
    simd_.store(sums_.data(), stride,
                view_of(y_, y, rows.count, columns.count, p.y.row_stride(), 1));
  }

 private:
  void set_left(IgemmArgs& args, int64_t first, int64_t depth) {
    int64_t row_stride = problem_.a.row_stride();
    args.a = a_.at(first), args.a_step = problem_.a.column_stride();
    if (args.a_step % kConflictingStep == 0) {
      const int64_t step = (ceil_div(args.rows, simd_.lanes) | 1) * simd_.lanes;
      float* copy = staged_.reserve(depth * step);
      simd_.load(view_of(a_, first, depth, args.rows, args.a_step, row_stride), copy, step);
      args.a = copy, args.a_step = step, row_stride = 1;
    }
    for (int64_t row = 0; row < args.rows; ++row) a_rows_[row] = row * row_stride;
  }

  void pack_right(IgemmArgs& args, int64_t first, int64_t depth) {
    const int64_t nr = simd_.nr, across = problem_.b.column_stride();
    float* packed = packed_.reserve(round_up(args.columns, nr) * depth);
    for (int64_t column = 0; column < args.columns; column += nr) {
      const int64_t width = std::min(nr, args.columns - column);
      float* panel = packed + column * depth;
      if (width < nr) std::fill_n(panel, depth * nr, 0.0f);
      simd_.load(
          view_of(b_, first + column * across, depth, width, problem_.b.row_stride(), across),
          panel, nr);
      if (const float alpha = alpha_; alpha != 1) {
        for (int64_t i = 0; i < depth * nr; ++i) panel[i] *= alpha;
      }
    }
    args.b = packed, args.b_step = nr, args.b_column = depth;
  }

  // Writes no column beyond the block. Only a last panel that ends inside a vector takes the slower
  // store that trims.
  void store_exactly(IgemmArgs args) const {
    const int64_t all = args.columns, whole = all % simd_.lanes ? all / simd_.nr * simd_.nr : all;
    args.columns = whole;
    if (whole > 0) simd_.igemm(args);
    if (whole == all) return;
    const Epilogue epilogue = no_epilogue();
    args.columns = all - whole, args.trims = true, args.epilogue = &epilogue;
    args.b += whole * args.b_column, args.c = static_cast<float*>(args.c) + whole;
    simd_.igemm(args);
  }

  const Microkernels& simd_;
  const MatMulProblem& problem_;
  const float alpha_;
  const Tensor &a_, &b_, &y_;
  Workspace packed_, staged_, sums_;
  std::array<int64_t, kBlock> a_rows_, c_rows_;
};

void swap_rows_and_columns(StridedMatrices& matrices) {
  std::swap(matrices.strides.back(), matrices.strides[matrices.strides.size() - 2]);
}

}  // namespace

void batched_matmul(Runtime& runtime, MatMulProblem problem, float alpha, Tensor a, Tensor b,
                    const Tensor& y) {
  if (y.size() == 0) return;
  if (problem.depth == 0) {
    std::fill_n(y.as<float>(), y.size(), 0.0f);
    return;
  }
  // The microkernel writes adjacent columns, so a transposed result is computed as Bᵀ · Aᵀ.
  if (problem.y.column_stride() != 1) {
    std::swap(a, b), std::swap(problem.a, problem.b), std::swap(problem.rows, problem.columns);
    for (auto* each : {&problem.a, &problem.b, &problem.y}) swap_rows_and_columns(*each);
  }
  const int64_t matrices = element_count(problem.batch);
  const Blocks columns = Blocks::balanced(problem.columns, kBlock, runtime.simd().nr);
  const int64_t cuts = ceil_div(kEnoughTasks, matrices * columns.count());
  const Blocks rows =
      Blocks::balanced(problem.rows, std::clamp(ceil_div(problem.rows, cuts), kLeastRows, kBlock));
  runtime.run_workers(matrices * columns.count() * rows.count(), [&](TaskQueue& queue) {
    Worker worker(runtime, problem, alpha, a, b, y);
    for (int64_t task; queue.take(task);) {
      Digits digits(task);
      const Range some_rows = digits.next(rows), some_columns = digits.next(columns);
      worker.multiply(digits.rest(), some_rows, some_columns);
    }
  });
}

}  // namespace ortgrad::cpu
