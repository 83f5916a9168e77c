"""Runs a model, and keeps the tensors inside it."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.graphs.runtime.runner import Runner
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.numerics import Array, is_float

_FIRST_OPSET_WITH_DROPOUT_SEED = 12


def record(
    model: ir.Model,
    options: onnxruntime.SessionOptions,
    feeds: Mapping[str, Array],
    watched: Iterable[ir.Value | None],
    provider: str | None = None,
) -> dict[str, Array]:
    """Returns the feeds, the outputs and the watched tensors of one run."""
    options.enable_cpu_mem_arena = False  # An arena grows in leaps, and gives nothing back.
    outputs = model.graph.outputs
    declared = len(outputs)
    for value in filter(None, watched):
        computed = bool(value.name) and value.producer() is not None and value.type is not None
        if computed and _is_recordable(value) and not value.is_graph_output():
            outputs.append(value)
    tensors = [value.name or "" for value in outputs if _is_recordable(value)]
    try:
        results = Runner(model, options, provider).run(tensors, feeds)
    finally:
        while len(outputs) > declared:
            outputs.pop()
    return {**feeds, **dict(zip(tensors, results, strict=False))}


def _is_recordable(value: ir.Value) -> bool:
    """Whether ORT can hand the value out. It refuses strings beside bf16, and types NumPy lacks."""
    if not isinstance(value.type, ir.TensorType):
        return value.type is None
    dtype = value.type.dtype.numpy()
    return (is_float(dtype) and dtype.itemsize > 1) or dtype.kind in "biu"


def computed_values(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph for value in node.outputs]


def pin_dropout(model: ir.Model) -> None:
    """Makes every session draw the same masks, and outputs them for the reference to use."""
    if standard_opset(model) < _FIRST_OPSET_WITH_DROPOUT_SEED:
        return
    names = Names(model)
    for index, node in enumerate(model.graph):
        if node.domain == "" and node.op_type == "Dropout" and len(node.inputs) == 3:
            node.attributes.setdefault("seed", ir.AttrInt64("seed", index))
            node.resize_outputs(2)
            mask = node.outputs[1]
            mask.name = mask.name or names.fresh(f"{node.name}/mask")
            mask.type = ir.TensorType(ir.DataType.BOOL)
            if not mask.is_graph_output():
                model.graph.outputs.append(mask)
