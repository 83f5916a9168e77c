"""Writes each standard elementwise operator as the steps of a program."""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands
from ortgrad.graphs.mapping.rule import Source, decline_if
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.internal.program import RESULT_TYPES
from ortgrad.opset.internal.program_operations import OPERATIONS
from ortgrad.opset.numerics import FLOAT32
from ortgrad.opset.operator import READABLE_TYPES

_BOOL = ir.DataType.BOOL
Activation = Callable[..., ir.Value]


def _operation(op: Emitter, source: Source) -> ir.Value:
    name, inputs = source.node.op_type, operands(source.node)
    conditions = OPERATIONS[name].conditions
    decline_if(any(value.dtype != _BOOL for value in inputs[:conditions]), "not a condition")
    _require_floats(inputs[conditions:])
    decline_if(not all(source.attributes.values()), "IsInf looks for one sign")
    return op.step(name, *inputs)


def _require_floats(values: list[ir.Value]) -> None:
    """Narrow operands have been widened by now. Integers and float64 need their own arithmetic."""
    decline_if(any(value.dtype != FLOAT32 for value in values), "not float32")


def _cast(op: Emitter, source: Source) -> ir.Value:
    x, dtype = source.input(0), source.node.outputs[0].dtype
    decline_if(x.dtype not in READABLE_TYPES or dtype not in RESULT_TYPES, "not a program's type")
    if dtype == _BOOL:
        return op.step("Not", op.step("Equal", x, 0.0))
    return op.step("Cast", x, dtype=dtype)


def _variadic(name: str, op: Emitter, source: Source) -> ir.Value:
    _require_floats(operands(source.node))
    return functools.reduce(functools.partial(op.step, name), operands(source.node))


def _mean(op: Emitter, source: Source) -> ir.Value:
    return op.step("Div", _variadic("Add", op, source), float(len(source.node.inputs)))


def _pow(op: Emitter, source: Source) -> ir.Value:
    x = source.input(0)
    if x.dtype == FLOAT32 and op.editor.number(source.input(1)) == 2:
        decline_if(not op.editor.same_shape(x, source.node.outputs[0]), "the exponent adds axes")
        return op.step("Mul", x, x)
    return _operation(op, source)


def _clip(op: Emitter, source: Source) -> ir.Value:
    _require_floats(operands(source.node))
    decline_if(not op.editor.same_shape(source.input(0), source.node.outputs[0]), "bad bounds")
    x = source.input(0)
    for index, (name, step) in enumerate((("min", "Max"), ("max", "Min")), 1):
        if (bound := source.optional(index) or source.attributes.get(name)) is not None:
            x = op.step(step, x, bound)
    return x


def _leaky(op: Emitter, x: ir.Value, alpha: float | ir.Value = 0.01) -> ir.Value:
    return op.step("Where", op.step("Less", x, 0.0), op.step("Mul", x, alpha), x)


def _elu(op: Emitter, x: ir.Value, alpha: float = 1.0) -> ir.Value:
    below = op.step("Mul", op.step("Sub", op.step("Exp", x), 1.0), alpha)
    return op.step("Where", op.step("Less", x, 0.0), below, x)


def _selu(op: Emitter, x: ir.Value, alpha: float = 1.6732632, gamma: float = 1.050701) -> ir.Value:
    return op.step("Mul", _elu(op, x, alpha), gamma)


def _hard_sigmoid(op: Emitter, x: ir.Value, alpha: float = 0.2, beta: float = 0.5) -> ir.Value:
    line = op.step("Add", op.step("Mul", x, alpha), beta)
    return op.step("Min", op.step("Max", line, 0.0), 1.0)


def _softplus(op: Emitter, x: ir.Value) -> ir.Value:
    """log(1 + t) is corrected by the rounding of 1 + t, so that a small result keeps its digits."""
    tail = op.step("Exp", op.step("Neg", op.step("Abs", x)))
    total = op.step("Add", tail, 1.0)
    lost = op.step("Div", op.step("Sub", tail, op.step("Sub", total, 1.0)), total)
    return op.step("Add", op.step("Max", x, 0.0), op.step("Add", op.step("Log", total), lost))


def _gelu(op: Emitter, x: ir.Value, approximate: str = "none") -> ir.Value:
    decline_if(approximate not in ("none", "tanh"), "unknown approximation")
    if approximate == "tanh":
        gain = math.sqrt(2 / math.pi)
        slope = op.step("Add", op.step("Mul", op.step("Mul", x, x), gain * 0.044715), gain)
        curve = op.step("Tanh", op.step("Mul", x, slope))
    else:
        curve = op.step("Erf", op.step("Mul", x, math.sqrt(0.5)))
    return op.step("Mul", op.step("Mul", x, 0.5), op.step("Add", curve, 1.0))


def _swish(op: Emitter, x: ir.Value, alpha: float = 1.0) -> ir.Value:
    return op.step("Mul", x, op.step("Sigmoid", op.step("Mul", x, alpha)))


# Each takes the node's inputs, and its attributes as keywords.
_ACTIVATIONS: dict[str, Activation] = {
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda op, x: op.step("Mul", x, _hard_sigmoid(op, x, 1 / 6)),
    "LeakyRelu": _leaky,
    "Mish": lambda op, x: op.step("Mul", x, op.step("Tanh", _softplus(op, x))),
    "PRelu": _leaky,
    "Relu": lambda op, x: op.step("Max", x, 0.0),
    "Selu": _selu,
    "Softplus": _softplus,
    "Softsign": lambda op, x: op.step("Div", x, op.step("Add", op.step("Abs", x), 1.0)),
    "Swish": _swish,
}


def _activation(op: Emitter, source: Source) -> ir.Value:
    _require_floats(operands(source.node))
    return _ACTIVATIONS[source.node.op_type](op, *source.node.inputs, **source.attributes)


RULES: dict[str, Callable[[Emitter, Source], ir.Value]] = {
    **{name: _operation for name, each in OPERATIONS.items() if each.rounds_to == FLOAT32},
    **dict.fromkeys(_ACTIVATIONS, _activation),
    "Cast": _cast,
    "Clip": _clip,
    "Max": functools.partial(_variadic, "Max"),
    "Mean": _mean,
    "Min": functools.partial(_variadic, "Min"),
    "Pow": _pow,
    "Sum": functools.partial(_variadic, "Add"),
}
