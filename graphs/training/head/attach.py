"""Puts a linear head on a backbone that has none."""

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import fed_inputs
from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.graphs.training.head.axes import Axes
from ortgrad.graphs.training.head.initialization import Initializer
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import FLOAT32, Array, is_float
from ortgrad.opset.core.shapes import Shape, agree, declarable, shape_of, show

_FIRST_OPSET_WITH_RESIZE_SIZES = 11


def attach_head(
    axes: Axes, features: ir.Value, classes: int, start: Initializer, *, dense: bool = False
) -> tuple[ir.Value, list[str]]:
    """Returns the logits, which replace the features as the first output, and the new weights.

    Tokens and pixels are averaged, unless the head is `dense`. Then each gets its own logits, and
    those of a feature map are resized to the picture.
    """
    model, shape = axes.model, axes.shape(features)
    axis = axes.unit_axis(features) or (2 if len(shape) == 3 else 1)
    width = axes.width(features, axis)
    if width is None:
        raise InputError(f"the features have shape {show(shape)}, with no fixed width")
    head = _HeadWriter(axes, features.dtype or FLOAT32)
    others = [each for each in range(1, len(shape)) if each != axis]
    declared = shape_of(features) or (None,) * len(shape)
    op, weight = head.op, start.weight([classes, width], width)
    if not (dense and others):
        layer = head.parameters(weight, start.bias([classes]))
        logits = op("Gemm", head.pooled(features, others), *layer, transB=1)
        sizes: Shape = (declared[0], classes)
    elif len(others) == 1:
        matrix, bias = head.parameters(weight.T, start.bias([classes]))
        logits = op("Add", op("MatMul", op.transpose(features, [0, *others, axis]), matrix), bias)
        sizes = (declared[0], declared[others[0]], classes)
    else:
        filters = weight.reshape(classes, width, *[1] * len(others))
        layer = head.parameters(filters, start.bias([classes]))
        logits = head.upsampled(op("Conv", op.transpose(features, [0, axis, *others]), *layer))
        sizes = (declared[0], classes, *[None] * len(others))
    logits.name, logits.type = head.names.fresh("logits"), ir.TensorType(op.float_type)
    logits.shape = ir.Shape(declarable(sizes))
    model.graph.outputs.remove(features)
    model.graph.outputs.insert(0, logits)
    infer_shapes(model)
    return logits, head.made


class _HeadWriter:
    """Writes the parts of a head at the model's own opset."""

    def __init__(self, axes: Axes, dtype: ir.DataType) -> None:
        self._axes, self._graph, self._opset = axes, axes.model.graph, standard_opset(axes.model)
        self.names, self.made = Names(axes.model), list[str]()
        self.op = Builder(self._graph, self.names, "head")
        self.op.float_type = dtype

    def parameters(self, weight: Array, bias: Array) -> list[ir.Value]:
        values = []
        for stem, array in (("head.weight", weight), ("head.bias", bias)):
            self.made.append(name := self.names.fresh(stem))
            tensor = ir.tensor(np.array(array, self.op.float_type.numpy(), order="C"), name=name)
            values.append(ir.val(name, tensor.dtype, array.shape, const_value=tensor))
            self._graph.register_initializer(values[-1])
        return values

    def pooled(self, features: ir.Value, others: list[int]) -> ir.Value:
        """Averages along the other axes, leaving out the tokens that are only padding."""
        op, shape = self.op, self._axes.shape(features)
        mask = self._token_mask(shape, others[0]) if len(others) == 1 else None
        if mask is None:
            return self._along("ReduceMean", features, others, keepdims=0) if others else features
        if "pad" in (mask.name or "").lower():
            # Libraries disagree on whether such a mask marks the padding or the rest.
            return op("Gather", features, 0, axis=others[0])
        kept = self._along("Unsqueeze", op.cast(mask, op.float_type), [3 - others[0]])
        total = self._along("ReduceSum", op("Mul", features, kept), others, keepdims=0)
        count = self._along("ReduceSum", kept, others, keepdims=0)
        return op("Div", total, op("Max", count, 1.0))

    def upsampled(self, logits: ir.Value) -> ir.Value:
        op, picture = self.op, fed_inputs(self._graph)[0]
        old = f"the model has opset {self._opset}"
        require(self._opset >= _FIRST_OPSET_WITH_RESIZE_SIZES, f"{old}, too old to resize logits")
        shape = self._axes.shape(picture)
        channels_last = shape[-1] in (1, 3, 4) and shape[1] not in (1, 3, 4)
        spatial = list(range(2 - channels_last, len(shape) - channels_last))
        sizes = op.concat(op.shape(logits, [0, 1]), op.shape(picture, spatial))
        unused = np.zeros(0, np.float32) if self._opset < 13 else None
        return op("Resize", logits, unused, unused, sizes, mode="linear")

    def _token_mask(self, shape: Shape, axis: int) -> ir.Value | None:
        """Returns the input that marks the real tokens. One that marks sound samples is not it."""
        inputs = [(value, self._axes.shape(value)) for value in fed_inputs(self._graph)]
        masks = [v for v, sizes in inputs if len(sizes) == 2 and "mask" in (v.name or "").lower()]
        has_tokens = any(
            len(sizes) == (3 if is_float((value.dtype or FLOAT32).numpy()) else 2)
            for value, sizes in inputs
            if value not in masks
        )
        fitting = (each for each in masks if agree(self._axes.shape(each)[1], shape[axis]))
        return next(fitting, None) if has_tokens else None

    def _along(self, op_type: str, x: ir.Value, axes: list[int], **attributes: int) -> ir.Value:
        if "axes" in onnx.defs.get_schema(op_type, self._opset).attributes:
            return self.op(op_type, x, axes=axes, **attributes)
        return self.op(op_type, x, axes, **attributes)
