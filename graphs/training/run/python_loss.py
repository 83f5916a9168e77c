"""Calls a loss that is a Python function, and checks what it returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortgrad.graphs.training.run.targets import real_array
from ortgrad.graphs.training.settings import PythonLoss
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import show


def call_loss(
    function: PythonLoss, outputs: Mapping[str, Array], target: Any
) -> tuple[float, dict[str, Array]]:
    """Returns the loss, and its float32 gradients in the order of the outputs."""
    shapes = {name: y.shape for name, y in outputs.items() if y.dtype == np.float32}
    result = function(dict(outputs), target)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError(f"the loss must return (value, gradients), not a {type(result).__name__}")
    value, gradients = real_array("the loss's value", result[0]), result[1]
    require(value.size == 1, f"the loss's value must be one number, not {show(value.shape)}")
    named = isinstance(gradients, Mapping) and bool(gradients) and set(gradients) <= set(shapes)
    has = list(gradients) if isinstance(gradients, Mapping) else type(gradients).__name__
    require(named, f"the loss's gradients must map some of {list(shapes)} to arrays, not {has}")
    checked = {}
    for name in (name for name in shapes if name in gradients):
        subject = f"the loss's gradient for {name!r}"
        array = real_array(subject, gradients[name])
        wrong = f"{subject} must have shape {show(shapes[name])}, not {show(array.shape)}"
        require(array.shape == shapes[name], wrong)
        checked[name] = array.astype(np.float32, copy=False)
    return float(value.item()), checked
