"""Operators that write updates into a tensor, at given places."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.sums import roundoff_of_sums
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds, folds, shape_rules
from ortgrad.opset.standard.bounds import EXACT, Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.records.algebra.products import Factors
from ortgrad.opset.standard.reference import indexing


def _gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    x, indices, updates = map(node.input, range(3))
    form, axis = "ND" if node.source.op_type == "ScatterND" else "Elements", node.pick("axis")

    def scatter(into: ir.Value, values: ir.Value, reduction: str) -> ir.Value:
        return op(f"Scatter{form}", into, indices, values, reduction=reduction, **axis)

    def gather(source: ir.Value) -> ir.Value:
        return op(f"Gather{form}", source, indices, **axis)

    match reduction := node["reduction"] or "none":
        case "none":  # Of several updates to one place, only the last has an effect.
            numbers = op.reshape_like(op("Range", 0, op("Size", updates), 1), updates)
            last = scatter(op("Expand", 0, op.shape(x)), numbers, "max")
            kept = op("Where", op("Equal", gather(last), numbers), gather(dy), 0.0)
            return [scatter(dy, op.expand_like(0.0, updates), "none"), None, kept]
        case "add":
            return [dy, None, gather(dy)]
        case "mean":
            share = dy / scatter(op.expand_like(1.0, x), op.expand_like(1.0, updates), "add")
            return [share, None, gather(share)]
        case "mul":
            old, new = Factors(op, x), Factors(op, updates)
            zeros, rest = scatter(old.zeros, new.zeros, "add"), scatter(old.rest, new.rest, "mul")
            others = new.others(gather(zeros), gather(rest))
            return [dy * old.others(zeros, rest), None, gather(dy) * others]
    # Those that tie for the minimum or maximum share dY. Y may have been rounded, so it is redone.
    best = scatter(x, updates, reduction)
    stays, wins = op("Equal", x, best), op("Equal", updates, gather(best))
    share = dy / scatter(op("Where", stays, 1.0, 0.0), op("Where", wins, 1.0, 0.0), "add")
    return [op("Where", stays, share, 0.0), None, op("Where", wins, gather(share), 0.0)]


def _places(node: Evaluation) -> tuple[Array, ...]:
    whole_slices = node.node.source.op_type == "ScatterND"
    return (indexing.slice_places if whole_slices else indexing.element_places)(node.call)


def _total(node: Evaluation, updates: Array) -> Array:
    """Adds up, for each result, the elements of an array that lie where its updates do."""
    total = np.zeros(node.x.shape)
    np.add.at(total, _places(node), updates)
    return total


def _most_terms(node: Evaluation) -> int:
    return int(_total(node, np.ones(node.input(2).shape)).max(initial=0)) + 1


def _sum_error(node: Evaluation) -> list[Array]:
    terms = _most_terms(node) + (node["reduction"] == "mean")
    roundoff = roundoff_of_sums(node.input(2), terms, lambda each: _total(node, each))
    return [roundoff * bounds.sizes(node)]


def _spread(node: Evaluation, errors: Errors) -> list[Array]:
    decline_if(1 in errors, "its indices are in doubt")
    if node["reduction"] == "mul":
        return bounds.by_factors(node, errors, [0, 2])
    return bounds.by_corners(node, errors)


def _decide(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """ONNX does not say which of several updates to one place stays, so they tie."""
    y, got = node.outputs[0], observed.get(0)
    error = _spread(node, errors)[0] if errors else None
    if got is None or got.shape != y.shape or np.array_equal(got, y):
        return [Outcome(y, error)]
    places, updates = _places(node), node.input(2)
    margin = errors.get(2, 0)
    fits = (
        np.abs(widen(got[places]) - widen(updates)) <= margin if errors else got[places] == updates
    )
    return [Outcome(np.where(_total(node, fits) > 0, got.astype(y.dtype), y), error)]


def _bound(node: Node) -> Bound:
    match node["reduction"]:
        case "add" | "mean":
            return Bound(_sum_error, _spread)
        case "mul":
            return Bound(bounds.products(_most_terms, [0, 2]).arithmetic, _spread)
        case "min" | "max":
            return Bound(None, _spread)
    return Bound(decide=_decide)


def _cache_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    update, starts, rank = node.input(1), node.optional(2), op.rank(node.x)
    axis = node["axis"] % rank
    steps = op("Range", 0, op("Squeeze", op.shape(update, [axis])), 1)
    places = op("Reshape", steps, [-1] + [1] * (rank - 1 - axis))
    places = places + op("Reshape", starts, [-1] + [1] * (rank - 1)) if starts else places
    places = op.expand_like(op("Mod", places, op.shape(node.x, [axis])), update)
    kept = op("ScatterElements", dy, places, op.expand_like(0.0, update), axis=axis)
    return [kept, op("GatherElements", dy, places, axis=axis)]


_scatter = kind(
    Trait.NONE, shape_rule=shape_rules.like_input, gradient=_gradient, bound=Bound(by_node=_bound)
)
_BY_ELEMENT = {"data": (3, 3), "indices": [[1, 0, 2], [0, 2, 1]], "updates": (2, 3)}

RECORDS = (
    Record("Scatter", reference=indexing.scatter_elements, bound=Bound(by_node=_bound)),
    _scatter(
        "ScatterElements",
        Trait.SUMS,
        fold=folds.scatter_elements,
        reference=indexing.scatter_elements,
        example=_BY_ELEMENT,
    ),
    _scatter(
        "ScatterND",
        reference=indexing.scatter_slices,
        example={"data": (3, 4), "indices": [[2], [0]], "updates": (2, 4)},
    ),
    Record(
        "TensorScatter",
        data=2,
        shape_rule=shape_rules.like_input,
        gradient=_cache_gradient,
        reference=indexing.update_cache,
        bound=EXACT,
        example={"update": (2, 4, 2, 4), "write_indices": [1, 0]},
    ),
)
