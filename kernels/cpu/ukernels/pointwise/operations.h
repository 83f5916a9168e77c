// The vector loops that the interpreter calls: one over a block for each operation of a program.
#pragma once

#include "cpu/ukernels/pointwise/grouped_math.h"
#include "cpu/ukernels/pointwise_kernels.h"

namespace ortgrad::cpu {
namespace {

ORTGRAD_INLINE Floats one_if(Ints condition) { return (Floats)(condition & (Ints)splat(1)); }

template <class T>
ORTGRAD_INLINE Floats rounded_to(Floats x) {
  T narrow[kLanes];
  store(narrow, x);
  return load(narrow);
}

template <Opcode kOp>
constexpr bool kIsGrouped =
    kOp == Opcode::kExp || kOp == Opcode::kTanh || kOp == Opcode::kSigmoid || kOp == Opcode::kErf;

template <Opcode kOp, int kCount>
ORTGRAD_INLINE Group<kCount> compute(const Group<kCount>& a) {
  if constexpr (kOp == Opcode::kExp) return exponential(a);
  if constexpr (kOp == Opcode::kTanh) return hyperbolic_tangent(a);
  if constexpr (kOp == Opcode::kSigmoid) return sigmoid(a);
  if constexpr (kOp == Opcode::kErf) return error_function(a);
}

template <Opcode kOp>
ORTGRAD_INLINE Floats compute(Floats a, Floats b, Floats c) {
  if constexpr (kIsGrouped<kOp>) return compute<kOp>(Group<1>{{a}}).vectors[0];
  if constexpr (kOp == Opcode::kAdd) return a + b;
  if constexpr (kOp == Opcode::kSub) return a - b;
  if constexpr (kOp == Opcode::kMul) return a * b;
  if constexpr (kOp == Opcode::kDiv) return a / b;
  if constexpr (kOp == Opcode::kNeg) return -a;
  if constexpr (kOp == Opcode::kAbs) return magnitude(a);
  if constexpr (kOp == Opcode::kSign) return magnitude(a) > 0.0f ? with_sign_of(a, splat(1)) : a;
  if constexpr (kOp == Opcode::kMin) return minimum(a, b);
  if constexpr (kOp == Opcode::kMax) return maximum(a, b);
  if constexpr (kOp == Opcode::kFloor) return round_down(a);
  if constexpr (kOp == Opcode::kCeil) return -round_down(-a);
  if constexpr (kOp == Opcode::kRound) return nearest_whole(a);
  if constexpr (kOp == Opcode::kSqrt) return square_root(a);
  if constexpr (kOp == Opcode::kReciprocal) return 1.0f / a;
  if constexpr (kOp == Opcode::kLog) return logarithm(a);
  if constexpr (kOp == Opcode::kPow) return power(a, b);
  if constexpr (kOp == Opcode::kEqual) return one_if(a == b);
  if constexpr (kOp == Opcode::kLess) return one_if(a < b);
  if constexpr (kOp == Opcode::kLessOrEqual) return one_if(a <= b);
  if constexpr (kOp == Opcode::kGreater) return one_if(a > b);
  if constexpr (kOp == Opcode::kGreaterOrEqual) return one_if(a >= b);
  if constexpr (kOp == Opcode::kAnd) return one_if((a != 0.0f) & (b != 0.0f));
  if constexpr (kOp == Opcode::kOr) return one_if((a != 0.0f) | (b != 0.0f));
  if constexpr (kOp == Opcode::kXor) return one_if((a != 0.0f) ^ (b != 0.0f));
  if constexpr (kOp == Opcode::kNot) return one_if(a == 0.0f);
  if constexpr (kOp == Opcode::kIsNaN) return one_if(a != a);
  if constexpr (kOp == Opcode::kIsInf) return one_if(magnitude(a) == kInfinity);
  if constexpr (kOp == Opcode::kWhere) return a != 0.0f ? b : c;
  if constexpr (kOp == Opcode::kToBFloat16) return rounded_to<BFloat16>(a);
  if constexpr (kOp == Opcode::kToFloat16) return rounded_to<Float16>(a);
}

// Applies an operation to less than one vector, through padded copies.
__attribute__((noinline)) void apply_padded(Operation operation, const Source& a, const Source& b,
                                            const Source& c, float* out, int64_t count) {
  float padded[3][kLanes] = {};
  for (int64_t i = 0; i < count; ++i) {
    padded[0][i] = a.data[i];
    padded[1][i] = b.data[i];
    padded[2][i] = c.data[i];
  }
  operation({padded[0], 1}, {padded[1], 1}, {padded[2], 1}, padded[0], kLanes);
  store_some(out, load(padded[0]), count);
}

template <Opcode kOp>
void apply(const Source& a, const Source& b, const Source& c, float* out, int64_t count) {
  if (count < kLanes) return apply_padded(apply<kOp>, a, b, c, out, count);
  const Source x = a, y = b, z = c;  // The stores cannot alias these copies.
  const auto vector_at = [&](int64_t first, int64_t offset) ORTGRAD_INLINE_LAMBDA {
    return compute<kOp>(load(x.data + first * x.stride + offset),
                        load(y.data + first * y.stride + offset),
                        load(z.data + first * z.stride + offset));
  };
  // The last vector may overlap the one before, so it is computed before anything is overwritten.
  const int64_t last = count - kLanes;
  const Floats tail = vector_at(last, 0);
  constexpr int kUnroll = 4;
  static_assert(kUnroll * kLanes <= kUniformFloats);
  int64_t first = 0;
  if constexpr (kIsGrouped<kOp>) {
    for (; first + kUnroll * kLanes <= count; first += kUnroll * kLanes) {
      Group<kUnroll> group;
      ORTGRAD_UNROLL
      for (int k = 0; k < kUnroll; ++k)
        group.vectors[k] = load(x.data + first * x.stride + k * kLanes);
      group = compute<kOp>(group);
      ORTGRAD_UNROLL
      for (int k = 0; k < kUnroll; ++k) store(out + first + k * kLanes, group.vectors[k]);
    }
  } else if constexpr (kOp != Opcode::kLog && kOp != Opcode::kPow) {
    for (; first + kUnroll * kLanes <= count; first += kUnroll * kLanes) {
      ORTGRAD_UNROLL
      for (int k = 0; k < kUnroll; ++k)
        store(out + first + k * kLanes, vector_at(first, k * kLanes));
    }
  }
  for (; first < last; first += kLanes) store(out + first, vector_at(first, 0));
  store(out + last, tail);
}

constexpr int kFirstOperation = static_cast<int>(Opcode::kAdd);

template <int... kIndex>
Operation operation_among(Opcode opcode, std::integer_sequence<int, kIndex...>) {
  static constexpr Operation kTable[] = {apply<static_cast<Opcode>(kFirstOperation + kIndex)>...};
  return kTable[static_cast<int>(opcode) - kFirstOperation];
}

Operation operation(Opcode opcode) {
  constexpr int kOperations = static_cast<int>(Opcode::kCount) - kFirstOperation;
  return operation_among(opcode, std::make_integer_sequence<int, kOperations>{});
}

}  // namespace
}  // namespace ortgrad::cpu
