#include "cpu/resample/taps.h"

#include <numeric>

namespace ortgrad::cpu {
namespace {

constexpr int64_t kTaskElements = 1 << 15;
constexpr int64_t kLeastPart = 256;

}  // namespace

Taps Taps::copying(int64_t size) {
  Taps taps(size);
  taps.copies_ = true;
  return taps;
}

void Taps::add(int64_t input, float weight) { taps_.push_back({input, weight}); }

void Taps::end_output() {
  const auto fresh = taps_.begin() + open_;
  TapList list{fresh == taps_.end() ? 0 : fresh->offset, static_cast<int64_t>(open_),
               taps_.end() - fresh};
  std::for_each(fresh, taps_.end(), [&](WeightedTap& tap) { tap.offset -= list.base; });
  const auto same = [](WeightedTap a, WeightedTap b) {
    return a.offset == b.offset && a.weight == b.weight;
  };
  if (!lists_.empty() && lists_.back().count == list.count &&
      std::equal(fresh, taps_.end(), taps_.begin() + lists_.back().first, same)) {
    list.first = lists_.back().first;
    taps_.resize(open_);
  }
  lists_.push_back(list);
  open_ = taps_.size();
  longest_ = std::max(longest_, list.count);
}

Taps Taps::transposed() const {
  if (copies_) return *this;
  std::vector<int64_t> next(inputs_ + 1);
  for (int64_t o = 0; o < outputs(); ++o) for_each_tap(o, [&](int64_t i, float) { ++next[i + 1]; });
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<WeightedTap> sorted(next.back());
  for (int64_t o = 0; o < outputs(); ++o) {
    for_each_tap(o, [&](int64_t i, float weight) { sorted[next[i]++] = {o, weight}; });
  }
  Taps result(outputs());
  for (int64_t i = 0, tap = 0; i < inputs_; ++i) {
    for (; tap < next[i]; ++tap) result.add(sorted[tap].offset, sorted[tap].weight);
    result.end_output();
  }
  return result;
}

Taps Taps::joined(const Taps& inner) const {
  Taps result(inputs_ * inner.inputs_);
  for (int64_t o = 0; o < outputs(); ++o) {
    for (int64_t p = 0; p < inner.outputs(); ++p) {
      for_each_tap(o, [&](int64_t i, float weight) {
        inner.for_each_tap(p, [&](int64_t j, float inner_weight) {
          result.add(i * inner.inputs_ + j, weight * inner_weight);
        });
      });
      result.end_output();
    }
  }
  return result;
}

void Taps::scale(int64_t stride) {
  for (TapList& list : lists_) list.base *= stride;
  for (WeightedTap& tap : taps_) tap.offset *= stride;
  inputs_ *= stride;
}

LineLayout::LineLayout(std::vector<Taps> axes) {
  lines = cells = Taps::copying(1).joined(Taps::copying(1));
  for (; !axes.empty() && axes.back().copies(); axes.pop_back()) cell *= axes.back().inputs();
  if (!axes.empty()) {
    cells = std::move(axes.back());
    axes.pop_back();
  }
  auto axis = axes.begin();
  for (; axis != axes.end() && axis->copies(); ++axis) planes *= axis->inputs();
  for (; axis != axes.end(); ++axis) lines = lines.joined(*axis);
  cells.scale(cell);
  lines.scale(cells.inputs());
}

LineTasks::LineTasks(const LineLayout& layout, int64_t units, int64_t unit_size, int64_t weight)
    : elements_(Blocks::balanced(unit_size, std::max(kLeastPart, kTaskElements / weight),
                                 unit_size > kLeastPart ? 64 : 1)),
      units_(Blocks::balanced(units, kTaskElements / (weight * elements_.size))),
      lines_(Blocks::balanced(layout.planes * layout.lines.outputs(),
                              kTaskElements / (weight * elements_.size * units_.size))) {}

LineTasks::Task LineTasks::operator[](int64_t index) const {
  Digits digits(index);
  const Range elements = digits.next(elements_), units = digits.next(units_);
  return {digits.next(lines_), units, elements};
}

}  // namespace ortgrad::cpu
