"""Adds the Casts that make a graph's types valid and runnable on stock ORT.

The type written on each value is taken as the wish. ORT's CPU computes almost nothing in bf16, and
it rewrites fp16 nodes as it likes, so a standard node widens its inputs and rounds its outputs.
"""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import hand_over, is_used, set_attributes
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, NARROW_TYPES
from ortgrad.opset.core.operator import Operator
from ortgrad.opset.core.table import attributes_of, has_trait, operator_of, subgraphs_of
from ortgrad.opset.core.traits import Trait

_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype")


class Caster:
    """Casts values for nodes that are visited in order. A graph casts a value to a type once."""

    def __init__(self, model: ir.Model) -> None:
        self._names = Names(model)
        self._made: dict[tuple[ir.Graph | None, ir.Value, ir.DataType], ir.Value] = {}

    def cast_input(self, node: ir.Node, index: int, dtype: ir.DataType) -> None:
        value = node.inputs[index]
        if value is None or value.dtype == dtype:
            return
        # Whatever reaches a float port of ours is a float, even if its type is unknown.
        presumed = value.dtype is None and dtype in DATA_TYPES and operator_of(node) is not None
        if value.dtype not in DATA_TYPES and not presumed:
            return
        key = (node.graph, value, dtype)
        if key not in self._made:
            self._made[key] = Builder(node, self._names).cast(value, dtype)
        node.replace_input_with(index, self._made[key])

    def produce_as(self, node: ir.Node, index: int, dtype: ir.DataType) -> None:
        """Let the node compute an output in `dtype`. Its name moves to a Cast of that."""
        computed = node.outputs[index]
        if not computed.name or computed.dtype == dtype:
            return
        if computed.dtype is not None and is_used(computed):
            hand_over(computed, wished := ir.Value(doc_string=computed.doc_string))
            computed.name = self._names.fresh(f"{wished.name}/{dtype.short_name()}")
            name = self._names.fresh(f"{node.name}/Cast")
            to = {"to": int(computed.dtype)}
            node.append(ir.node("Cast", [computed], to, outputs=[wished], name=name))
        computed.type = ir.TensorType(dtype)


def is_opaque(node: ir.Node) -> bool:
    """Whether a node's types cannot be changed, because we do not know all that they imply."""
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
    return (
        (node.domain != "" and not has_trait(node, Trait.FUSED))
        or has_trait(node, Trait.FIXED_TYPES)
        or bool(subgraphs_of(node))
        or any(value.type is not None and not is_tensor(value) for value in values)
        or any(value.name and value.type is None for value in node.outputs)
    )


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def insert_casts(model: ir.Model) -> None:
    caster = Caster(model)
    for node in list(model.graph.all_nodes()):
        if operator := operator_of(node):
            _fit_ports(caster, node, operator)
        elif is_opaque(node):
            continue
        elif has_trait(node, Trait.CASTS):
            _retarget(node)
        elif has_trait(node, Trait.RUNS_NARROW):
            if (dtype := node.outputs[0].dtype) in DATA_TYPES:
                _compute_in(caster, node, dtype)
        else:
            _widen_attributes(node)
            _compute_in(caster, node, FLOAT32)


def _fit_ports(caster: Caster, node: ir.Node, operator: Operator) -> None:
    data_type = node.inputs[0].dtype if node.inputs[0] else None
    if data_type is None:
        return
    for index, (port, value) in enumerate(zip(operator.inputs, node.inputs, strict=False)):
        allowed = port.role.allowed(data_type)
        if value is not None and value.dtype not in allowed:
            caster.cast_input(node, index, allowed[-1])
    types = operator.output_types(attributes_of(node), data_type)
    for index, dtype in enumerate(types[: len(node.outputs)]):
        caster.produce_as(node, index, dtype or FLOAT32)


def _compute_in(caster: Caster, node: ir.Node, dtype: ir.DataType) -> None:
    for index in range(len(node.inputs)):
        caster.cast_input(node, index, dtype)
    for index, value in enumerate(node.outputs):
        if value.dtype in DATA_TYPES:
            caster.produce_as(node, index, dtype)


def _retarget(node: ir.Node) -> None:
    dtype, like = node.outputs[0].dtype, (None, *node.inputs)[-1]
    if dtype in DATA_TYPES and (node.op_type == "Cast" or like is None or like.dtype != dtype):
        node.op_type = "Cast"
        node.resize_inputs(1)
        set_attributes(node, to=int(dtype))


def _widen_attributes(node: ir.Node) -> None:
    for name in _TYPE_ATTRIBUTES:
        if name in node.attributes and node.attributes[name].value in NARROW_TYPES:
            set_attributes(node, **{name: int(FLOAT32)})
    if node.op_type == "ConstantOfShape" and "value" in node.attributes:
        fill = node.attributes["value"].as_tensor()
        if fill.dtype in NARROW_TYPES:
            set_attributes(node, value=ir.tensor(fill.numpy().astype(np.float32)))
