"""Decisions on values that were not recorded. The error of a boolean is 1 where it is in doubt."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.numerics import Array
from ortgrad.opset.standard.bounds import Errors, Evaluation
from ortgrad.opset.table import has_trait
from ortgrad.opset.traits import Trait


def doubt(node: ir.Node, step: Evaluation, errors: Errors) -> Array | None:
    """None if every element is certain."""
    margin = sum(errors.values(), np.zeros(step.outputs[0].shape))
    found = margin != 0
    if has_trait(node, Trait.COMPARES):
        found &= ~(np.abs(np.subtract(step.input(0), step.input(1), dtype=np.float64)) > margin)
    return np.asarray(found, np.float64) if found.any() else None
