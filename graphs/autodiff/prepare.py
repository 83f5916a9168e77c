"""Brings a mapped model into the state that is differentiated: opset, branches and layers."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert.lower import LOWERED_OPSET
from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.control_flow.loops import stack_lists
from ortgrad.graphs.ir.control_flow.sequences import dissolve_sequences
from ortgrad.graphs.ir.editing import (
    is_standard,
    is_used,
    operand,
    optional,
    set_attributes,
    substitute,
)
from ortgrad.graphs.ir.onnx_tools import raise_opset
from ortgrad.graphs.ir.parameters import origin
from ortgrad.graphs.ir.subgraphs import BranchExports, branch_nodes, inline_decided_branches
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.table import attributes_of, has_trait, operator_of
from ortgrad.opset.core.traits import Trait

BATCH_NORM_MODES = ("file", "batch", "frozen")

# Given a builder, a shape and the Dropout's number, emits float32 noise that is uniform in [0, 1).
Noise = Callable[[Builder, ir.Value, int], ir.Value]


def prepare(model: ir.Model, batch_norm: str = "file") -> ir.Model:
    """The argument, a model from `map_model`, is used up: look its values up again by name.

    Afterwards each batch norm has its saved statistics, each Dropout its mask, and each recurrent
    layer the results of all its steps.
    """
    known = isinstance(batch_norm, str) and batch_norm in BATCH_NORM_MODES
    require(known, f"batch_norm must be one of {list(BATCH_NORM_MODES)}, not {batch_norm!r}")
    model = _raised(model)
    simplify_control_flow(model)
    names, analysis = Names(model), ShapeAnalysis(model)
    for node in model.graph.all_nodes():
        node.name = node.name or names.fresh(node.op_type)
        _say_what_ort_runs(node, analysis, names)
        if operator_of(node) is BATCH_NORM_MIXED:
            if batch_norm != "file":
                set_attributes(node, training_mode=int(batch_norm == "batch"))
            _output(node, 3, "saved_mean", FLOAT32, names)
            _output(node, 4, "saved_inv_std", FLOAT32, names)
        elif is_standard(node, "Dropout") and optional(node, 2) is not None:
            _output(node, 1, "mask", ir.DataType.BOOL, names)
        elif has_trait(node, Trait.RECURRENT) and (x := optional(node, 0)):
            _output(node, 0, "steps", x.dtype or FLOAT32, names)
    infer_shapes(model)
    return model


def simplify_control_flow(model: ir.Model) -> None:
    """Replaces the branches and sequences that the graph can do without."""
    inline_decided_branches(model)
    stack_lists(model)
    dissolve_sequences(model)


def _say_what_ort_runs(node: ir.Node, analysis: ShapeAnalysis, names: Names) -> None:
    """Respells the forms whose kernel in ORT gives another shape than ORT's own inference.

    The backward pass reads shapes, and ORT would fold those reads into the inferred sizes.
    """

    def constant(index: int) -> Array | None:
        return analysis.constant(value) if (value := optional(node, index)) else None

    if is_standard(node, "Squeeze") and (axes := constant(1)) is not None and not axes.size:
        node.resize_inputs(1)  # An empty list squeezes every axis of size 1, as no list does.
    elif is_standard(node, "Slice"):
        ends, steps = constant(2), constant(4)
        if ends is not None and steps is not None and ends.shape == steps.shape:
            # The largest integer of either width ends a backward slice before the first element.
            is_open = (steps < 0) & np.isin(ends, (2**31 - 1, 2**63 - 1))
            if is_open.any():
                ends = np.where(is_open, np.iinfo(ends.dtype).min, ends)
                node.replace_input_with(2, Builder(node, names).value(ends))


def _raised(model: ir.Model) -> ir.Model:
    """Raises the opset. ONNX turns each Upsample into a nameless Resize, which gets its name."""
    upsamples = [node.name for node in model.graph.all_nodes() if node.op_type == "Upsample"]
    model = raise_opset(model, LOWERED_OPSET)
    resizes = (n for n in model.graph.all_nodes() if n.op_type == "Resize" and not n.name)
    for node, name in zip(resizes, upsamples, strict=False):
        node.name = name
    return model


def running_statistics(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """The float32 value after a step, for each initializer that a batch norm in training updates.

    Call it once, while they are still initializers. A layer that is applied twice updates twice.
    One in the body of a loop is frozen instead, so that it trains as it will later run.
    """
    names, updated = Names(model), dict[ir.Value, ir.Value]()
    for node in set(model.graph.all_nodes()) - set(branch_nodes(model.graph)):
        if operator_of(node) is BATCH_NORM_MIXED:
            set_attributes(node, training_mode=0)
    exports = BranchExports(model, names)
    for node in list(branch_nodes(model.graph)):
        if operator_of(node) is BATCH_NORM_MIXED and attributes_of(node).get("training_mode"):
            for index, label in ((3, "running_mean"), (4, "running_var")):
                old = node.inputs[index]
                initializer = old and origin(old)
                if old is None or initializer is None or initializer.shape != old.shape:
                    continue
                before = updated.get(initializer, initializer)
                node.replace_input_with(index, before)
                after = _output(node, index - 2, label, FLOAT32, names)
                after.shape = old.shape
                updated[initializer] = exports.export(after, before)
                updated[initializer].shape = old.shape
    return updated


def replace_dropout(model: ir.Model, noise: Noise | None) -> None:
    """Draw the masks of the Dropouts in training mode from `noise`. Without it, drop nothing."""
    dropouts = [node for node in branch_nodes(model.graph) if is_standard(node, "Dropout")]
    if not dropouts:
        return
    names, analysis = Names(model), ShapeAnalysis(model)
    for number, node in enumerate(dropouts):
        op = Builder(node, names)
        x, ratio, training = operand(node, 0), optional(node, 1), optional(node, 2)
        fixed = training and analysis.constant(training)
        idle = training is None or (fixed is not None and not fixed)
        # At a ratio of 0 the noise is asked for and then dropped, so its key is still an input.
        drawn = None if idle or noise is None else noise(op, op("Shape", x), number)
        rate = None if ratio is None else analysis.constant(ratio)
        if drawn is None or (rate is not None and not np.any(rate)):
            results = [op("Identity", x), op("Expand", np.array(True), op("Shape", x))]
        else:
            share = op.value(0.5) if ratio is None else op.cast(ratio)
            share = op("Where", training, share, 0.0) if fixed is None else share
            kept = op("GreaterOrEqual", drawn, share)
            y = op("Where", kept, op("Div", op.cast(x), op("Sub", 1.0, share)), 0.0)
            y.dtype = FLOAT32
            results = [op.cast(y, x.dtype or FLOAT32), kept]
        substitute(node, results, op.nodes)


def _output(node: ir.Node, index: int, label: str, dtype: ir.DataType, names: Names) -> ir.Value:
    present = len(node.outputs)
    node.resize_outputs(max(present, index + 1))
    for value in node.outputs[present:]:
        value.name = ""
    value = node.outputs[index]
    value.name = value.name or names.fresh(f"{node.name}/{label}")
    if not is_used(value):
        value.type = ir.TensorType(dtype)
    return value
