// The operands of the passes over channels, which channel_sums.h and channel_maps.h share.
#pragma once

#include "cpu/ukernels/simd/bandwidth.h"
#include "cpu/ukernels/streaming_kernels.h"

namespace ortgrad::cpu {
namespace {

constexpr int64_t kMostStrips = kMostColumns / kStrip;

// Which tensors a pass reads. The common forms have loops of their own, because testing for the
// other tensors at run time nearly halves their speed.
enum class Reads {
  kX,
  kXAndDy,
  kLowerBoundMask,  // X, dY, and an activation whose clamp has no upper bound.
  kBothBoundsMask,  // The same with both bounds.
  kMaskBits,        // X, dY, and the activation mask as bits.
  kAnything,
};

template <class T, Reads kReads>
struct Operands {
  static constexpr bool kWithDy = kReads != Reads::kX;

  const T *x, *dy, *activation;
  T* out;
  uint16_t* mask_bits;
  Floats lowest, highest;
  bool has_lowest, has_highest;

  explicit Operands(const ChannelOperands& given)
      : x(static_cast<const T*>(given.x)),
        dy(static_cast<const T*>(given.dy)),
        activation(static_cast<const T*>(given.activation)),
        out(static_cast<T*>(given.out)),
        mask_bits(given.mask_bits),
        lowest(splat(given.lowest)),
        highest(splat(given.highest)),
        has_lowest(given.lowest != -__builtin_inff()),
        has_highest(given.highest != __builtin_inff()) {}

  ORTGRAD_INLINE bool has_x() const { return kReads != Reads::kAnything || x; }
  ORTGRAD_INLINE bool has_activation() const {
    return kReads == Reads::kLowerBoundMask || kReads == Reads::kBothBoundsMask ||
           (kReads == Reads::kAnything && activation);
  }
  ORTGRAD_INLINE bool reads_mask_bits() const {
    return kReads == Reads::kMaskBits || (kReads == Reads::kAnything && !activation && mask_bits);
  }

  ORTGRAD_INLINE void prefetch_inputs(int64_t at) const {
    if (has_x()) prefetch<kStrip>(x, at);
    if (kWithDy) prefetch<kStrip>(dy, at);
    if (has_activation()) prefetch<kStrip>(activation, at);
  }

  ORTGRAD_INLINE Strip masked_dy(int64_t at, int64_t count) const {
    const Strip s = load_strip(dy + at, count);
    if (!has_activation() && !reads_mask_bits()) return s;
    const uint64_t vector = static_cast<uint64_t>(at) / kLanes;
    uint16_t a = 0xffff, b = 0xffff;
    if (has_activation()) {
      const Strip y = load_strip(activation + at, count);
      if (kReads != Reads::kAnything || has_lowest)
        a = greater_lanes(y.a, lowest), b = greater_lanes(y.b, lowest);
      if (kReads == Reads::kBothBoundsMask || (kReads == Reads::kAnything && has_highest)) {
        a &= greater_lanes(highest, y.a), b &= greater_lanes(highest, y.b);
      }
      if (mask_bits) mask_bits[vector] = a, mask_bits[vector + 1] = b;
    } else {
      a = mask_bits[vector], b = mask_bits[vector + 1];
    }
    return {only_lanes(s.a, a), only_lanes(s.b, b)};
  }
};

// Returns how many elements ahead a pass over `block` should prefetch.
template <class T>
int64_t prefetch_distance(const ChannelBlock& block, int64_t rows_at_once) {
  const int64_t stretch = block.planes * block.length;
  if (stretch > 4 * kPrefetchDistance<T> && rows_at_once == 1) return kPrefetchDistance<T>;
  const int64_t rows = (kPrefetchDistance<T> + stretch - 1) / stretch;
  return (rows < rows_at_once ? rows_at_once : rows) * block.row_stride;
}

ORTGRAD_INLINE Reads form_of(const ChannelOperands& given) {
  if (!given.dy) return Reads::kX;
  if (!given.x) return Reads::kAnything;
  if (!given.activation) return given.mask_bits ? Reads::kMaskBits : Reads::kXAndDy;
  if (given.lowest == -__builtin_inff()) return Reads::kAnything;
  return given.highest == __builtin_inff() ? Reads::kLowerBoundMask : Reads::kBothBoundsMask;
}

// Calls `body` with the operands in their type and form. `kMasked` are the forms of activation mask
// that get loops of their own in this pass.
template <Reads... kMasked, class Body>
ORTGRAD_INLINE void with_operands(const ChannelOperands& given, Body body) {
  const Reads form = form_of(given);
  with_type(given.type, [&](auto element) {
    using T = decltype(element);
    if (form == Reads::kX) return body(Operands<T, Reads::kX>(given));
    if (form == Reads::kXAndDy) return body(Operands<T, Reads::kXAndDy>(given));
    if (((form == kMasked && (body(Operands<T, kMasked>(given)), true)) || ...)) return;
    body(Operands<T, Reads::kAnything>(given));
  });
}

}  // namespace
}  // namespace ortgrad::cpu
