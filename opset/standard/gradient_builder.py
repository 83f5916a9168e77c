"""What a gradient rule needs beyond the plain builder: undoing a broadcast."""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import FLOAT32, NARROW_TYPES
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.shapes import Shape
from ortgrad.opset.pointwise.operators import port_inputs, reduce_to_shape
from ortgrad.opset.pointwise.program import Program


class GradientBuilder(Builder):
    """The builder of gradient rules, users' too. `__call__`, `several` and `sum_to` are public."""

    result: ir.Value  # The first output of the node that is being differentiated.

    def widen(self, value: ir.Value) -> ir.Value:
        return self.cast(value, FLOAT32) if value.dtype in NARROW_TYPES else value

    def sum_to(self, gradient: ir.Value, like: ir.Value) -> ir.Value:
        """Undo broadcasting: sum a tensor shaped like the node's output to the shape of `like`."""
        return self.unbroadcast(gradient, self.known(self.result).shape, like)

    def unbroadcast(self, gradient: ir.Value, full: Shape | None, like: ir.Value) -> ir.Value:
        """Sums a gradient of the shape `full` to the shape of `like`."""
        sizes = self.known(like).shape
        if sizes is not None and all(size == 1 for size in sizes) and sizes != full:
            return self(
                "Reshape", self("ReduceSum", gradient, keepdims=0), [1] * len(sizes), allowzero=1
            )
        if sizes is None or full is None:
            return self._sum_to_shape(gradient, self.shape(like))
        added = len(full) - len(sizes)
        differing = [axis for axis, size in enumerate(sizes) if size != full[added + axis]]
        if not all(isinstance(sizes[axis], int) for axis in differing):
            return self._sum_to_shape(gradient, self.shape(like))
        stretched = [added + axis for axis in differing if sizes[axis] == 1]
        if not stretched:
            return self.sum(gradient, range(added), keepdims=0)
        total = self.sum(gradient, [*range(added), *stretched])
        return self("Squeeze", total, list(range(added))) if added else total

    def _sum_to_shape(self, gradient: ir.Value, shape: ir.Value) -> ir.Value:
        """Undoes a broadcast that only the run decides, with our Reduce unless it is in float64."""
        if self.float_type != FLOAT32:
            return reduce_to_shape(self, "ReduceSum", gradient, shape)
        inputs = port_inputs([gradient], shape=shape)
        total = self("Reduce", *inputs, domain=INTERNAL_DOMAIN, **Program.identity().attributes())
        total.dtype = FLOAT32
        return total
