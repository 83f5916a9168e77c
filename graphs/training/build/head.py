"""Gives a model's last layer a new number of classes, and new random weights."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import optional
from ortgrad.opset.conv.operators import CONV_FPROP
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import Shape, declarable, shape_of
from ortgrad.opset.core.table import attributes_of, describe, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait

# What may stand between the last layer and the output: none of it depends on the class count.
_AFTER_THE_HEAD = (
    Trait.CASTS | Trait.REARRANGES | Trait.POOLS | Trait.REDUCES | Trait.RESIZES | Trait.RANDOM
)


@dataclasses.dataclass(frozen=True)
class _Weight:
    """An initializer, the port at which the head first reads it, and its class axis."""

    value: ir.Value
    node: ir.Node
    index: int
    axis: int


def replace_head(model: ir.Model, output: ir.Value, classes: int, seed: int) -> list[str]:
    """Returns the names of the new weights, which start as PyTorch's do. The model is loaded."""
    analysis = ShapeAnalysis(model)
    analysis.info(output)
    layer, behind, biases = _find_layer(output)
    weight, fan_in = _layer_weight(layer)
    if optional(layer, 2) is not None:
        biases.append(_traced(layer, 2, -1))
    old = _shape(weight.value)[weight.axis]
    before = shape_of(output)

    names, random, bound = Names(model), np.random.default_rng(seed), 1 / math.sqrt(max(fan_in, 1))
    made = []
    for each in (weight, *biases):
        shape = list(_shape(each.value)) or [1]
        wide = [axis for axis, size in enumerate(shape) if size == old]
        shape[each.axis if each is weight or old == 1 or not wide else wide[0]] = classes
        require_memory(f"a head of {classes} classes", 12 * math.prod(shape))  # Drawn in float64.
        array = random.uniform(-bound, bound, shape).astype(np.float32)
        made.append(_set_input(model, names, each.node, each.index, array))
    for node in behind:
        _resize_size_list(model, analysis, names, node, old, classes)

    for node in (layer, *behind):
        node.outputs[0].shape = None
    infer_shapes(model)
    output.shape = _new_shape(before, shape_of(output), old, classes)
    return made


def _find_layer(output: ir.Value) -> tuple[ir.Node, list[ir.Node], list[_Weight]]:
    """The last layer, the nodes behind it, and any bias that a separate node adds."""
    value: ir.Value | None = output
    behind, biases = list[ir.Node](), list[_Weight]()
    while value is not None and (node := value.producer()) is not None:
        alone = len(value.uses()) + value.is_graph_output() == 1
        require(alone, f"the head cannot be replaced: {value.name!r} is also used elsewhere")
        if has_trait(node, Trait.CONTRACTS) and operator_of(node) in (None, CONV_FPROP):
            return node, behind, biases
        behind.append(node)
        constant = [index for index in range(len(node.inputs)) if _source(node, index, -1)]
        if node.op_type == "Add" and len(constant) == 1:
            biases.append(_traced(node, constant[0], _bias_axis(node, constant[0])))
            value = node.inputs[1 - constant[0]]
            continue
        require(
            _takes_any_width(node),
            f"the head cannot be replaced: {describe(node)} follows the last layer",
        )
        value = node.inputs[0]
    raise InputError(f"the head cannot be replaced: no Gemm, MatMul or Conv gives {output.name!r}")


def _takes_any_width(node: ir.Node) -> bool:
    """Whether a node may end a classifier of any width, as a softmax or an activation does."""
    one_operand = len(node.inputs) == 1 and has_trait(node, Trait.ELEMENTWISE)
    activation = one_operand and not has_trait(node, Trait.STAYS_WIDE)
    return activation or record_of(node).loss is not None or has_trait(node, _AFTER_THE_HEAD)


