"""Products of many factors: ReduceProd, CumProd and the determinant."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import DEVIATIONS, UNIT_ROUNDOFF, Array, sum_roundoff, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds, folds, mixing
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.reductions import Reduction, terms_per_result


class Factors:
    """Splits factors into their zeros and the rest, so that a gradient never divides by zero."""

    def __init__(self, op: GradientBuilder, x: ir.Value) -> None:
        self._op, self.is_zero = op, op("Equal", x, 0.0)
        self.zeros = op("Where", self.is_zero, 1.0, 0.0)
        self.rest = op("Where", self.is_zero, 1.0, x)

    def others(self, zeros: ir.Value, rest: ir.Value) -> ir.Value:
        """Returns each factor's cofactor, given the sum of all `zeros` and product of `rest`."""
        return self._op("Where", self._op("Equal", zeros, self.zeros), rest / self.rest, 0.0)


def _reduce_prod_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    reduce, factors = Reduction(op, node), Factors(op, node.x)
    zeros, rest = reduce("ReduceSum", factors.zeros, 1), reduce("ReduceProd", factors.rest, 1)
    return [reduce.restore(dy) * factors.others(zeros, rest)]


def _cum_prod_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """A zero gets the results in which it is the only one. Any other factor gets all, divided."""
    factors, axis = Factors(op, node.x), node.input(1)
    zeros = op("CumSum", factors.zeros, axis, **node.attributes)
    terms = dy * op("CumProd", factors.rest, axis, **node.attributes)
    backwards = node.attributes | {"reverse": int(not node["reverse"])}
    plain, lone = (
        op("CumSum", op("Where", op("Equal", zeros, count), terms, 0.0), axis, **backwards)
        for count in (0.0, 1.0)
    )
    return [op("Where", factors.is_zero, lone, plain / factors.rest)]


def _det_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Takes each cofactor as the determinant with one row replaced by a unit vector.

    ONNX has no inverse, and this is right for singular matrices too. It needs n⁴ elements.
    """
    places = op("Range", 0, op("Squeeze", op.shape(node.x, [-1])), 1)
    same = op("Equal", op("Unsqueeze", places, [1]), places)
    units = op("Unsqueeze", op("Where", same, 1.0, 0.0), [1])
    matrices = op("Where", op("Unsqueeze", same, [1, 3]), units, op("Unsqueeze", node.x, [-4, -3]))
    return [op("Unsqueeze", dy, [-2, -1]) * op("Det", matrices)]


def _elimination_sizes(x: Array) -> Array:
    """Returns |L|·|U| of Gaussian elimination with partial pivoting, with its rows as in X."""
    rest, sizes = x.copy(), np.zeros(x.shape)
    for column in range(x.shape[-1]):
        entries = rest[..., column, None]
        pivot = np.abs(entries).argmax(-2, keepdims=True)
        row, divisor = np.take_along_axis(rest, pivot, -2), np.take_along_axis(entries, pivot, -2)
        step = entries / np.where(divisor == 0, 1, divisor) * row
        rest, sizes = rest - step, sizes + np.abs(step)
    return sizes


def _determinant_change(x: Array, error: Array) -> Array:
    """Bounds how far determinants move if each element moves by its error.

    To first order that is a sum of errors times cofactors. The higher orders follow from the
    singular values, each of which moves by at most the norm of the errors.
    """
    left, values, right = np.linalg.svd(np.where(np.isfinite(x), x, 0))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    terms = np.abs((left * others[..., None, :]) @ right) * error
    first = np.minimum(terms.sum((-2, -1)), DEVIATIONS * np.linalg.norm(terms, axis=(-2, -1)))
    reach = np.linalg.norm(error, axis=(-2, -1))
    higher = (values + reach[..., None]).prod(-1) - values.prod(-1) - reach * others.sum(-1)
    return np.asarray(first + np.abs(higher))


def _det_error(node: Evaluation) -> list[Array]:
    """Elimination gives the exact pivots of a nearby matrix, and then multiplies them."""
    x, size = widen(node.x), node.x.shape[-1]
    nearby = _determinant_change(x, sum_roundoff(size + 1) * _elimination_sizes(x))
    return [nearby + size * UNIT_ROUNDOFF * np.abs(node.outputs[0])]


def _det_spread(node: Evaluation, errors: Errors) -> list[Array]:
    return [_determinant_change(widen(node.x), np.broadcast_to(errors[0], node.x.shape))]


RECORDS = (
    Record(
        "ReduceProd",
        Trait.REDUCES | Trait.STAYS_WIDE,
        data=1,
        fold=folds.product,
        gradient=_reduce_prod_gradient,
        bound=bounds.products(terms_per_result, [0]),
        example={"axes": [1]},
    ),
    Record(
        "CumProd",
        Trait.STAYS_WIDE,
        data=1,
        mixes=mixing.cumulative,
        gradient=_cum_prod_gradient,
        bound=bounds.products(lambda node: node.x.shape[node.input(1).item()], [0]),
        example={"axis": np.array(1)},
    ),
    Record(
        "Det",
        Trait.STAYS_WIDE | Trait.SPREADS_NAN,
        mixes=mixing.matrices,
        gradient=_det_gradient,
        reference=lambda call: [np.linalg.det(call.x)],
        bound=Bound(_det_error, _det_spread),
        example={"X": (2, 3, 3)},
    ),
)
