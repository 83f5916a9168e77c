"""Remainders, bitwise operators, and counts of tokens."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import folds
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record

# Any error in an input can change all the bits of the result.
_OF_EXACT_INPUTS = Bound(spread=None)


def _mod_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    divisor = node.input(1)
    quotient = op("Round", (node.x - op("Mod", node.x, divisor, **node.attributes)) / divisor)
    return [op.sum_to(dy, node.x), -op.sum_to(dy * quotient, divisor)]


def _mod_error(node: Evaluation) -> list[Array]:
    """A remainder is exact. Giving it the divisor's sign takes one addition."""
    return [(not node["fmod"]) * UNIT_ROUNDOFF * np.abs(node.outputs[0])]


def _mod_spread(node: Evaluation, errors: Errors) -> list[Array]:
    """Within its error of a multiple of the divisor, a remainder may jump by the divisor."""
    divisor, y = np.abs(widen(node.input(1))), np.abs(widen(node.outputs[0]))
    error = errors.get(0, 0) + np.ceil(np.abs(widen(node.x)) / divisor) * errors.get(1, 0)
    jumps = (error > 0) & (np.minimum(y, divisor - y) <= error)
    return [np.where(jumps, divisor + error, error)]


def _tokens_error(node: Evaluation) -> list[Array]:
    """A weight may be added once for each time that its n-gram occurs."""
    additions = node.x.shape[-1] * (node["max_skip_count"] + 1) * (node["mode"] == "TFIDF")
    return [additions * UNIT_ROUNDOFF * np.abs(node.outputs[0])]


RECORDS = (
    Record(
        "Mod",
        Trait.ELEMENTWISE,
        fold=folds.mod,
        gradient=_mod_gradient,
        bound=Bound(_mod_error, _mod_spread),
        example={"fmod": 1},
    ),
    *(
        Record(name, Trait.ELEMENTWISE, bound=_OF_EXACT_INPUTS)
        for name in ("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
    ),
    Record("BitCast", Trait.FIXED_TYPES, bound=_OF_EXACT_INPUTS),
    Record("TfIdfVectorizer", bound=Bound(_tokens_error, None)),
)
