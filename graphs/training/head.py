"""Gives a model's last layer a new number of classes, and new random weights."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.training.batch_axis import constant_sizes
from ortgrad.opset.builder import Names
from ortgrad.opset.errors import InputError, require
from ortgrad.opset.memory import require_memory
from ortgrad.opset.numerics import Array
from ortgrad.opset.shapes import Shape, declarable, shape_of
from ortgrad.opset.table import attributes_of, describe

# What may stand between the last layer and the output: none of it depends on the class count.
_AFTER_THE_HEAD = frozenset(
    {"Cast", "CastLike", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose"}
    | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean"}
    | {"LogSoftmax", "Relu", "Sigmoid", "Softmax", "Tanh", "NearestInterp", "Resize", "Upsample"}
)


@dataclasses.dataclass(frozen=True)
class _Weight:
    """An initializer, the port at which the head first reads it, and its class axis."""

    value: ir.Value
    node: ir.Node
    index: int
    axis: int


def replace_head(model: ir.Model, output: ir.Value, classes: int, seed: int) -> list[str]:
    """Returns the names of the new weights, which start as PyTorch's do."""
    infer_shapes(model)
    layer, behind, biases = _find_layer(output)
    weight, fan_in = _layer_weight(layer)
    if len(layer.inputs) > 2 and layer.inputs[2] is not None:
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
        _resize_constant_shape(model, names, node, old, classes)

    for node in model.graph:
        for value in node.outputs:
            if node is layer or node in behind or not value.is_graph_output():
                value.shape = None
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
        if node.op_type in ("Conv", "ConvFprop", "ConvTranspose", "Gemm", "MatMul"):
            return node, behind, biases
        behind.append(node)
        constant = [index for index in range(len(node.inputs)) if _source(node, index, -1)]
        if node.op_type == "Add" and len(constant) == 1:
            biases.append(_traced(node, constant[0], _bias_axis(node, constant[0])))
            value = node.inputs[1 - constant[0]]
            continue
        known = node.op_type in _AFTER_THE_HEAD
        require(known, f"the head cannot be replaced: {describe(node)} follows the last layer")
        value = node.inputs[0]
    raise InputError(f"the head cannot be replaced: no Gemm, MatMul or Conv gives {output.name!r}")


def _bias_axis(add: ir.Node, index: int) -> int:
    layer = (add.inputs[1 - index] or ir.Value()).producer()
    spatial = layer is not None and layer.op_type.startswith("Conv")
    return 1 - len(shape_of(add.outputs[0]) or (0, 0)) if spatial else -1


def _layer_weight(layer: ir.Node) -> tuple[_Weight, int]:
    attributes = attributes_of(layer)
    require(attributes.get("group", 1) == 1, f"the head, {describe(layer)}, is grouped")
    axes = {"Gemm": 0 if attributes.get("transB") else 1, "MatMul": -1, "ConvTranspose": 1}
    weight = _traced(layer, 1, axes.get(layer.op_type, 0))
    shape = _shape(weight.value)
    require(len(shape) > 1, f"the head, {describe(layer)}, has no axis for classes")
    return weight, math.prod(shape) // max(shape[weight.axis], 1)


def _source(node: ir.Node, index: int, axis: int) -> _Weight | None:
    while (value := node.inputs[index]) is not None and not value.is_initializer():
        producer = value.producer()
        if producer is None or producer.op_type not in (
            "Cast",
            "CastLike",
            "Identity",
            "Transpose",
        ):
            return None
        if producer.op_type == "Transpose":
            order = attributes_of(producer).get("perm")
            axis = order[axis] if order else -1 - axis
        node, index = producer, 0
    return None if value is None else _Weight(value, node, index, axis)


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


def _resize_constant_shape(
    model: ir.Model, names: Names, node: ir.Node, old: int, classes: int
) -> None:
    index, sizes = constant_sizes(node)
    if sizes is not None and old in sizes[1:]:
        sizes = sizes.copy()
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
