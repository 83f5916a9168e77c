"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, of which the others are made."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import NARROW_TYPES, UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing, shape_rules, ties
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.reference.quantized import linear
from ortgrad.opset.standard.reference.quantized.linear import UINT8, Grid, Ports, spread_over_x
from ortgrad.opset.standard.schemas import MICROSOFT

_NONE = np.zeros(())
# The scale that a tensor of zeros gets from ORT, from ONNX's formula, and from onnx.reference.
_SCALES_OF_ZEROS = (1, 0, 1 / 255)


def dequantized(op: Builder, node: Node, ports: Ports) -> ir.Value:
    """Adds the DequantizeLinear for one operand of a fused operator."""
    codes, scale = node.input(ports.codes), node.optional(ports.scale)
    return op(
        "DequantizeLinear", codes, scale, node.optional(ports.zero), **along(op, scale, ports)
    )


def quantized(op: Builder, node: Node, y: ir.Value, ports: Ports, like: ir.Value) -> ir.Value:
    """Adds the QuantizeLinear for a fused operator's result, whose default type is `like`'s."""
    dtype = op.known(like).dtype or ir.DataType.UINT8
    zero = node.optional(ports.zero) or op.value(np.zeros((), dtype.numpy()))
    scale = node.optional(ports.scale)
    return op("QuantizeLinear", y, scale, zero, **along(op, scale, ports))


def along(op: Builder, scale: ir.Value | None, ports: Ports) -> dict[str, int]:
    """Returns the attribute `axis` if the scale needs one, since the oldest opsets lack it."""
    shape = scale and op.known(scale).shape
    return {} if shape in ((), (1,)) else {"axis": ports.axis}


def settle(grid: Grid, steps: Array, margin: Array, observed: Array | None) -> Outcome:
    """Returns the codes for so many steps from the zero point, which may be off by `margin`.

    The rounding itself may take a reciprocal, multiply by it, and add the zero point first. With
    one more for the scale, that is four roundings. ONNX does not say which integer a NaN becomes.
    """
    margin = margin + 4 * UNIT_ROUNDOFF * (np.abs(steps) + np.abs(grid.zero))
    undefined = np.isnan(steps) & (not linear.is_minifloat(grid.dtype))
    steps, margin = np.where(undefined, 0, steps), np.where(undefined, np.inf, margin)
    return ties.stepped(grid.nearest, steps, margin, observed)


def _quotient_error(x: Array, scale: Array, x_error: Array, scale_error: Array) -> Array:
    room = np.maximum(np.abs(scale) - scale_error, 0)
    return np.asarray((x_error + np.abs(x / scale) * scale_error) / room)


def _decide_codes(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    x, scale = widen(node.x), spread_over_x(node, node.input(1))
    scale_error, zero_error = (spread_over_x(node, errors.get(index)) for index in (1, 2))
    margin = _quotient_error(x, scale, errors.get(0, _NONE), scale_error) + zero_error
    if (precision := node.attributes.get("precision")) in NARROW_TYPES:
        # Both operands and the quotient are rounded to that type.
        unit = float(ml_dtypes.finfo(ir.DataType(precision).numpy()).eps) / 2
        margin = margin + 3 * unit * np.abs(x / scale)
    return [settle(linear.output_grid(node), x / scale, margin, observed.get(0))]


def _dequantizing_error(node: Evaluation) -> list[Array]:
    """A kernel may convert the code, scale it and the zero point apart, and then subtract."""
    sizes = np.abs(widen(node.x)) + np.abs(spread_over_x(node, node.optional(2)))
    return [3 * UNIT_ROUNDOFF * sizes * np.abs(spread_over_x(node, node.input(1)))]


def _decide_dynamic(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """The scale comes from a difference and a quotient. The codes follow the settled zero point."""
    x = widen(node.x)
    error = np.broadcast_to(errors.get(0, _NONE), x.shape)
    scale, offset = linear.dynamic_range(x)
    if not x.any() and not error.any():
        given = widen(observed.get(1, scale))
        usual = given.shape == () and np.isclose(given, _SCALES_OF_ZEROS).any()
        return [Outcome(node.outputs[0]), Outcome(given if usual else scale)]
    high, low = (
        np.asarray((side + error).max(initial=0) - side.max(initial=0)) for side in (x, -x)
    )
    # An extreme may also move inwards, though by no more than its own element's error.
    high, low = np.maximum(high, error.flat[x.argmax()]), np.maximum(low, error.flat[x.argmin()])
    scale_error = (high + low) / 255 + 3 * UNIT_ROUNDOFF * scale
    margin = _quotient_error(offset * scale, scale, low, scale_error)
    zero = settle(Grid(UINT8, _NONE), offset, margin, observed.get(2))
    margin = _quotient_error(x, scale, error, scale_error)
    margin = margin if zero.error is None else margin + zero.error
    codes = settle(Grid(UINT8, widen(zero.value)), x / scale, margin, observed.get(0))
    return [codes, Outcome(scale, scale_error), zero]


_pointwise = kind(Trait.QUANTIZED, shape_rule=shape_rules.like_input, mixes=mixing.quantized)

RECORDS = (
    *(
        _pointwise(
            "QuantizeLinear",
            Trait.QUANTIZES,
            domain=domain,
            reference=linear.quantize,
            bound=Bound(decide=_decide_codes),
        )
        for domain in ("", MICROSOFT)
    ),
    *(
        _pointwise(
            "DequantizeLinear",
            Trait.DEQUANTIZES,
            domain=domain,
            reference=linear.dequantize,
            bound=Bound(_dequantizing_error),
        )
        for domain in ("", MICROSOFT)
    ),
    Record(
        "DynamicQuantizeLinear",
        Trait.QUANTIZED | Trait.QUANTIZES,
        reference=linear.quantize_dynamically,
        bound=Bound(decide=_decide_dynamic),
    ),
)
