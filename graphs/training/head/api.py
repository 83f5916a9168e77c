"""Gives a model the head that a task needs, by replacing the one that it has or by adding one."""

import contextlib
import warnings

import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import discard, operand, operands, remove_unused_constants
from ortgrad.graphs.training.head.activation import probabilities_in
from ortgrad.graphs.training.head.attach import attach_head
from ortgrad.graphs.training.head.axes import Axes
from ortgrad.graphs.training.head.class_names import Classes, rename_classes
from ortgrad.graphs.training.head.initialization import Initializer
from ortgrad.graphs.training.head.meaning import (
    choose_output,
    float_outputs,
    is_auxiliary,
    squeezed_unit,
)
from ortgrad.graphs.training.head.replace import Replacement
from ortgrad.graphs.training.head.search import Head, find_head
from ortgrad.opset.core.errors import InputError, TrainingWarning, blame
from ortgrad.opset.core.table import describe

# Unrelated outputs, such as boxes or another task's two classes, share a small width by chance.
_WIDEST_BY_CHANCE = 4


def set_head(
    model: ir.Model,
    output: str | None,
    classes: Classes,
    seed: int,
    *,
    classifies: bool = True,
    dense: bool = False,
    stacklevel: int = 1,
) -> tuple[ir.Value, list[str]]:
    """Returns the output that has the new classes, and the names of the new weights.

    See `find_head` and `attach_head` for the options.
    """
    axes, start = Axes(model), Initializer(seed)
    chosen = classifier_output(model, output) if classifies else choose_output(model, output)
    rename_classes(model.metadata_props, classes)
    source = chosen
    if nodes := squeezed_unit(axes, chosen, probabilities_in(axes, chosen)):
        source = operand(nodes[0], 0)
        if classes.width > 1:
            _keep_unit_axis(model, nodes)
            axes, source = Axes(model), chosen
    with blame("the head cannot be replaced"):
        head = find_head(axes, source, classifies=classifies)
    if head is None:
        if output is None and not dense:
            chosen = _pooled_features(axes, chosen)
        with blame(f"no head can be added to {chosen.name!r}"):
            return attach_head(axes, chosen, classes.width, start, dense=dense)
    with blame("the head cannot be replaced"):
        replacement = Replacement(
            axes, [head, *_auxiliary_heads(axes, chosen, head)], classes.width
        )
        for value, node in replacement.stranded.items():
            cause = f"{describe(node)} needs the old classes"
            if value is chosen:
                raise InputError(cause)
            message = f"output {value.name!r} is removed, because {cause}"
            warnings.warn(message, TrainingWarning, stacklevel=stacklevel + 1)
        return chosen, replacement.apply(start)


def classifier_output(model: ir.Model, name: str | None) -> ir.Value:
    """Returns the output of this name, or else the first that is neither features nor auxiliary."""
    first = choose_output(model, name)
    others = [value for value in float_outputs(model) if not is_auxiliary(value)]
    if name is not None or len(others) < 2:
        return first
    return next((value for value in others if not is_backbone(model, value.name)), first)


def is_backbone(model: ir.Model, output: str | None) -> bool:
    """Whether an output holds features, so that a classifier needs a head added to it."""
    with contextlib.suppress(InputError):
        return find_head(Axes(model), choose_output(model, output)) is None
    return False


def _keep_unit_axis(model: ir.Model, nodes: list[ir.Node]) -> None:
    """Turns the node that squeezes one unit's axis into a copy, so that more units find room."""
    squeeze, shape = nodes[0], operand(nodes[0], 0).shape
    squeeze.op_type = "Identity"
    squeeze.attributes.clear()
    settings = operands(squeeze)[1:]
    squeeze.resize_inputs(1)
    for value in settings:
        discard(value.producer())
    remove_unused_constants(settings)
    for node in nodes:
        node.outputs[0].shape = shape and shape.copy()
    infer_shapes(model)


def _pooled_features(axes: Axes, first: ir.Value) -> ir.Value:
    """Prefers the backbone's own summary of an example, such as its class token, to a mean."""
    vectors = (value for value in float_outputs(axes.model) if len(axes.shape(value)) == 2)
    return next((value for value in vectors if is_backbone(axes.model, value.name)), first)


def _auxiliary_heads(axes: Axes, chosen: ir.Value, main: Head) -> list[Head]:
    """Returns the other outputs' heads, if they give the same classes."""
    heads = []
    for value in float_outputs(axes.model):
        if value is not chosen and (main.width > _WIDEST_BY_CHANCE or is_auxiliary(value)):
            with contextlib.suppress(InputError):
                heads.append(find_head(axes, value))
    return [head for head in heads if head is not None and head.width == main.width]
