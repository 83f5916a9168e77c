"""Finds out whether a value holds probabilities, and of which logits.

The search goes back from the value. Nodes that move or average data are followed by their traits.
Arithmetic is recognised by what it computes, so a softmax is found however it is spelt.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import is_standard, operand
from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.graphs.training.head.axes import Axes
from ortgrad.graphs.training.head.probing import TOLERANCE, Formula, formulas, slope
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.marks import is_quantizer
from ortgrad.opset.core.numerics import Array, is_float
from ortgrad.opset.core.table import attributes_of, has_trait, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Node

_DEEPEST = 24
_LOGIT_RANGE = 3.0  # No usual clip or epsilon matters within it.
_SATURATING_RANGE = 30.0


class Activation(enum.Enum):
    SOFTMAX = "softmax"
    LOG_SOFTMAX = "log-softmax"
    SIGMOID = "sigmoid"
    LOG_SIGMOID = "log-sigmoid"

    @property
    def is_exclusive(self) -> bool:
        """Whether the classes' probabilities add up to 1."""
        return self in (Activation.SOFTMAX, Activation.LOG_SOFTMAX)

    @property
    def is_logarithmic(self) -> bool:
        return self in (Activation.LOG_SOFTMAX, Activation.LOG_SIGMOID)

    @classmethod
    def of(cls, *, exclusive: bool, logarithmic: bool) -> "Activation":
        wanted = (exclusive, logarithmic)
        return next(each for each in cls if (each.is_exclusive, each.is_logarithmic) == wanted)


@dataclasses.dataclass(frozen=True)
class Probabilities:
    """Describes a value that holds probabilities times `scale`, or their logarithms.

    `axis` is that of a softmax, unless a reshape hides it. `logits` emits the logits in the value's
    own shape. It is None where no tensor of the model holds them, as for a mean of two softmaxes.
    """

    activation: Activation
    axis: int | None = None
    logits: Callable[[Builder], ir.Value] | None = None
    scale: float = 1.0


def probabilities_in(axes: Axes, value: ir.Value) -> Probabilities | None:
    """Returns None for a value that ends in no softmax or sigmoid."""
    return _Search(axes).read(value, _DEEPEST)


class _Search:
    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._order = {node: number for number, node in enumerate(axes.model.graph)}
        self.read = functools.cache(self._read)

    def _read(self, value: ir.Value, depth: int) -> Probabilities | None:
        while (node := value.producer()) and is_quantizer(node) and node.inputs:
            value = operand(node, 0)  # Rounding changes no value's meaning.
        integral = value.dtype is not None and not is_float(value.dtype.numpy())
        if node is None or not depth or integral or not (sources := self._axes.data_inputs(node)):
            return None
        if attributes_of(node).get("activation") == "Sigmoid":  # ORT has fused it into a layer.
            splits = has_trait(node, Trait.FUSED)
            write = functools.partial(_without_activation, node, standard_opset(self._axes.model))
            return Probabilities(Activation.SIGMOID, logits=write if splits else None)
        if sources == [node.inputs[0]] and (_moves(node) or _blends(node)):
            inner = self.read(sources[0], depth - 1)
            return inner and self._through(node, [inner], value)
        found = self._by_formula(value, depth)
        is_final = found is not None and (found.logits or found.activation.is_exclusive)
        if is_final or len(sources) < len(node.inputs) or not (_moves(node) or _sums(node)):
            return found
        parts = []
        for source in sources:
            if (part := self.read(source, depth - 1)) is None:
                return found
            parts.append(part)
        return self._through(node, parts, value) or found

    def _through(
        self, node: ir.Node, parts: Sequence[Probabilities], value: ir.Value
    ) -> Probabilities | None:
        """Describes the result of a node that moves, blends or adds up probabilities."""
        activation, scale, sources = (
            parts[0].activation,
            parts[0].scale,
            self._axes.data_inputs(node),
        )
        if any(part.activation is not activation for part in parts):
            return None
        if _sums(node):
            scale = sum(part.scale for part in parts) / (len(parts) if _is_mean(node) else 1)
        elif any(part.scale != scale for part in parts):
            return None
        if activation.is_logarithmic and not _moves(node):
            return None  # A blend of logarithms serves as logits itself.
        writers = [part.logits for part in parts if part.logits]
        exact = _moves(node) and len(writers) == len(parts)
        logits = functools.partial(_moved, node, writers, value) if exact else None

        old = parts[0].axis
        axis = None if old is None else self._axes.after(node, sources[0], old)
        if old is None or (
            axis is not None and self._width(value, axis) == self._width(sources[0], old)
        ):
            return Probabilities(activation, axis, logits, scale)
        if has_trait(node, Trait.REARRANGES):
            return Probabilities(activation, None, logits, scale)
        # Classes were cut from a softmax or joined to it, so each probability now stands alone.
        alone = Activation.of(exclusive=False, logarithmic=activation.is_logarithmic)
        return Probabilities(alone, scale=scale)

    def _width(self, value: ir.Value, axis: int) -> object:
        return self._axes.shape(value)[axis]

    def _by_formula(self, value: ir.Value, depth: int) -> Probabilities | None:
        """Prefers the nearest formula that gives logits to any that only gives probabilities."""
        inexact = []
        for formula in formulas(self._axes, self._order, value):
            with np.errstate(all="ignore"):
                found = _activation_of(formula)
                if found is None and (inner := self.read(formula.source, depth - 1)):
                    found = _recoded(formula, inner)
                found = found or _bounded(formula)
            if found and found.logits:
                return found
            inexact += [found] if found else []
        return max(inexact, key=lambda each: each.activation.is_exclusive, default=None)


