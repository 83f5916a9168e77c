"""The builder that gradient rules get. It adds types and the undoing of broadcasts."""

from typing import Any

import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.opset.builder import Builder, Names, Operand
from ortgrad.opset.errors import require
from ortgrad.opset.internal.pointwise import port_inputs
from ortgrad.opset.internal.program import Program
from ortgrad.opset.numerics import FLOAT32, NARROW_TYPES, Array
from ortgrad.opset.operator import INTERNAL_DOMAIN
from ortgrad.opset.shapes import Known, Shape
from ortgrad.opset.standard.table import STANDARD
from ortgrad.opset.traits import Trait


class Emitter(Builder):
    """Appends nodes to a model. `__call__`, `several` and `sum_to` are public: users' rules get it.

    A new value has a type only if it is narrow or was cast. Inference finds the others.
    """

    def __init__(self, model: ir.Model, names: Names, analysis: ShapeAnalysis) -> None:
        super().__init__(model.graph, names)
        self.analysis, self.opset, self._model = analysis, model.opset_imports[""], model
        self._result_sizes: Shape | None = None

    def known(self, value: ir.Value) -> Known:
        return self.analysis.info(value)

    def contents(self, value: ir.Value) -> Array | None:
        return self.analysis.constant(value)

    def turn_to(self, value: ir.Value) -> None:
        """The nodes that follow serve the gradient of this value, or of the node that gives it."""
        self.stem = f"{(value.producer() or value).name}/grad"
        self._result_sizes = self.analysis.shape(value)
        self.float_type = ir.DataType.DOUBLE if value.dtype == ir.DataType.DOUBLE else FLOAT32

    def several(
        self,
        count: int,
        op_type: str,
        /,
        *inputs: Operand | None,
        domain: str = "",
        **attributes: Any,
    ) -> list[ir.Value]:
        """Narrow data stays narrow in our operators and where it only moves. Else it is widened."""
        values = [None if item is None else self.value(item) for item in inputs]
        record = None if domain else STANDARD.get(op_type)
        moves = record and record.data == 1 and Trait.RUNS_NARROW in record.traits
        if not (domain or moves or op_type == "Cast" or (record and record.reads == 0)):
            values = [value and self.widen(value) for value in values]
        outputs = super().several(count, op_type, *values, domain=domain, **attributes)
        if values and values[0] and values[0].dtype in NARROW_TYPES:
            for output in outputs if moves else outputs[:1] if domain else []:
                output.dtype = values[0].dtype
        self._model.opset_imports.setdefault(domain, 1)
        return outputs

    def sum_to(self, gradient: ir.Value, like: ir.Value) -> ir.Value:
        """Undo broadcasting: sum a tensor shaped like the node's output to the shape of `like`."""
        return self.unbroadcast(gradient, self._result_sizes, like, self.analysis.shape(like))

    def unbroadcast(
        self, gradient: ir.Value, full: Shape | None, like: ir.Value, sizes: Shape | None
    ) -> ir.Value:
        """`full` are the gradient's sizes, and `sizes` those of `like`."""
        if sizes is not None and all(size == 1 for size in sizes) and sizes != full:
            return self.reshape(self("ReduceSum", gradient, keepdims=0), [1] * len(sizes))
        if sizes is None or full is None:
            return self._sum_to_shape(gradient, self.shape(like))
        added = len(full) - len(sizes)
        differing = [axis for axis, size in enumerate(sizes) if size != full[added + axis]]
        if any(not isinstance(sizes[axis], int) for axis in differing):
            return self._sum_to_shape(gradient, self.shape(like))
        stretched = [added + axis for axis in differing if sizes[axis] == 1]
        if not stretched:
            return self.sum(gradient, range(added), keepdims=0)
        total = self.sum(gradient, [*range(added), *stretched])
        return self("Squeeze", total, list(range(added))) if added else total

    def widen(self, value: ir.Value) -> ir.Value:
        return self.cast(value, FLOAT32) if value.dtype in NARROW_TYPES else value

    def reshape(self, value: ir.Value, shape: Operand) -> ir.Value:
        return self("Reshape", value, shape, allowzero=1)

    def _sum_to_shape(self, gradient: ir.Value, shape: ir.Value) -> ir.Value:
        require(self.float_type == FLOAT32, "in float64, its broadcasting must be static")
        inputs = port_inputs([gradient], shape=shape)
        total = self("Reduce", *inputs, domain=INTERNAL_DOMAIN, **Program.identity().attributes())
        total.dtype = FLOAT32
        return total
