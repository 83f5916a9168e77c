#include "cpu/conv/direct/depthwise.h"

#include "cpu/conv/contraction.h"
#include "cpu/conv/results.h"
#include "cpu/conv/slice_sums.h"
#include "cpu/pointwise/activation.h"
#include "cpu/ukernels/depthwise_kernels.h"

namespace ortgrad::cpu {
namespace {

// A block of channels has at most this many weights, so that they stay in L1, and this many source
// elements under a row of results, so that they stay in L2 until the next rows have read them too.
constexpr int64_t kBlockWeights = 4096, kBlockWindow = 49152;
constexpr int64_t kLeastChannels = 64;
// The multiply-adds of a task. A weight gradient's is longer, to pay for adding up its slices.
constexpr int64_t kTaskProducts = 1 << 17, kSliceProducts = 1 << 20;

// Cuts the results into blocks of channels and into rows, which are counted through all images.
class RowCutter {
 public:
  RowCutter(const Microkernels& simd, const ConvProblem& problem, Direction direction)
      : problem_(problem), forward_(direction == Direction::kForward) {
    const ConvAxis& width = problem.axes[2];
    const int64_t window = problem.taps() / width.kernel * std::max<int64_t>(sources(width), 1);
    const int64_t most = std::min(kBlockWeights / problem.taps(), kBlockWindow / window);
    const int64_t line = kLineBytes / sizeof(float);
    channels_ = Blocks::balanced(problem.groups, std::max(most, kLeastChannels), line);
    pitch_ = pixel_pitch(simd, channels_.size);
  }

  const Blocks& channels() const { return channels_; }
  // A block's weights have a row of channels for each tap, and the rows are this far apart.
  int64_t pitch() const { return pitch_; }
  int64_t block_floats() const { return problem_.taps() * pitch_; }
  int64_t row_pixels() const { return results(problem_.axes[2]); }
  int64_t row_elements() const { return row_pixels() * problem_.groups; }

  // Cuts the rows into runs that take about this many multiply-adds in one block of channels.
  Blocks runs(int64_t products) const {
    const auto& [depth, height, width] = problem_.axes;
    return Blocks::balanced(problem_.batch * results(depth) * results(height),
                            products / problem_.taps() / channels_.size / results(width));
  }

  // Describes a row to the microkernel. The description points into `rows`.
  DepthwiseRow cut(const Tensor& source, int64_t number, Range channels,
                   std::vector<FilterRow>& rows) const {
    const auto& [depth, height, width] = problem_.axes;
    const int64_t source_row = sources(width) * problem_.groups;
    // At a stride of 1, the data gradient is a forward convolution with the taps in reverse.
    const bool transposed = !forward_ && width.stride > 1, reversed = !forward_ && !transposed;
    const bool descends = reversed != problem_.flip_filter;
    Digits digits(number);
    const int64_t y = digits.next(results(height)), z = digits.next(results(depth));
    int64_t farthest = 0;
    rows.clear();
    for_each_tap(problem_.axes[0], z, [&](int64_t slab, int64_t outer) {
      for_each_tap(problem_.axes[1], y, [&](int64_t line, int64_t inner) {
        const auto& axes = problem_.axes;
        const int64_t row = (digits.rest() * sources(axes[0]) + slab) * sources(axes[1]) + line;
        const int64_t tap = (outer * axes[1].kernel + inner) * axes[2].kernel;
        rows.push_back({row * source_row, (tap + (descends ? axes[2].kernel - 1 : 0)) * pitch_});
        farthest = std::max(farthest, row);
      });
    });
    return {source.type,
            source.at(channels.first),
            rows.data(),
            static_cast<int64_t>(rows.size()),
            sources(width),
            results(width),
            width.kernel,
            width.stride,
            reversed ? width.kernel - 1 - width.pad : width.pad,
            transposed,
            channels.count,
            problem_.groups,
            descends ? -pitch_ : pitch_,
            (farthest + 1) * source_row,
            row_elements()};
  }

 private:
  int64_t sources(const ConvAxis& axis) const { return forward_ ? axis.input : axis.output; }
  int64_t results(const ConvAxis& axis) const { return forward_ ? axis.output : axis.input; }

