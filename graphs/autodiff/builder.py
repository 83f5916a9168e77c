"""The builder that gradient rules get, which widens narrow operands for them."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.opset_builder import OpsetBuilder
from ortgrad.opset.core.builder import Names, Operand
from ortgrad.opset.core.numerics import FLOAT32, NARROW_TYPES, Array
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.schemas import MICROSOFT
from ortgrad.opset.standard.table import STANDARD


class BackwardBuilder(OpsetBuilder, GradientBuilder):
    """Appends nodes to a model.

    A new value has a type only if it is narrow or was cast. Inference finds the others.
    """

    def __init__(self, model: ir.Model, names: Names, analysis: ShapeAnalysis) -> None:
        super().__init__(model.graph, names)
        self.analysis, self.opset, self._model = analysis, model.opset_imports[""], model

    def known(self, value: ir.Value) -> ValueInfo:
        return self.analysis.info(value)

    def contents(self, value: ir.Value) -> Array | None:
        return self.analysis.constant(value)

    def turn_to(self, value: ir.Value) -> None:
        """The nodes that follow serve the gradient of this value, or of the node that gives it."""
        self.stem = f"{(value.producer() or value).name}/grad"
        self.result = value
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
        ours = domain not in ("", MICROSOFT)
        as_given = record and (record.reads == 0 or Trait.REPEATS in record.traits)
        if not (ours or moves or as_given or op_type == "Cast"):
            values = [value and self.widen(value) for value in values]
        outputs = super().several(count, op_type, *values, domain=domain, **attributes)
        if values and values[0] and values[0].dtype in NARROW_TYPES:
            for output in outputs if moves else outputs[:1] if ours else []:
                output.dtype = values[0].dtype
        self._model.opset_imports.setdefault(domain, 1)
        return outputs

    def shape(self, value: ir.Value, axes: Sequence[int] | None = None) -> ir.Value:
        """Looks through a Cast, so that no widened copy is made for the sake of its shape."""
        source = value.producer()
        original = source.inputs[0] if source and has_trait(source, Trait.CASTS) else None
        return super().shape(
            original if original and original.dtype in NARROW_TYPES else value, axes
        )
