"""ORT's operators that dequantise their operands, apply a float operator, and quantise its result.

Their bounds follow from those three parts.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import EXACT
from ortgrad.opset.standard.call import Arguments, Call, Node
from ortgrad.opset.standard.record import kind
from ortgrad.opset.standard.records.quantized.linear import dequantized, quantized
from ortgrad.opset.standard.reference import pooling
from ortgrad.opset.standard.reference.quantized.linear import ABSENT, Ports
from ortgrad.opset.standard.schemas import MICROSOFT

_POOL = ("kernel_shape", "strides", "pads", "auto_pad", "ceil_mode", "count_include_pad")
_FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13


def channels_first(op: Builder, node: Node, x: ir.Value) -> ir.Value:
    """Brings a node's input into ONNX's layout, if the node has the attribute `channels_last`."""
    if not node.attributes.get("channels_last"):
        return x
    rank = op.rank(node.x)
    return op.transpose(x, [0, rank - 1, *range(1, rank - 1)])


def channels_last(op: Builder, node: Node, y: ir.Value) -> ir.Value:
    if not node.attributes.get("channels_last"):
        return y
    return op.transpose(y, [0, *range(2, op.rank(node.x)), 1])


@dataclasses.dataclass(frozen=True)
class _Layer:
    """`parts` and `compute` each apply the float operator, and get the operands as their last
    arguments.

    Each operand is three inputs: its codes, its scale and its zero point. The first operand starts
    at input `first`. The result's scale and zero point follow the last, unless `result` says where.
    """

    parts: Callable[..., ir.Value]
    compute: Callable[..., Array]
    operands: int | None = 1  # None stands for any number.
    first: int = 0
    result: int | None = None

    def decompose(self, op: Builder, node: Node) -> ir.Value:
        operands, result = self._ports(node)
        reals = (channels_first(op, node, dequantized(op, node, each)) for each in operands)
        y = channels_last(op, node, self.parts(op, node, *reals))
        return quantized(op, node, y, result, node.input(self.first))

    def reference(self, call: Call) -> list[Array]:
        operands, result = self._ports(call)
        reals = [each.real(call) for each in operands]
        if call.attributes.get("channels_last"):
            y = np.moveaxis(self.compute(call, np.moveaxis(reals[0], -1, 1)), 1, -1)
        else:
            y = self.compute(call, *reals)
        step = widen(call.input(result.scale)).reshape(())
        return [result.grid(call, call.input(self.first).dtype).nearest(y / step)]

    def _ports(self, node: Arguments[Any]) -> tuple[Sequence[Ports], Ports]:
        end = len(node.inputs) if self.operands is None else self.first + 3 * self.operands
        result = end if self.result is None else self.result
        operands = [Ports(at, at + 1, at + 2) for at in range(self.first, end, 3)]
        return operands, Ports(ABSENT, result, result + 1)


def _softmax_axis(node: Arguments[Any]) -> tuple[int, bool]:
    """Returns the axis, and whether the later axes count as part of it, as in old opsets."""
    old = node.attributes["opset"] < _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS
    return node.attributes.get("axis", -1), old


def _softmax_parts(op: Builder, node: Node, x: ir.Value) -> ir.Value:
    axis, flattens = _softmax_axis(node)
    if flattens and axis not in (-1, op.rank(node.x) - 1):
        rows = op("Softmax", op("Flatten", x, axis=axis), axis=1)
        return op("Reshape", rows, op("Shape", x))
    return op("Softmax", x, axis=axis)


def _softmax(call: Call, x: Array) -> Array:
    axis, flattens = _softmax_axis(call)
    axes = tuple(range(x.ndim)[axis:]) if flattens else axis
    powers = np.exp(x - x.max(axes, keepdims=True))
    return np.asarray(powers / powers.sum(axes, keepdims=True))


_LAYERS = {
    "QLinearAdd": _Layer(lambda op, node, a, b: a + b, lambda call, a, b: a + b, 2),
    "QLinearMul": _Layer(lambda op, node, a, b: a * b, lambda call, a, b: a * b, 2),
    "QLinearSigmoid": _Layer(
        lambda op, node, x: op("Sigmoid", x), lambda call, x: 1 / (1 + np.exp(-x))
    ),
    "QLinearLeakyRelu": _Layer(
        lambda op, node, x: op("LeakyRelu", x, alpha=node["alpha"]),
        lambda call, x: np.where(x < 0, call.attributes["alpha"] * x, x),
    ),
    "QLinearSoftmax": _Layer(_softmax_parts, _softmax),
    "QLinearWhere": _Layer(
        lambda op, node, a, b: op("Where", node.x, a, b),
        lambda call, a, b: np.asarray(np.where(call.x, a, b)),
        operands=2,
        first=1,
    ),
    "QLinearConcat": _Layer(
        lambda op, node, *parts: op("Concat", *parts, axis=node["axis"]),
        lambda call, *parts: np.concatenate(parts, call.attributes["axis"]),
        operands=None,
        first=2,
        result=0,
    ),
    "QLinearAveragePool": _Layer(
        lambda op, node, x: op("AveragePool", x, **node.pick(*_POOL)),
        lambda call, x: pooling.average(dataclasses.replace(call, inputs=[x]))[0],
    ),
    "QLinearGlobalAveragePool": _Layer(
        lambda op, node, x: op("GlobalAveragePool", x),
        lambda call, x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    ),
}


def _max_pool_parts(op: Builder, node: Node) -> ir.Value:
    last = dataclasses.replace(node, attributes={"channels_last": 1})
    y = op("MaxPool", channels_first(op, last, node.x), **node.attributes)
    return channels_last(op, last, y)


def _max_pool(call: Call) -> list[Array]:
    (y,) = pooling.largest(dataclasses.replace(call, inputs=[np.moveaxis(call.x, -1, 1)]))
    return [np.moveaxis(y, 1, -1)]


_contrib = kind(Trait.QUANTIZED, domain=MICROSOFT)

RECORDS = (
    *(
        _contrib(name, decomposition=layer.decompose, reference=layer.reference)
        for name, layer in _LAYERS.items()
    ),
    # ORT puts this between its channels-last convolutions. It works on the codes themselves.
    _contrib("NhwcMaxPool", decomposition=_max_pool_parts, reference=_max_pool, bound=EXACT),
)
