"""Turns a quantised model's last layer into a float one, so that it can be replaced.

A new layer's results have no calibrated range, and the old one's would saturate them.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import (
    discard,
    hand_over,
    operand,
    operands,
    reachable,
    remove_unused_constants,
)
from ortgrad.graphs.quantization.simulate import drop_overridable_inputs
from ortgrad.graphs.quantization.unfuse import Unfuser, is_fused
from ortgrad.graphs.quantization.weights import is_stored, stored_weight
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.table import describe, has_trait
from ortgrad.opset.core.traits import Trait

_ROUNDING = Trait.QUANTIZES | Trait.DEQUANTIZES


def dequantize_head(model: ir.Model, output: str) -> None:
    """Removes all rounding from the last layer's weights, and from the nodes up to the output."""
    drop_overridable_inputs(model.graph)
    unfuser, names = Unfuser(model), Names(model)
    while is_fused((path := _last_nodes(model.graph, output))[-1]):
        unfuser.split(path[-1])
        infer_shapes(model)
    dtype = path[0].outputs[0].dtype or FLOAT32
    for node in reversed(path):
        if has_trait(node, _ROUNDING):
            alone = len(operand(node, 0).uses()) == 1 and not operand(node, 0).is_graph_output()
            require(alone, f"the head cannot be replaced: {describe(node)} shares its input")
            hand_over(node.outputs[0], source := operand(node, 0))
            source.type = ir.TensorType(dtype)
            discard(node)
            continue
        node.outputs[0].type = ir.TensorType(dtype)
        for value in operands(node):
            if not _is_fed(value):
                _dequantize_weight(model.graph, value, names)
    remove_unused_constants(model.graph.initializers.values())
    infer_shapes(model)


def _last_nodes(graph: ir.Graph, output: str) -> list[ir.Node]:
    """Returns the nodes from the output back to the last layer, or to the first fused node."""
    path: list[ir.Node] = []
    value = next((each for each in graph.outputs if each.name == output), None)
    while value is not None and (node := value.producer()) is not None:
        path.append(node)
        if is_fused(node) or has_trait(node, Trait.CONTRACTS):
            return path
        value = next(filter(_is_fed, operands(node)), None)
    require(False, f"the head cannot be replaced: no Gemm, MatMul or Conv gives {output!r}")
    return path


def _is_fed(value: ir.Value) -> bool:
    sources = reachable([value], lambda v: node.inputs if (node := v.producer()) else ())
    return any(each.is_graph_input() for each in sources)


def _dequantize_weight(graph: ir.Graph, value: ir.Value, names: Names) -> None:
    """Replaces the DequantizeLinear behind a weight, if there is one, by a float initializer."""
    while (node := value.producer()) and has_trait(node, Trait.REARRANGES):
        value = operand(node, 0)
    if node is None or not has_trait(node, Trait.DEQUANTIZES):
        return
    codes = operand(node, 0)
    if (rounding := codes.producer()) and has_trait(rounding, Trait.QUANTIZES):
        value.replace_all_uses_with(operand(rounding, 0))
    elif is_stored(codes):
        with blame(describe(node)):
            array = stored_weight(codes, node).real().astype((value.dtype or FLOAT32).numpy())
        name = names.fresh((codes.name or "").removesuffix("_quantized"))
        graph.register_initializer(real := ir.val(name, const_value=ir.tensor(array, name=name)))
        value.replace_all_uses_with(real)
    discard(node)
