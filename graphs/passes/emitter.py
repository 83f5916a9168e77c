"""Adds nodes to a graph that is being rewritten."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, constant, is_constant, set_origins
from ortgrad.graphs.passes.folding import FOLDS, fold
from ortgrad.graphs.passes.inference import STEP
from ortgrad.graphs.passes.sizes import split_sizes
from ortgrad.opset.builder import Operand
from ortgrad.opset.internal.pointwise import REDUCE
from ortgrad.opset.internal.program import Program
from ortgrad.opset.internal.program_operations import OPERATIONS
from ortgrad.opset.numerics import FLOAT32
from ortgrad.opset.operator import Attributes, Operator
from ortgrad.opset.shapes import Known, Shape


class Emitter:
    """Puts nodes in front of `anchor`, to do its work and that of `others`. Folds constants."""

    def __init__(self, editor: Editor, anchor: ir.Node, *others: ir.Node) -> None:
        self.editor, self._anchor, self._others = editor, anchor, others

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        values = list(map(self.value, inputs))
        if op_type in FOLDS and all(map(is_constant, values)):
            result = fold(op_type, attributes, list(map(constant, values)))
            if result is not None:
                return self.editor.add_constant(result)
        converted = ir.convenience.convert_attributes(attributes)
        return self._add("", op_type, values, converted, [None])[0]

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        return self.editor.add_constant(operand)

    def step(self, op: str, *inputs: Operand, dtype: ir.DataType | None = None) -> ir.Value:
        dtype = dtype or (ir.DataType.BOOL if OPERATIONS[op].is_test else FLOAT32)
        return self._add(STEP, op, list(map(self.value, inputs)), (), [dtype])[0]

    def ours(
        self,
        operator: Operator,
        inputs: Sequence[ir.Value | None],
        attributes: Attributes,
        outputs: int = 1,
    ) -> Sequence[ir.Value]:
        made = operator.make_attributes(attributes)
        return self._add(operator.domain, operator.name, inputs, made, [None] * outputs)

    def reduce(self, kind: str, value: ir.Value, axes: Iterable[int], keepdims: int) -> ir.Value:
        attributes = {"kind": kind, "axes": list(axes), "keepdims": keepdims}
        return self.ours(REDUCE, [value], {**Program.identity().attributes(), **attributes})[0]

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        """To a shape that `is_spellable`, and that is sure to hold as many elements."""
        if self.editor.shape(value) == shape:
            return value
        result = self("Reshape", value, [size if isinstance(size, int) else -1 for size in shape])
        if not is_constant(result):
            self.editor.known[result] = Known(value.dtype, shape)
        return result

    def _add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        types: Sequence[ir.DataType | None],
    ) -> Sequence[ir.Value]:
        name = self.editor.names.fresh(f"{self._anchor.name}/{op_type}")
        outputs = [
            ir.Value(
                name=self.editor.names.fresh(f"{name}:{index}"),
                type=None if dtype is None else ir.TensorType(dtype),
            )
            for index, dtype in enumerate(types)
        ]
        node = ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=name)
        set_origins(node, [self._anchor, *self._others])
        self._anchor.prepend(node)
        self.editor.infer(node)
        return outputs


def is_spellable(shape: Shape) -> bool:
    """Whether a constant can ask Reshape for this shape, at every opset."""
    fixed, names = split_sizes(shape)
    return fixed > 0 and len(names) <= 1


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes.add(attribute)
