"""Adds nodes to a graph that is being rewritten."""

import functools
import operator
from typing import Any

import onnx
import onnx_ir as ir

from ortgrad.graphs.ir.editing import constant, is_constant, is_standard
from ortgrad.graphs.ir.folding import can_fold, fold
from ortgrad.graphs.ir.provenance import set_origins
from ortgrad.graphs.passes.editor import Editor
from ortgrad.opset.builder import Builder, Operand
from ortgrad.opset.internal.program_operations import OPERATIONS, STEP
from ortgrad.opset.numerics import FLOAT32, Array
from ortgrad.opset.shapes import Known, Shape


class Emitter(Builder):
    """Puts nodes in front of `anchor`, to do its work and that of `others`. Folds constants."""

    def __init__(self, editor: Editor, anchor: ir.Node, *others: ir.Node) -> None:
        super().__init__(anchor, editor.names)
        self.editor, self._sources = editor, (anchor, *others)

    def known(self, value: ir.Value) -> Known:
        return self.editor.known[value]

    def contents(self, value: ir.Value) -> Array | None:
        return constant(value)

    def add_constant(self, array: Array) -> ir.Value:
        return self.editor.add_constant(array)

    def add_node(self, node: ir.Node) -> None:
        set_origins(node, self._sources)
        super().add_node(node)
        self.editor.infer(node)

    def __call__(self, op_type: str, /, *inputs: Operand | None, **attributes: Any) -> ir.Value:
        if inputs[1:] and _takes_axes_as_attribute(op_type, self.editor.opset):
            axes = inputs[1]
            attributes["axes"] = self.integers(axes) if isinstance(axes, ir.Value) else axes
            inputs = inputs[:1]
        values = [None if item is None else self.value(item) for item in inputs]
        if can_fold(op_type) and all(value and is_constant(value) for value in values):
            result = fold(op_type, attributes, list(map(constant, values)))
            if result is not None:
                return self.add_constant(result)
        return super().__call__(op_type, *values, **attributes)

    def step(self, name: str, *inputs: Operand, dtype: ir.DataType | None = None) -> ir.Value:
        """A standard node that is this very step becomes it in place, which saves much time."""
        node = self._sources[0]
        same = is_standard(node, name) and not node.attributes and len(inputs) == len(node.inputs)
        if same and all(map(operator.is_, inputs, node.inputs)):
            (result,) = node.outputs
            if result.dtype == (
                dtype or (ir.DataType.BOOL if OPERATIONS[name].is_test else FLOAT32)
            ):
                node.domain = STEP
                return result
        return super().step(name, *inputs, dtype=dtype)

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        result = super().reshape(value, shape)
        if result is not value and not is_constant(result):
            self.editor.known[result] = Known(value.dtype, shape)
        return result


@functools.cache
def _takes_axes_as_attribute(op_type: str, opset: int) -> bool:
    """Rules are written for recent opsets, in which the axes of such an operator are an input."""
    schema = onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None
    return schema is not None and schema.max_input == 1 and "axes" in schema.attributes
