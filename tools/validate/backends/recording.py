"""Runs a model, and keeps the tensors inside it."""

from collections.abc import Iterable, Mapping

import onnx
import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.graphs.ir.subgraphs import BranchExports, branch_nodes
from ortgrad.graphs.runtime.runner import Runner
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.numerics import Array, is_foreign, is_number

_FIRST_OPSET_WITH_DROPOUT_SEED = 12


def record(
    model: ir.Model,
    options: onnxruntime.SessionOptions,
    feeds: Mapping[str, Array],
    watched: Iterable[ir.Value | None],
    provider: str | None = None,
) -> dict[str, Array]:
    """Returns the feeds, the outputs and the watched tensors of one run.

    A tensor of a branch is among them only if that branch ran.
    """
    values = [value for value in watched if value is not None and _is_computed(value)]
    if all(value.graph is model.graph for value in values):
        return _run(model, options, feeds, values, provider)
    chosen, model = {value.name for value in values}, copy_model(model)
    exports = BranchExports(model, Names(model))
    allowed = onnx.defs.get_schema("If", standard_opset(model)).outputs[0].types
    shown = {
        value: exports.export(value)
        for value in computed_values(model)
        if value.name in chosen
        if value.graph is model.graph or f"tensor({value.dtype})".lower() in allowed
    }
    trace = _run(model, options, feeds, shown.values(), provider)
    for value, outer in shown.items():
        if outer is not value and (array := trace.pop(outer.name or "")).size:
            trace[value.name or ""] = array
    return trace


def _run(
    model: ir.Model,
    options: onnxruntime.SessionOptions,
    feeds: Mapping[str, Array],
    watched: Iterable[ir.Value],
    provider: str | None,
) -> dict[str, Array]:
    options.enable_cpu_mem_arena = False  # An arena grows in leaps, and gives nothing back.
    outputs = model.graph.outputs
    declared = len(outputs)
    for value in watched:
        if not value.is_graph_output():
            outputs.append(value)
    # ORT gives no sequence beside a tensor of a type that NumPy lacks.
    containers = not any(value.dtype and is_foreign(value.dtype.numpy()) for value in outputs)
    tensors = [v.name or "" for v in outputs if _is_recordable(v, containers=containers)]
    try:
        results = Runner(model, options, provider).run(tensors, feeds)
    finally:
        while len(outputs) > declared:
            outputs.pop()
    return {**feeds, **dict(zip(tensors, results, strict=False))}


def _is_computed(value: ir.Value) -> bool:
    typed = bool(value.name) and value.type is not None
    return typed and value.producer() is not None and _is_recordable(value)


def _is_recordable(value: ir.Value, *, containers: bool = False) -> bool:
    """Whether ORT can hand the value out. It refuses strings beside bf16."""
    if value.dtype is None or not (containers or isinstance(value.type, ir.TensorType)):
        return value.type is None
    return is_number(value.dtype.numpy())


def computed_values(model: ir.Model) -> list[ir.Value]:
    return [value for node in branch_nodes(model.graph) for value in node.outputs]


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
