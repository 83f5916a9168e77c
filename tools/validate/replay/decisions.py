"""Finds where a comparison or logical operator may decide either way, given its inputs' errors."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Errors, Evaluation


def doubt(node: ir.Node, evaluation: Evaluation, errors: Errors) -> Array | None:
    """Returns the error of a boolean output: 1 where it is in doubt, or None if all is certain."""
    margin = sum(errors.values(), np.zeros(evaluation.outputs[0].shape))
    found = margin != 0
    if has_trait(node, Trait.COMPARES):
        found &= ~(
            np.abs(np.subtract(evaluation.input(0), evaluation.input(1), dtype=np.float64)) > margin
        )
    return np.asarray(found, np.float64) if found.any() else None
