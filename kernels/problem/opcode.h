// The opcodes of pointwise programs. Plain data only, so that microkernels may include it.
#pragma once

namespace ortgrad {

// What a step of a program does, in the order of OPCODES in opset/pointwise/program.py.
// clang-format off
enum class Opcode : int {
  kInput, kScalar, kConstant,
  kAdd, kSub, kMul, kDiv, kNeg, kAbs, kSign, kMin, kMax, kFloor, kCeil, kRound,
  kSqrt, kReciprocal, kExp, kLog, kTanh, kSigmoid, kErf, kPow,
  kEqual, kLess, kLessOrEqual, kGreater, kGreaterOrEqual, kAnd, kOr, kXor, kNot, kIsNaN, kIsInf,
  kWhere, kToBFloat16, kToFloat16,
  kCount,
};
// clang-format on

}  // namespace ortgrad
