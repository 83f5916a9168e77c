#include "cpu/conv/packed_filter.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kTaskFloats = 32768;

}  // namespace

PackedFilter::PackedFilter(Runtime& runtime, const Contraction& contraction,
                           const Blocks& depth_blocks, const CorrelateOperands& operands)
    : simd_(runtime.simd()),
      contraction_(contraction),
      panels_{contraction.column.extent,
              std::min(simd_.panel, round_up(contraction.column.extent, simd_.lanes))},
      values_(runtime, operands.cache, {"direct", {depth_blocks.size}}, size(),
              [&](float* to) { pack(runtime, depth_blocks, operands, to); }) {}

void PackedFilter::pack(Runtime& runtime, const Blocks& depth_blocks,
                        const CorrelateOperands& operands, float* to) const {
  const Tensor& filter = operands.filter;
  if (filter.size() == 0) return;
  const int64_t parts = contraction_.set.extent * panels_.count() * depth_blocks.count();
  const Blocks tasks = Blocks::balanced(parts, kTaskFloats / (size() / parts));
  runtime.run_tasks(tasks.count(), [&](int64_t task) {
    for (int64_t part = tasks[task].first; part < tasks[task].end(); ++part) {
      Digits digits(part);
      const Range depth = digits.next(depth_blocks), columns = digits.next(panels_);
      const ChannelPart piece{digits.rest(), depth, columns};
      float* rows = to + offset(piece);
      const int64_t count = depth.count * contraction_.taps * pitch();
      if (columns.count < pitch()) std::fill_n(rows, count, 0.0f);
      FilterRows(contraction_, piece, pitch()).load(simd_, filter, rows);
      if (filter.type != operands.source.type) simd_.round(rows, count, operands.source.type);
    }
  });
}

int64_t PackedFilter::offset(const ChannelPart& part) const {
  const int64_t panel = part.set * panels_.count() + part.columns.first / panels_.size;
  return (panel * contraction_.depth.extent + part.depth.first) * contraction_.taps * pitch();
}

}  // namespace ortgrad::cpu