def _activation_of(formula: Formula) -> Probabilities | None:
    """Recognises an activation of a multiple of the source, by inverting it."""
    if (sample := formula.sample(-_LOGIT_RANGE, _LOGIT_RANGE)) is None:
        return None
    z, y = sample
    for logarithmic in (False, True) if z.shape == y.shape else ():
        p = np.exp(y) if logarithmic else y
        logs, row = np.log(p), _normalised_axes(p)
        if not row:
            factor = slope(z, logs - np.log1p(-p))
        else:
            factor = slope(*(each - each.mean(row, keepdims=True) for each in (z, logs)))
        if factor is not None:
            activation = Activation.of(exclusive=bool(row), logarithmic=logarithmic)
            axis = row[0] if len(row) == 1 else None
            return Probabilities(
                activation, axis, functools.partial(_times, formula.source, factor)
            )
    return None


def _recoded(formula: Formula, inner: Probabilities) -> Probabilities | None:
    """Recognises a formula that gives a multiple of probabilities, or their logarithms."""
    was_log = inner.activation.is_logarithmic
    span = np.array([0.1, 0.9])
    if (sample := formula.sample(*(np.log(span) if was_log else span * inner.scale))) is None:
        return None
    x, y = sample
    p = np.exp(x) if was_log else x / inner.scale
    for logarithmic in (False, True):
        scale = slope(p, np.exp(y) if logarithmic else y)
        if scale is not None and (scale == 1 if logarithmic else scale > 0):
            activation = Activation.of(
                exclusive=inner.activation.is_exclusive, logarithmic=logarithmic
            )
            return dataclasses.replace(inner, activation=activation, scale=scale)
    return None


def _bounded(formula: Formula) -> Probabilities | None:
    """Recognises any other formula that keeps within 0 and 1, such as a hard sigmoid."""
    if (sample := formula.sample(-_SATURATING_RANGE, _SATURATING_RANGE)) is None:
        return None
    y = sample[1]
    if y.min() < 0 or y.max() > 1 + TOLERANCE or y.min() == y.max():
        return None
    if row := _normalised_axes(y):
        return Probabilities(Activation.SOFTMAX, row[0] if len(row) == 1 else None)
    return Probabilities(Activation.SIGMOID) if y.min() < 0.5 < y.max() else None


def _normalised_axes(p: Array) -> tuple[int, ...]:
    """Returns the axes along which the samples add up to 1. Their last axis counts the trials.

    Before opset 13, a Softmax spans its axis and all after it.
    """
    axes = tuple(axis for axis in range(p.ndim - 1) if p.shape[axis] > 1)
    rows = [(axis,) for axis in axes] + [axes[first:] for first in range(len(axes) - 1)]
    return next((row for row in rows if np.abs(p.sum(row) - 1).max() < TOLERANCE), ())


def _times(value: ir.Value, factor: float, op: Builder) -> ir.Value:
    return value if factor == 1 else _typed(op("Mul", op.cast(value), factor), op.cast(value))


def _without_activation(node: ir.Node, opset: int, op: Builder) -> ir.Value:
    """Emits the other parts of one of ORT's fused layers."""
    bare = dataclasses.replace(
        Node.of(node, opset), attributes=attributes_of(node) | {"activation": ""}
    )
    return _typed(record_of(node).decompose(op, bare)[0], node.outputs[0])


def _moved(
    node: ir.Node, writers: Sequence[Callable[[Builder], ir.Value]], like: ir.Value, op: Builder
) -> ir.Value:
    """Moves logits as the node moves their probabilities."""
    logits = [write(op) for write in writers]
    if has_trait(node, Trait.CASTS | Trait.ELEMENTWISE | Trait.RANDOM):
        return logits[0]
    logits = [op.cast(each, logits[0].dtype or like.dtype or op.float_type) for each in logits]
    inputs, count = [*logits, *node.inputs[len(logits) :]], len(node.outputs)
    results = op.several(count, node.op_type, *inputs, domain=node.domain, **node.attributes)
    result = results[node.outputs.index(like)]
    result.type, result.shape = logits[0].type, like.shape
    return result


def _typed(value: ir.Value, like: ir.Value) -> ir.Value:
    value.type, value.shape = like.type, like.shape
    return value


def _moves(node: ir.Node) -> bool:
    """Whether each element of the result is a copy of one of the data's."""
    nearest = (
        has_trait(node, Trait.RESIZES) and attributes_of(node).get("mode", "nearest") == "nearest"
    )
    return (
        nearest or has_trait(node, Trait.MOVES_DATA | Trait.CASTS) or is_standard(node, "Dropout")
    )


def _blends(node: ir.Node) -> bool:
    """Whether the node averages or picks among positions of one tensor."""
    averages = has_trait(node, Trait.REDUCES) and not has_trait(node, Trait.STAYS_WIDE)
    return averages or has_trait(node, Trait.RESIZES | Trait.POOLS)


def _sums(node: ir.Node) -> bool:
    return _is_mean(node) or is_standard(node, "Add") or is_standard(node, "Sum")


def _is_mean(node: ir.Node) -> bool:
    return is_standard(node, "Mean")
