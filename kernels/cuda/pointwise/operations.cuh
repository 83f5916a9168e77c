// The operations of a program, under their names in opset/pointwise/operations.py.
#pragma once

#include "common.cuh"

namespace op {

DEVICE float Add(float a, float b) { return a + b; }
DEVICE float Sub(float a, float b) { return a - b; }
// The product is never fused with an addition, so that results have the same bits as on the CPU.
DEVICE float Mul(float a, float b) { return __fmul_rn(a, b); }
DEVICE float Div(float a, float b) { return a / b; }
DEVICE float Neg(float a) { return -a; }
DEVICE float Abs(float a) { return fabsf(a); }
DEVICE float Sign(float a) { return a > 0 ? 1 : a < 0 ? -1 : a; }
DEVICE float Min(float a, float b) { return a < b || isnan(a) ? a : b; }
DEVICE float Max(float a, float b) { return a > b || isnan(a) ? a : b; }
DEVICE float Floor(float a) { return floorf(a); }
DEVICE float Ceil(float a) { return ceilf(a); }
DEVICE float Round(float a) { return rintf(a); }
DEVICE float Sqrt(float a) { return sqrtf(a); }
DEVICE float Reciprocal(float a) { return 1 / a; }
DEVICE float Exp(float a) { return expf(a); }
DEVICE float Log(float a) { return logf(a); }
DEVICE float Tanh(float a) { return tanhf(a); }
DEVICE float Sigmoid(float a) { return 1 / (1 + expf(-a)); }
DEVICE float Erf(float a) { return erff(a); }
DEVICE float Pow(float a, float b) { return powf(a, b); }
DEVICE float Equal(float a, float b) { return a == b; }
DEVICE float Less(float a, float b) { return a < b; }
DEVICE float LessOrEqual(float a, float b) { return a <= b; }
DEVICE float Greater(float a, float b) { return a > b; }
DEVICE float GreaterOrEqual(float a, float b) { return a >= b; }
DEVICE float And(float a, float b) { return a != 0 && b != 0; }
DEVICE float Or(float a, float b) { return a != 0 || b != 0; }
DEVICE float Xor(float a, float b) { return (a != 0) != (b != 0); }
DEVICE float Not(float a) { return a == 0; }
DEVICE float IsNaN(float a) { return isnan(a); }
DEVICE float IsInf(float a) { return !isfinite(a) && !isnan(a); }
DEVICE float Where(float condition, float a, float b) { return condition != 0 ? a : b; }
DEVICE float ToBFloat16(float a) { return widen(narrow<bf16>(a)); }
DEVICE float ToFloat16(float a) { return widen(narrow<f16>(a)); }

}  // namespace op
