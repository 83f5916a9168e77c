"""Which value of the converted model a value of the optimized graph stands for.

Its name tells, and `validate` checks what it tells. A pass that changes what a value holds must
rename it. A value under any other name is a step on the way.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.opset.numerics import Array

CHANNELS_LAST = "/channels_last"  # The end of the name of a value whose layout has changed.


def original_tensors(converted: ir.Model, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Those tensors of an optimized run that `converted` has too, in its names and layout."""
    found = {}
    computed = (value for node in converted.graph for value in node.outputs)
    names = {value.name or "" for value in (*converted.graph.inputs, *computed)}
    for name in names:
        if name in tensors:
            found[name] = tensors[name]
        elif (moved := name + CHANNELS_LAST) in tensors and moved not in names:
            found[name] = np.moveaxis(tensors[moved], -1, 1)
    return found
