#include "cpu/winograd/winograd.h"

namespace ortgrad::cpu::winograd {
namespace {

constexpr int64_t kTaskFloats = 4096;

Spread spreading(const TiledData& data, const Images& images) {
  return [&](Transformer& transformer, const Piece& piece, const Matrices& to) {
    data.spread(transformer, images, piece, to);
  };
}

// Adds the later slices to the first, in order.
void add_slices(Runtime& runtime, const float* later, int64_t count, const Tensor& total) {
  const Blocks parts = Blocks::balanced(total.size(), kTaskFloats);
  runtime.run_tasks(parts.count(), [&](int64_t task) {
    const Range part = parts[task];
    float* sums = total.as<float>();
    for (int64_t slice = 0; slice < count; ++slice) {
      const float* terms = later + slice * parts.extent;
      for (int64_t i = part.first; i < part.end(); ++i) sums[i] += terms[i];
    }
  });
}

}  // namespace

void correlate(Runtime& runtime, const ConvProblem& problem, Direction direction, const Plan& plan,
               const CorrelateOperands& operands) {
  const Microkernels& simd = runtime.simd();
  const Contraction contraction = Contraction::within_groups(problem, direction);
  const bool last = problem.channels_last;
  const TiledData source(simd, plan.tiles, &Scheme::source, contraction.depth.extent, last);
  const TiledData result(simd, plan.tiles, &Scheme::result, contraction.column.extent, last);
  const TiledFilter filter(simd, plan.tiles, contraction,
                           problem.flip_filter != (direction == Direction::kBackward));
  const Images images(simd, operands.source, last);
  const Results results(simd, operands, last);
  multiply_blocks(
      runtime, plan.tiles, plan.blocking, spreading(source, images),
      [&](Transformer& transformer, const Piece& piece, const Matrices& to) {
        filter.spread(transformer, operands.filter, operands.source.type, piece, to);
      },
      [&](Transformer& transformer, const Matrices& from, const Piece& piece, int64_t) {
        result.gather(transformer, from, piece, results);
      });
}

void weight_gradient(Runtime& runtime, const ConvProblem& problem, const Plan& plan,
                     const WeightGradientOperands& operands) {
  const Microkernels& simd = runtime.simd();
  const Contraction contraction = Contraction::within_groups(problem, Direction::kForward);
  const bool last = problem.channels_last;
  const TiledData x(simd, plan.tiles, &Scheme::source, contraction.depth.extent, last);
  const TiledData dy(simd, plan.tiles, &Scheme::result, contraction.column.extent, last);
  const TiledFilter filter(simd, plan.tiles, contraction, problem.flip_filter);
  const Images x_images(simd, operands.x, last), dy_images(simd, operands.dy, last);

  const Tensor& dw = operands.dw;
  const int64_t later_slices = plan.blocking.slices.count() - 1;
  Workspace memory(runtime);
  float* later = later_slices > 0 ? memory.reserve(later_slices * dw.size()) : nullptr;
  multiply_blocks(
      runtime, plan.tiles, plan.blocking, spreading(x, x_images), spreading(dy, dy_images),
      [&](Transformer& transformer, const Matrices& from, const Piece& piece, int64_t slice) {
        void* to = slice == 0 ? dw.data : later + (slice - 1) * dw.size();
        filter.gather(transformer, from, piece, {to, dw.type, dw.shape});
      });
  if (later_slices > 0) add_slices(runtime, later, later_slices, dw);
}

}  // namespace ortgrad::cpu::winograd
