"""Rewrites a quantised model as a float one that gives the same results, and has a gradient.

Each tensor of codes is carried as whole numbers in float32. Its integer form stays behind as a Cast
of that, which is removed unless something that cannot work on floats reads it.
"""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert.lower import LOWERED_OPSET
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import (
    hand_over,
    operand,
    optional,
    remove_dead,
    remove_unused_constants,
)
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.ir.onnx_tools import raise_opset
from ortgrad.graphs.quantization.builder import Layout, Parameter, QuantizerBuilder
from ortgrad.graphs.quantization.masters import STORED_AS, add_masters, scale_of
from ortgrad.graphs.quantization.ranges import OBSERVED, Range, activation_ranges
from ortgrad.graphs.quantization.unfuse import Unfuser
from ortgrad.graphs.quantization.weights import keeps_codes, require_integers, separate_biases
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, widen
from ortgrad.opset.core.table import describe, has_trait, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.reference.quantized.linear import code_range

_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.BOOL)


def is_quantized(model: ir.Model) -> bool:
    return any(has_trait(node, Trait.QUANTIZED) for node in model.graph.all_nodes())


def simulate(model: ir.Model, *, adapts: bool = False) -> ir.Model:
    """Returns a loaded model with float rounding in place of its quantised nodes, if it has any.

    Each weight that was stored as codes becomes a float32 initializer of the same name, which holds
    the values that they stood for. With `adapts`, the activations' ranges get running statistics.
    The argument is used up.
    """
    if not is_quantized(model):
        return model
    for node in model.graph.all_nodes():
        if has_trait(node, Trait.QUANTIZED) and node.graph is not model.graph:
            raise InputError(f"{describe(node)}: a quantised node in a subgraph has no gradient")
    model = raise_opset(model, LOWERED_OPSET)
    drop_overridable_inputs(model.graph)
    separate_biases(model)
    infer_shapes(model)
    Unfuser(model).split_all()

    graph = model.graph
    nodes, rewriter = list(graph), _Rewriter(model, activation_ranges(graph) if adapts else [])
    for node in nodes:
        if node.graph is not None:
            with blame(describe(node)):
                rewriter.rewrite(node)
    graph.sort()
    remove_dead(graph, {node.outputs[0] for node in graph if STORED_AS in node.metadata_props})
    remove_unused_constants(graph.initializers.values())
    infer_shapes(model)
    return model


def drop_overridable_inputs(graph: ir.Graph) -> None:
    """Makes every initializer a constant, though older exporters list them all as inputs too."""
    for value in [value for value in graph.inputs if value.is_initializer()]:
        graph.inputs.remove(value)


class _Rewriter:
    def __init__(self, model: ir.Model, ranges: list[Range]) -> None:
        self._names = Names(model)
        # The float form of each tensor of codes.
        self._floats = add_masters(model, self._names, ranges)

    def rewrite(self, node: ir.Node) -> None:
        op = QuantizerBuilder(node, self._names)
        if has_trait(node, Trait.QUANTIZES):
            self._quantize(op, node)
        elif has_trait(node, Trait.DEQUANTIZES):
            codes = self._as_float(op, operand(node, 0))
            y = op.dequantize(codes, *self._grid(op, node), Layout.of(node))
            y.dtype = FLOAT32
            self._replace(node, [op.cast(y, node.outputs[0].dtype or FLOAT32)])
        elif any(value in self._floats for value in node.inputs):
            self._read_codes(node)

    def _quantize(self, op: QuantizerBuilder, node: ir.Node) -> None:
        x, layout = operand(node, 0), Layout.of(node)
        limits = code_range(require_integers(node.outputs[0].dtype).numpy())
        if len(node.inputs) > 1:
            codes = op.quantize(x, *self._grid(op, node), limits, layout)
            if OBSERVED in node.metadata_props:
                division = next(part for part in op.nodes if part.op_type == "Div")
                division.metadata_props[OBSERVED] = node.metadata_props[OBSERVED]
            self._replace(node, [self._as_integers(op, codes, node.outputs[0])])
            return
        scale, zero = op.dynamic_range(x, len(layout.shape or ()))
        codes = op.quantize(x, scale, zero, limits, layout)
        y, offset = (self._as_integers(op, each, node.outputs[0]) for each in (codes, zero))
        self._replace(node, [y, scale, offset])

    def _read_codes(self, node: ir.Node) -> None:
        """Lets a node that only moves codes, or converts them to floats, work on the float form."""
        y, op = node.outputs[0], Builder(node, self._names)
        dtype = next(value.dtype for value in node.inputs if value and value in self._floats)
        converts = has_trait(node, Trait.CASTS) and y.dtype in DATA_TYPES
        if not (keeps_codes(node) or converts or record_of(node).reads == 0):
            gives_indices = all(value.dtype in _INDEX_TYPES for value in node.outputs)
            require(gives_indices, "it computes with quantised values, so no gradient can pass it")
            return
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == dtype:
                node.replace_input_with(index, self._as_float(op, value))
        if has_trait(node, Trait.CASTS) and not converts:
            node.op_type = "Identity"
            node.attributes.clear()
        for value in (value for value in node.outputs if value.dtype == dtype):
            hand_over(value, integers := ir.Value())
            value.name, value.type = self._names.fresh(f"{value.name}/f32"), ir.TensorType(FLOAT32)
            name, to = self._names.fresh(f"{node.name}/Cast"), {"to": int(dtype or 0)}
            node.append(ir.node("Cast", [value], to, outputs=[integers], name=name))
            self._floats[integers] = value

    def _grid(self, op: Builder, node: ir.Node) -> tuple[Parameter, Parameter]:
        """Returns the node's scale and zero point, as arrays where they are constants."""
        if (zero := optional(node, 2)) is None:
            return scale_of(node), np.zeros(())
        offset = None if zero in self._floats else fold_value(zero)
        return scale_of(node), self._as_float(op, zero) if offset is None else widen(offset)

    def _as_float(self, op: Builder, value: ir.Value) -> ir.Value:
        return self._floats.get(value) or op.cast(value)

    def _as_integers(self, op: Builder, codes: ir.Value, like: ir.Value) -> ir.Value:
        codes.dtype = FLOAT32
        integers = op.cast(codes, like.dtype or FLOAT32)
        self._floats[integers] = codes
        return integers

    def _replace(self, node: ir.Node, results: list[ir.Value]) -> None:
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                hand_over(old, new)
        remove_dead([node])
