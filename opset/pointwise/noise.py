"""Noise: uniform random numbers that depend only on a key and on their place.

All arithmetic is on 32-bit words, and wraps. Two lanes, `a` and `b`, each absorb the low and the
high word of the seed, the step and the stream, by `lane = mix(lane ^ word)`. Element i is then the
top 24 bits of `mix(mix(low(i) + a) ^ (high(i) + b))`, as a fraction.
"""

import math

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape

# The first bits of the fractions of the golden ratio and of pi.
LANE_STARTS = (0x9E3779B9, 0x243F6A88)
# `mix` xors in a shifted copy and multiplies, in turn. The numbers are Chris Wellons's lowbias32.
MIX_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
_DROPPED_BITS = 8
_UNIT = 2.0 ** (_DROPPED_BITS - 32)


def _shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    expect_shape("key", node["key"], (2,))
    return [node["shape"].as_shape("shape")]


def _mix(words: Array) -> Array:
    for shift, factor in MIX_ROUNDS:
        words = (words ^ (words >> np.uint32(shift))) * np.uint32(factor)
    return words


def _halves(numbers: Array) -> tuple[Array, Array]:
    return numbers.astype(np.uint32), (numbers >> 32).astype(np.uint32)


def _noise(node: Operands[Array]) -> list[Array]:
    lanes = np.array(LANE_STARTS, np.uint32)
    numbers = np.array([*node["key"], node.attributes["stream"]], np.int64)
    for word in np.stack(_halves(numbers), axis=1).flat:
        lanes = _mix(lanes ^ word)
    shape = node["shape"].tolist()
    low, high = _halves(np.arange(math.prod(shape), dtype=np.int64))
    words = _mix(_mix(low + lanes[0]) ^ (high + lanes[1]))
    return [((words >> _DROPPED_BITS) * _UNIT).reshape(shape)]


def _lower(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    def shifted(value: ir.Value, bits: int, dtype: type = np.uint32) -> ir.Value:
        return op("BitShift", value, np.array(bits, dtype), direction="RIGHT")

    def mix(words: ir.Value) -> ir.Value:
        for shift, factor in MIX_ROUNDS:
            words = op("BitwiseXor", words, shifted(words, shift))
            words = words if factor == 1 else words * np.array(factor, np.uint32)
        return words

    def halves(numbers: ir.Value) -> list[ir.Value]:
        high = shifted(op.cast(numbers, ir.DataType.UINT64), 32, np.uint64)
        return [op.cast(half, ir.DataType.UINT32) for half in (numbers, high)]

    lanes = op.value(np.array(LANE_STARTS, np.uint32))
    key_halves = halves(op.concat(node["key"], [node.attributes["stream"]]))
    for index in range(3):
        for half in key_halves:
            lanes = mix(op("BitwiseXor", lanes, op("Gather", half, index)))
    count = op("ReduceProd", op.concat(node["shape"], [1]), keepdims=0)
    low, high = halves(op("Range", 0, count, 1))
    first = mix(low + op("Gather", lanes, 0))
    words = mix(op("BitwiseXor", first, high + op("Gather", lanes, 1)))
    fractions = op.cast(shifted(words, _DROPPED_BITS)) * _UNIT
    return [op("Reshape", fractions, node["shape"], allowzero=1)]


NOISE = Operator(
    name="Noise",
    summary="Uniform numbers in [0, 1), hashed from a seed, a step, a stream and the flat index.",
    inputs=(Port("key", Role.INT64), Port("shape", Role.INT64)),
    outputs=(Port("Y", Role.FLOAT32),),
    attributes=(Attribute("stream", ir.AttributeType.INT, 0, least=0),),
    shape_rule=_shapes,
    reference_rule=_noise,
    error_rule=lambda node: [np.zeros(())],
    lowering_rule=_lower,
    domain=INTERNAL_DOMAIN,
)

OPERATORS = (NOISE,)
