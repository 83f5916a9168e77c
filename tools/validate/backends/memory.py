"""Refuses a validation that will not fit in memory, before anything runs."""

import contextlib
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import reads
from ortgrad.graphs.runtime.footprint import last_uses
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.memory import REFERENCE_BYTES, require_memory
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import record_of
from ortgrad.tools.validate.replay.containers import packed
from ortgrad.tools.validate.whole_run.dataflow import divisor

# Each element of the current node's tensors is copied by the reference and by the comparison.
_WORKING_BYTES = REFERENCE_BYTES + 16
# Each element that a later node still reads has an estimate and an error, in float64.
_LIVE_BYTES = 16
# Each element of an output has an exact result, a rounded one and an allowance, in float64.
_OUTPUT_BYTES = 24
_DIVISOR_BYTES = 4
# The weights are held by the model, the optimized model, the file that ORT is given, and ORT
# itself.
_COPIES_OF_WEIGHTS = 4


def check_memory(model: ir.Model, given: Mapping[str, Array], *, records: bool = True) -> None:
    """Refuses the validation if it needs more memory than this process may use.

    `given` holds the inputs, or a whole trace. With `records`, a run will add all its tensors.
    """
    require_memory("validating the model on these inputs", needed_bytes(model, given, records))


def needed_bytes(model: ir.Model, given: Mapping[str, Array], records: bool) -> int:
    """Estimates the peak memory of a validation.

    All tensors of one run are held at once, while the references work on one node at a time.
    """
    given = {name: packed(contents) for name, contents in given.items()}
    graph = _with_shapes(model, given).graph
    sizes = _sizes(graph, given)
    computed = [value for node in graph for value in node.outputs]
    held = sum(array.nbytes for array in given.values())
    held += sum(sizes[value] * _item_bytes(value) for value in computed) if records else 0
    weights = graph.initializers.values()
    held += _COPIES_OF_WEIGHTS * sum(sizes[value] * _item_bytes(value) for value in weights)
    held += _OUTPUT_BYTES * sum(sizes[value] for value in graph.outputs)
    held += _DIVISOR_BYTES * sum(sizes[value] for value in filter(None, map(divisor, graph)))

    dying, live, most = last_uses(graph), 0, 0
    for node in graph:
        touched = sum(sizes.get(value, 0) for value in {*reads(node), *node.outputs})
        most = max(most, _LIVE_BYTES * live + _WORKING_BYTES * touched)
        live += sum(sizes[value] for value in node.outputs)
        live -= sum(sizes[v] for v in dying[node] if v.producer() and v.graph is graph)
    return held + most


def _with_shapes(model: ir.Model, given: Mapping[str, Array]) -> ir.Model:
    """Returns a copy with the shapes of a run on these inputs, where they can be inferred."""
    model = copy_model(model)
    for value in model.graph.inputs:
        if value.name in given and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape(given[value.name or ""].shape)
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    with contextlib.suppress(InputError):  # The run will say what does not fit together.
        infer_shapes(model)
    return model


def _sizes(graph: ir.Graph, given: Mapping[str, Array]) -> dict[ir.Value, int]:
    """Counts the elements of each value. One of unknown shape takes its node's largest input."""

    def size(value: ir.Value, otherwise: int) -> int:
        if value.name in given:
            return int(np.size(given[value.name or ""]))
        shape = shape_of(value)
        known = [each for each in shape or () if isinstance(each, int)]
        return math.prod(known) if shape is not None and len(known) == len(shape) else otherwise

    sizes = {value: size(value, 0) for value in (*graph.inputs, *graph.initializers.values())}
    for node in graph:
        read = () if record_of(node).reads == 0 else reads(node)
        largest = max((sizes.get(value, 0) for value in read), default=0)
        sizes.update({value: size(value, largest) for value in node.outputs})
    return sizes


def _item_bytes(value: ir.Value) -> int:
    typed = value.dtype is not None and value.dtype != ir.DataType.STRING
    return math.ceil(value.dtype.itemsize) if value.dtype is not None and typed else 4
