"""For each operator: the error of its own float32 arithmetic, and how input errors spread.

docs/numerics.md gives the derivations. The final rounding to the output's type is not included.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.opset.numerics import UNIT_ROUNDOFF, Array, is_float, sum_roundoff, widen
from ortgrad.opset.operator import Operator
from ortgrad.opset.sums import roundoff_along, roundoff_of_products, roundoff_of_sums
from ortgrad.opset.table import attributes_of, operator_of
from ortgrad.tools.replay.decisions import where_spread
from ortgrad.tools.replay.normalization import GroupedNorm, batch_norm_spread
from ortgrad.tools.replay.step import Errors, Step, by_corners, by_products

# No standard fixes the accuracy of exp, tanh or erf. Vector libraries stay well within 16 ulp.
LIBRARY_ERROR = 32 * UNIT_ROUNDOFF
_RESIZE_COORDINATE_STEPS = 4

Arithmetic = Callable[[Step], Sequence[Array]]
Spread = Callable[[Step, Errors], Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Rule:
    """Without `arithmetic` the operator is exact. Without `spread` its inputs must be."""

    arithmetic: Arithmetic | None = None
    spread: Spread | None = by_corners


def _rounds(times: int) -> Arithmetic:
    return lambda step: [times * UNIT_ROUNDOFF * np.abs(step.outputs[0])]


def _library(size: Callable[[Array, Array], Array | float]) -> Arithmetic:
    """`size` takes x and y, and gives the largest quantity that the function is computed from."""
    return lambda step: [
        LIBRARY_ERROR * (np.abs(step.outputs[0]) + size(step.input(0), step.outputs[0]))
    ]


def _sizes(step: Step) -> Array:
    """A linear operator, applied to the sizes of its inputs, sums the sizes of its terms."""
    floats = {
        index: np.abs(array)
        for index, array in enumerate(step.inputs)
        if array is not None and is_float(array.dtype)
    }
    return np.abs(step.run_with(floats)[0])


def _sums(terms: Callable[[Step], int], *, mean: bool = False) -> Arithmetic:
    """Two more roundings allow for a division, or for a product with a reciprocal."""

    def error(step: Step) -> list[Array]:
        count = terms(step)

        def total(values: Array) -> Array:
            return step.run_with({0: widen(values)})[0] * (count if mean else 1)

        return [roundoff_of_sums(step.input(0), count + 2, total) * _sizes(step)]

    return error


def _sum_of_inputs(step: Step) -> list[Array]:
    terms = np.stack(np.broadcast_arrays(*map(step.input, range(len(step.inputs)))))
    return [roundoff_along(terms, 0, extra=2) * _sizes(step)]


def _norm(power: int, root: int = 1) -> Arithmetic:
    """For the `root` of a sum of sizes, each raised to `power`."""

    def error(step: Step) -> list[Array]:
        def sum_of(sizes: Array) -> Array:
            return step.run_with({0: widen(sizes) ** (1 / power)})[0] ** root

        def total(values: Array) -> Array:
            return np.asarray(sum_of(np.maximum(values, 0)) - sum_of(np.maximum(-values, 0)))

        return [roundoff_of_sums(step.input(0) ** power, _reduced(step) + 2, total) * _sizes(step)]

    return error


def _window(step: Step) -> int:
    return math.prod(step.attributes["kernel_shape"])


def _reduced(step: Step) -> int:
    return step.input(0).size // max(step.outputs[0].size, 1)


def product_roundoff(step: Step) -> Array:
    """For Gemm and MatMul, relative to the sizes of the terms. Alpha and beta round too."""
    a, b = step.input(0), step.input(1)
    a = a.T if step.attributes.get("transA") else np.atleast_2d(a)
    b = b.T if step.attributes.get("transB") else b[:, None] if b.ndim == 1 else b
    relative = roundoff_of_products(a, b, extra=3)
    return relative.reshape(step.outputs[0].shape) if relative.ndim else relative


def _gemm(step: Step) -> list[Array]:
    """Its terms are taken apart, because a negative alpha or beta would cancel them."""
    a, b = np.abs(step.input(0)), np.abs(step.input(1))
    sizes = np.abs(step.run([a, b])[0])
    if step.has(2):
        sizes = sizes + np.abs(step.attributes.get("beta", 1) * step.input(2))
    return [product_roundoff(step) * sizes]


def _scatter(step: Step) -> list[Array]:
    """Scattering ones counts the terms of each element."""

    def total(updates: Array) -> Array:
        return step.run_with({0: np.zeros(step.input(0).shape), 2: widen(updates)})[0]

    terms = int(total(np.ones(step.input(2).shape)).max(initial=0)) + 1
    return [roundoff_of_sums(step.input(2), terms, total) * _sizes(step)]


def _interpolation(step: Step) -> list[Array]:
    """A float32 coordinate is off by roundings of the axis' length, which shifts the weights."""
    x, y = step.input(0), step.outputs[0]
    resized = [size for size, out in zip(x.shape, y.shape, strict=True) if size != out]
    largest = np.abs(x[np.isfinite(x)]).max(initial=0)
    shift = _RESIZE_COORDINATE_STEPS * UNIT_ROUNDOFF * sum(resized) * 2 * largest
    terms = 2 ** len(resized) + 2 * len(resized)
    return [sum_roundoff(terms) * np.abs(step.run_with({0: np.abs(x)})[0]) + shift]


def _of_data(step: Step, errors: Errors) -> list[Array]:
    """The other inputs are settings, such as scales, and are used as they are."""
    return by_corners(step, {0: errors[0]} if 0 in errors else {})


