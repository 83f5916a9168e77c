"""Convolutions and matrix products of quantised operands.

Each sums its products and its bias in int32, which wraps around. So floats round only where the
sums are scaled, and the bound does not grow with the length of a sum.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Arguments, Call, Node
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.quantized.layers import channels_first, channels_last
from ortgrad.opset.standard.records.quantized.linear import along, dequantized, quantized, settle
from ortgrad.opset.standard.reference import convolution
from ortgrad.opset.standard.reference.quantized import linear
from ortgrad.opset.standard.reference.quantized.linear import ABSENT, Ports, aligned
from ortgrad.opset.standard.schemas import MICROSOFT

_WINDOW = ("kernel_shape", "strides", "pads", "auto_pad", "dilations", "group")
_NO_RESULT = Ports(ABSENT, ABSENT, ABSENT)


def _convolve(attributes: dict[str, Any], x: Array, w: Array) -> Array:
    last = attributes.get("channels_last")
    settings = {"group": 1, "auto_pad": "NOTSET", **attributes}
    (y,) = convolution.conv(Call(settings, [np.moveaxis(x, -1, 1) if last else x, w], 0, 1))
    return np.moveaxis(y, 1, -1) if last else y


def _multiply(attributes: dict[str, Any], a: Array, b: Array) -> Array:
    a, b = a.T if attributes.get("transA") else a, b.T if attributes.get("transB") else b
    return np.asarray(a @ b)


@dataclasses.dataclass(frozen=True)
class Product:
    """Describes the ports of one operator, which is `layer` on dequantised operands.

    Without scales it gives the sums as int32, and without a scale for `result` it gives floats.
    `bias` is added to the sums before they are scaled, and `float_bias` after that.
    """

    layer: str
    a: Ports
    b: Ports
    result: Ports = _NO_RESULT
    bias: int = ABSENT
    float_bias: int = ABSENT

    def reference(self, call: Call) -> list[Array]:
        sums = self._sums(call)
        if self.a.scale == ABSENT:
            return [sums.astype(np.int32)]
        y = sums * self._factor(call, sums.shape)
        if call.optional(self.result.scale) is not None:
            return [self.result.grid(call, call.x.dtype).nearest(y)]
        return [y + aligned(call.optional(self.float_bias), y.shape, -1)]

    def decide(self, node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
        """A kernel converts the sum, multiplies two scales and alpha, and scales the sum."""
        doubt = self._error_of_sums(node, errors)
        if self.a.scale == ABSENT:
            return [Outcome(node.outputs[0], doubt)]
        sums = self._sums(node)
        factor = self._factor(node, sums.shape)
        scales = errors.keys() & {self.a.scale, self.b.scale, self.result.scale}
        shares = (np.nanmax(errors[at] / np.abs(node.input(at)), initial=0) for at in scales)
        relative = np.prod([1 + share for share in shares]) - 1 + 4 * UNIT_ROUNDOFF
        margin = np.abs(factor) * (doubt + relative * (np.abs(sums) + doubt))
        if node.optional(self.result.scale) is not None:
            margin = margin + errors.get(self.result.zero, 0)
            grid = self.result.grid(node, node.x.dtype)
            return [settle(grid, sums * factor, margin, observed.get(0))]
        return [Outcome(node.outputs[0], margin + errors.get(self.float_bias, 0))]

    def decompose(self, op: Builder, node: Node) -> ir.Value:
        b_ports = self._weight_ports(node.attributes)
        a, b = dequantized(op, node, self.a), dequantized(op, node, b_ports)
        inputs = [channels_first(op, node, a), b]
        if bias := node.optional(self.bias):
            scale = op("Mul", node.optional(self.a.scale), node.optional(self.b.scale))
            axis = along(op, node.optional(self.b.scale), _NO_RESULT)
            inputs.append(op("DequantizeLinear", bias, scale, **axis))
        settings = node.pick(*_WINDOW, "transA", "transB", "alpha")
        y = channels_last(op, node, op(self.layer, *inputs, **settings, beta=settings.get("alpha")))
        if node.optional(self.result.scale):
            return quantized(op, node, y, self.result, node.x)
        return y + bias if (bias := node.optional(self.float_bias)) else y

    def _weight_ports(self, attributes: dict[str, Any]) -> Ports:
        return dataclasses.replace(self.b, axis=0) if attributes.get("transB") else self.b

    def _contract(self, call: Arguments[Array], a: Array, b: Array) -> Array:
        return (_convolve if self.layer == "Conv" else _multiply)(call.attributes, a, b)

    def _channel_axis(self, call: Arguments[Array]) -> int:
        return 1 if self.layer == "Conv" and not call.attributes.get("channels_last") else -1

    def _sums(self, call: Arguments[Array]) -> Array:
        b = self._weight_ports(call.attributes).centred(call)
        sums = self._contract(call, self.a.centred(call), b)
        bias = aligned(call.optional(self.bias), sums.shape, self._channel_axis(call))
        return widen((sums + bias).astype(np.int64).astype(np.int32))

    def _factor(self, call: Arguments[Array], shape: Sequence[int]) -> Array:
        """Returns what one unit of a sum is worth, in steps of the result if that is quantised."""
        a = aligned(call.optional(self.a.scale), shape, self.a.axis)
        b = aligned(call.optional(self.b.scale), shape, self._channel_axis(call))
        step = call.optional(self.result.scale)
        factor = a * b * call.attributes.get("alpha", 1)
        return np.asarray(factor if step is None else factor / aligned(step, shape, -2))

    def _error_of_sums(self, node: Evaluation, errors: Errors) -> Array:
        """Returns how far the sums move with the codes and zero points that are in doubt."""
        sizes, doubts = [], []
        for ports in (self.a, self._weight_ports(node.attributes)):
            sizes.append(size := np.abs(ports.centred(node)))
            of_zero = aligned(errors.get(ports.zero), size.shape, ports.axis)
            doubts.append(np.broadcast_to(errors.get(ports.codes, 0) + of_zero, size.shape))
        shape, axis = node.outputs[0].shape, self._channel_axis(node)
        total = aligned(errors.get(self.bias), shape, axis)
        if doubts[0].any():
            total = total + self._contract(node, doubts[0], sizes[1] + doubts[1])
        if doubts[1].any():
            total = total + self._contract(node, sizes[0], doubts[1])
        return total

    def record(self, name: str, domain: str = "", **fields: Any) -> Record:
        scaled = self.a.scale != ABSENT
        return Record(
            name,
            Trait.QUANTIZED,
            domain=domain,
            integer_weights=((self.b.codes, self.b.zero),),
            reference=self.reference,
            bound=Bound(decide=self.decide),
            **{"decomposition": self.decompose if scaled else None, **fields},
        )


# The operators that give their sums as they are. Later nodes scale those.
INTEGER_PRODUCTS = {
    "ConvInteger": Product("Conv", Ports(0, ABSENT, 2), Ports(1, ABSENT, 3, 0)),
    "MatMulInteger": Product("MatMul", Ports(0, ABSENT, 2, -2), Ports(1, ABSENT, 3)),
}
_CONV = Product("Conv", Ports(0, 1, 2), Ports(3, 4, 5, 0), Ports(ABSENT, 6, 7), bias=8)
_MATMUL = Product("MatMul", Ports(0, 1, 2, -2), Ports(3, 4, 5), Ports(ABSENT, 6, 7, -2))
_GEMM = Product("Gemm", Ports(0, 1, 2), Ports(3, 4, 5), Ports(ABSENT, 7, 8), bias=6)
_TO_FLOAT = Product("MatMul", Ports(0, 2, 4), Ports(1, 3, 5), float_bias=6)


def _to_float(op: Builder, node: Node) -> ir.Value:
    """ORT's fusion may swap the two scales. Only the weight's can be a vector."""
    inputs = list(node.inputs)
    if along(op, node.input(2), _NO_RESULT) and op.rank(node.input(2)) == 1:
        inputs[2:4] = inputs[3], inputs[2]
    return _TO_FLOAT.decompose(op, dataclasses.replace(node, inputs=inputs))


def _with_quantized_input(inputs: Sequence[Any], codes: Any, scale: Any, zero: Any) -> list[Any]:
    """Turns the inputs of DynamicQuantizeMatMul into those of MatMulIntegerToFloat."""
    return [codes, inputs[1], scale, inputs[2], zero, *inputs[3:]]


def _dynamic_matmul(op: Builder, node: Node) -> ir.Value:
    parts = op.several(3, "DynamicQuantizeLinear", node.x)
    return op("MatMulIntegerToFloat", *_with_quantized_input(node.inputs, *parts), domain=MICROSOFT)


def _dynamic_reference(call: Call) -> list[Array]:
    inputs = _with_quantized_input(call.inputs, *linear.quantize_dynamically(call))
    return _TO_FLOAT.reference(dataclasses.replace(call, inputs=inputs))


RECORDS = (
    *(product.record(name) for name, product in INTEGER_PRODUCTS.items()),
    _CONV.record("QLinearConv"),
    _MATMUL.record("QLinearMatMul"),
    _CONV.record("QLinearConv", MICROSOFT),
    _GEMM.record("QGemm", MICROSOFT),
    _TO_FLOAT.record("MatMulIntegerToFloat", MICROSOFT, decomposition=_to_float),
    Record(
        "DynamicQuantizeMatMul",
        Trait.QUANTIZED,
        domain=MICROSOFT,
        integer_weights=((1, 3),),
        decomposition=_dynamic_matmul,
        reference=_dynamic_reference,
    ),
)