def _bias_axis(add: ir.Node, index: int) -> int:
    layer = (add.inputs[1 - index] or ir.Value()).producer()
    spatial = has_trait(layer, Trait.WINDOWED)
    return 1 - len(shape_of(add.outputs[0]) or (0, 0)) if spatial else -1


def _layer_weight(layer: ir.Node) -> tuple[_Weight, int]:
    attributes = attributes_of(layer)
    require(attributes.get("group", 1) == 1, f"the head, {describe(layer)}, is grouped")
    match layer.op_type:
        case "Gemm":
            axis = 0 if attributes.get("transB") else 1
        case "MatMul":
            axis = -1
        case other:
            axis = 1 if other == "ConvTranspose" else 0
    weight = _traced(layer, 1, axis)
    shape = _shape(weight.value)
    require(len(shape) > 1, f"the head, {describe(layer)}, has no axis for classes")
    return weight, math.prod(shape) // max(shape[weight.axis], 1)


def _source(node: ir.Node, index: int, axis: int) -> _Weight | None:
    while (value := node.inputs[index]) is not None and not value.is_initializer():
        producer = value.producer()
        if producer is None or not (has_trait(producer, Trait.CASTS) or _keeps_its_axes(producer)):
            return None
        if producer.op_type == "Transpose":
            order = attributes_of(producer).get("perm")
            axis = order[axis] if order else -1 - axis
        node, index = producer, 0
    return None if value is None else _Weight(value, node, index, axis)


def _keeps_its_axes(node: ir.Node) -> bool:
    """Whether a node gives its input's axes as they are, though perhaps in another order."""
    reshapes = has_trait(node, Trait.RESHAPES) and not has_trait(node, Trait.ELEMENTWISE)
    return has_trait(node, Trait.REARRANGES) and not reshapes


def _traced(node: ir.Node, index: int, axis: int) -> _Weight:
    weight = _source(node, index, axis)
    if weight is None:
        raise InputError(f"the head cannot be replaced: {describe(node)} has computed weights")
    return weight


def _shape(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def _set_input(model: ir.Model, names: Names, node: ir.Node, index: int, array: Array) -> str:
    """An initializer keeps its name, unless another node needs its old contents."""
    value = node.inputs[index]
    assert value is not None and value.dtype is not None
    tensor = ir.tensor(array.astype(value.dtype.numpy()))
    if len(value.uses()) > 1 or not value.is_initializer():
        name = names.fresh(f"{value.name}_head")
        value = ir.Value(name=name, type=value.type, const_value=tensor)
        model.graph.register_initializer(value)
        node.replace_input_with(index, value)
    value.const_value, value.shape = tensor, ir.Shape(array.shape)
    return value.name or ""


def _resize_size_list(
    model: ir.Model, analysis: ShapeAnalysis, names: Names, node: ir.Node, old: int, classes: int
) -> None:
    """A Reshape or a resize may spell out the old number of classes in a constant."""
    lists_sizes = node.op_type == "Reshape" or has_trait(node, Trait.RESIZES)
    for index, value in enumerate(
        node.inputs if lists_sizes and "axes" not in node.attributes else ()
    ):
        sizes = analysis.constant(value) if value and value.dtype == ir.DataType.INT64 else None
        if sizes is not None and sizes.ndim == 1 and old in sizes[1:]:
            sizes[1 + sizes[1:].tolist().index(old)] = classes
            _set_input(model, names, node, index, sizes)


def _new_shape(
    declared: Shape | None,
    inferred: Shape | None,
    old: int,
    classes: int,
) -> ir.Shape | None:
    """The declared shape, which has the user's names for its sizes, with the new class count."""
    if declared is None:
        return None
    inferred = inferred if inferred and len(inferred) == len(declared) else (None,) * len(declared)
    candidates = [axis for axis, size in enumerate(declared) if axis and size == old]
    axis = next((axis for axis in candidates if inferred[axis] in (classes, None)), None)
    return ir.Shape(
        [classes if index == axis else size for index, size in enumerate(declarable(declared))]
    )
