"""Operators that make a tensor from shapes, attributes or chance."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import folds, mixing, shape_rules, ties
from ortgrad.opset.standard.bounds import EXACT, Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record


def _range_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    places = op.cast(op("Range", 0, op("Size", dy), 1), op.float_type)
    dstart, dstep = (op("ReduceSum", each, keepdims=0) for each in (dy, dy * places))
    return [op.reshape_like(dstart, node.x), None, op.reshape_like(dstep, node.input(2))]


def _decide_range(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """A runtime may add up the steps, and a last element that all but meets the limit is a tie."""
    start, limit, step = (widen(each).reshape(()) for each in node.operands())
    start_error, limit_error, step_error = (np.max(errors.get(index, 0)) for index in range(3))
    steps, got = (limit - start) / step, observed.get(0)
    whole = all(each == np.rint(each) and abs(each) < 2**23 for each in (start, limit, step))
    roundoff = 0 if whole else UNIT_ROUNDOFF
    margin = (start_error + limit_error + abs(steps) * step_error) / abs(step)
    seen = None if got is None else np.array(got.size)
    count = ties.stepped(np.ceil, steps, margin + 3 * roundoff * abs(steps), seen).value
    places = np.arange(max(int(count), 0))
    y = start + places * step
    own = (places + 1) * roundoff * np.maximum(abs(start), np.abs(y))
    error = own + start_error + places * step_error
    return [Outcome(y.astype(node.outputs[0].dtype), error if error.any() else None)]


def _range_bound(node: Node) -> Bound:
    is_real = node.y.dtype is not None and node.y.dtype.is_floating_point()
    return Bound(decide=_decide_range) if is_real else Bound(spread=None)


RECORDS = (
    Record("Constant", Trait.FIXED_TYPES, bound=EXACT),
    Record("Shape", Trait.RUNS_NARROW, reads=0, bound=EXACT),
    Record("Size", reads=0, bound=EXACT),
    Record("EyeLike", reads=0, bound=EXACT),
    Record(
        "ConstantOfShape",
        Trait.GENERATES,
        shape_rule=shape_rules.filled,
        fold=folds.filled,
        mixes=mixing.nothing,
        bound=EXACT,
    ),
    Record(
        "Range",
        Trait.GENERATES | Trait.SIZED_BY_VALUES,
        shape_rule=shape_rules.arange,
        fold=folds.arange,
        gradient=_range_gradient,
        bound=Bound(by_node=_range_bound),
        example={"start": (), "limit": np.array(5, np.float32), "delta": np.array(0.7, np.float32)},
    ),
    Record("Bernoulli", Trait.RANDOM),
    Record("Multinomial", Trait.RANDOM),
    Record("RandomNormal", Trait.RANDOM),
    Record("RandomUniform", Trait.RANDOM),
    Record("RandomNormalLike", Trait.RANDOM, reads=0),
    Record("RandomUniformLike", Trait.RANDOM, reads=0),
)