def _row_roundoff(step: Step, probabilities: Array) -> Array:
    """Before opset 13 the default axis is another, but then only the last axis has a bound."""
    axis = step.attributes.get("axis", -1)
    return roundoff_of_sums(
        probabilities, probabilities.shape[axis], lambda each: each.sum(axis, keepdims=True)
    )


def _in_row(step: Step, errors: Errors) -> Array:
    """The largest error among the inputs that share an element's sum."""
    error = np.broadcast_to(errors[0], step.input(0).shape)
    return np.asarray(error.max(step.attributes.get("axis", -1), keepdims=True, initial=0))


def _softmax(step: Step) -> list[Array]:
    y = step.outputs[0]
    exponent = np.abs(np.log(np.where(y > 0, y, 1)))
    return [y * (2 * LIBRARY_ERROR + 2 * UNIT_ROUNDOFF * exponent + _row_roundoff(step, y))]


def _log_softmax(step: Step) -> list[Array]:
    y = step.outputs[0]
    return [2 * LIBRARY_ERROR * (1 + np.abs(y)) + _row_roundoff(step, np.exp(y))]


def _rows(rule: Rule, *op_types: str) -> dict[str, Rule]:
    return dict.fromkeys(op_types, rule)


_MOVES = """
    Cast CastLike Compress Concat Constant ConstantOfShape DepthToSpace Expand EyeLike Flatten
    Gather GatherElements GatherND Identity Pad Reshape Shape Size Slice SpaceToDepth Split Squeeze
    Tile Transpose Trilu Unsqueeze
"""
_SELECTS = """
    Abs Ceil Clip Floor GlobalMaxPool Max MaxPool Min Neg ReduceMax ReduceMin Relu Round Sign
    ThresholdedRelu
"""
_NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization")

_STANDARD: dict[str, Rule] = {
    **_rows(Rule(), *_MOVES.split(), *_SELECTS.split()),
    **_rows(Rule(_rounds(1)), "Add", "Sub", "Mul", "LeakyRelu", "PRelu"),
    **_rows(Rule(_rounds(2)), "Div", "Reciprocal", "Sqrt"),
    "Where": Rule(None, where_spread),
    "Dropout": Rule(_rounds(3), _of_data),
    **_rows(Rule(_library(lambda x, y: 0)), "Exp", "Softsign"),
    **_rows(Rule(_library(lambda x, y: 1)), "Cos", "Elu", "Erf", "HardSigmoid", "Log", "Selu"),
    **_rows(Rule(_library(lambda x, y: 1)), "Sigmoid", "Sin", "Softplus", "Tanh"),
    **_rows(Rule(_library(lambda x, y: np.abs(x))), "Gelu", "HardSwish", "Mish", "Swish"),
    "Pow": Rule(_library(lambda x, y: np.abs(y * np.log(np.where(y == 0, 1, np.abs(y)))))),
    **_rows(Rule(_sums(_reduced, mean=True)), "GlobalAveragePool", "ReduceMean"),
    "ReduceSum": Rule(_sums(_reduced)),
    "ReduceL1": Rule(_norm(1), None),
    "ReduceL2": Rule(_norm(2, root=2), None),
    "ReduceSumSquare": Rule(_norm(2), None),
    **_rows(Rule(_sum_of_inputs), "Mean", "Sum"),
    "AveragePool": Rule(_sums(_window, mean=True)),
    "CumSum": Rule(_sums(lambda step: max(step.input(0).shape))),
    "MatMul": Rule(_gemm, by_products),
    "ScatterElements": Rule(_scatter),
    "Gemm": Rule(_gemm, by_products),
    "Resize": Rule(_interpolation, _of_data),
    "Softmax": Rule(_softmax, lambda step, e: [step.outputs[0] * np.expm1(2 * _in_row(step, e))]),
    "LogSoftmax": Rule(_log_softmax, lambda step, e: [e[0] + _in_row(step, e)]),
    **{name: Rule(GroupedNorm(name).arithmetic, GroupedNorm(name).spread) for name in _NORMS},
}

_OURS: dict[str, Spread | None] = {
    "ConvFprop": by_products,
    "ConvDgrad": by_products,
    "ConvWgrad": by_products,
    "NearestInterp": _of_data,
    "NearestInterpGrad": _of_data,
    "BatchNormMixed": batch_norm_spread,
}


def rule_for(node: ir.Node, opset: int) -> Rule | None:
    if operator := operator_of(node):
        return Rule(functools.partial(_own_arithmetic, operator), _OURS.get(operator.name))
    if node.domain != "" or _reference_differs(node, opset):
        return None
    return _STANDARD.get(node.op_type)


def _own_arithmetic(operator: Operator, step: Step) -> Sequence[Array]:
    return operator.arithmetic_errors(step.attributes, step.inputs)


def _reference_differs(node: ir.Node, opset: int) -> bool:
    """Forms that onnx.reference computes otherwise than runtimes do, or with negative weights."""
    attributes = attributes_of(node)
    if node.op_type == "Resize":
        plain = not attributes.get("antialias") and opset > 10
        cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return attributes.get("mode") != "linear" or cropped or not plain
    if node.op_type == "ScatterElements":
        return attributes.get("reduction", "none") not in ("none", "add")
    if node.op_type in ("Softmax", "LogSoftmax") and opset < 13:
        shape, axis = node.outputs[0].shape, attributes.get("axis", 1)
        return axis != -1 and (shape is None or axis != len(shape) - 1)
    return False