  // Calls `body(source cell, tap as stored)` for the taps of one result that meet the source.
  template <class Body>
  void for_each_tap(const ConvAxis& axis, int64_t result, Body body) const {
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      const int64_t shift = tap * axis.dilation - axis.pad;
      if (!forward_ && (result - shift) % axis.stride != 0) continue;
      const int64_t cell = forward_ ? result * axis.stride + shift : (result - shift) / axis.stride;
      if (cell < 0 || cell >= sources(axis)) continue;
      body(cell, problem_.flip_filter ? axis.kernel - 1 - tap : tap);
    }
  }

  const ConvProblem& problem_;
  const bool forward_;
  Blocks channels_;
  int64_t pitch_;
};

}  // namespace

bool suits_depthwise_rows(const Microkernels& simd, const ConvProblem& problem) {
  const ConvAxis& width = problem.axes[2];
  const bool one_each =
      problem.in_channels == problem.groups && problem.out_channels == problem.groups;
  return problem.channels_last && one_each && problem.groups % simd.lanes == 0 &&
         (width.kernel == 3 || width.kernel == 5 || width.kernel == 7) && width.stride <= 2 &&
         width.dilation == 1;
}

void correlate_depthwise_rows(Runtime& runtime, const ConvProblem& problem, Direction direction,
                              const CorrelateOperands& operands) {
  const Microkernels& simd = runtime.simd();
  const RowCutter cutter(simd, problem, direction);
  const Blocks &blocks = cutter.channels(), runs = cutter.runs(kTaskProducts);
  const int64_t floats = cutter.block_floats();
  const auto pack = [&](float* to) {
    const Contraction contraction = Contraction::depthwise(problem);
    for (int64_t block = 0; block < blocks.count(); ++block, to += floats) {
      FilterRows(contraction, {0, {0, 1}, blocks[block]}, cutter.pitch())
          .load(simd, operands.filter, to);
      simd.round(to, floats, operands.source.type);
    }
  };
  const PackedFloats weights(runtime, operands.cache, {"depthwise rows", {blocks.size}},
                             blocks.count() * floats, pack);
  const Results results(simd, operands, true);
  runtime.run_workers(blocks.count() * runs.count(), [&](TaskQueue& queue) {
    std::vector<FilterRow> rows;
    std::optional<Activation> activation;
    if (operands.activation) activation.emplace(runtime, *operands.activation, operands.result);
    for (Range tasks; queue.take_run(tasks);) {
      for (int64_t task = tasks.first; task < tasks.end(); ++task) {
        Digits digits(task);
        const Range run = digits.next(runs), channels = blocks[digits.rest()];
        for (int64_t row = run.first; row < run.end(); ++row) {
          const int64_t offset = row * cutter.row_elements() + channels.first;
          simd.depthwise.correlate(cutter.cut(operands.source, row, channels, rows),
                                   weights.data() + digits.rest() * floats,
                                   results.epilogue_at(offset, channels.first),
                                   operands.result.at(offset));
          if (activation)
            activation->apply(offset, cutter.row_pixels(), problem.groups, channels.count);
        }
      }
    }
  });
}

void weight_gradient_of_depthwise_rows(Runtime& runtime, const ConvProblem& problem,
                                       const WeightGradientOperands& operands) {
  const Microkernels& simd = runtime.simd();
  const RowCutter cutter(simd, problem, Direction::kForward);
  const Blocks &blocks = cutter.channels(), slices = cutter.runs(kSliceProducts);
  const Contraction contraction = Contraction::depthwise(problem);
  const int64_t floats = cutter.block_floats();
  SliceSums sums(slices.count(), floats);
  runtime.run_workers(blocks.count() * slices.count(), [&](TaskQueue& queue) {
    std::vector<FilterRow> rows;
    for (Range tasks; queue.take_run(tasks);) {
      for (int64_t task = tasks.first; task < tasks.end(); ++task) {
        const int64_t block = task / slices.count(), slice = task % slices.count();
        const Range run = slices[slice], channels = blocks[block];
        auto sum = std::make_unique<Workspace>(runtime);
        std::fill_n(sum->reserve(floats), floats, 0.0f);
        for (int64_t row = run.first; row < run.end(); ++row) {
          simd.depthwise.add_products(cutter.cut(operands.x, row, channels, rows),
                                      operands.dy.at(row * cutter.row_elements() + channels.first),
                                      sum->data());
        }
        if (const auto total = sums.add(block, slice, std::move(sum))) {
          FilterRows(contraction, {0, {0, 1}, channels}, cutter.pitch())
              .store(simd, total->data(), operands.dw);
        }
      }
    }
  });
}

}  // namespace ortgrad::cpu
