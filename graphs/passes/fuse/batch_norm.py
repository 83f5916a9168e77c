"""Folds a batch norm with constant statistics into the constant filter in front of it."""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, constant, has_one_use, operand, optional
from ortgrad.opset.batch_norm import BATCH_NORM_MIXED
from ortgrad.opset.conv import CONV_DGRAD, CONV_FPROP
from ortgrad.opset.numerics import Array, widen
from ortgrad.opset.operator import Attributes
from ortgrad.opset.table import attributes_of, operator_of


def fold_batch_norm(editor: Editor, norm: ir.Node) -> None:
    if editor.strict or operator_of(norm) is not BATCH_NORM_MIXED:
        return
    x = operand(norm, 0)
    conv = x.producer()
    operator = conv and operator_of(conv)
    if conv is None or (operator is not CONV_FPROP and operator is not CONV_DGRAD):
        return
    if not has_one_use(x) or any(value.uses() for value in norm.outputs[1:]) or x.dtype is None:
        return
    settings = BATCH_NORM_MIXED.bind(attributes_of(norm), norm.inputs).attributes
    geometry = operator.bind(attributes_of(conv), conv.inputs).attributes
    if settings["training_mode"] or settings["channels_last"] != geometry["channels_last"]:
        return
    bias_port = len(operator.inputs) - 1
    given = [*norm.inputs[1:], conv.inputs[1], optional(conv, bias_port)]
    arrays = [np.zeros(()) if value is None else constant(value) for value in given]
    if any(array is None for array in arrays):
        return

    scale, shift, mean, variance, w, bias = (array for array in arrays if array is not None)
    with np.errstate(all="ignore"):
        gain = widen(scale) / np.sqrt(widen(variance) + settings["epsilon"])
        spread = _along_filter(gain, w, geometry, transposed=operator is CONV_DGRAD)
        w = np.multiply(w, spread, out=np.empty(w.shape, np.float32), casting="unsafe")
        bias = ((widen(bias) - mean) * gain + shift).astype(np.float32)
        largest = np.array([w.min(initial=0), w.max(initial=0)]).astype(x.dtype.numpy())
    if np.isfinite(largest).all() and np.isfinite(bias).all():
        editor.set_input(conv, 1, editor.add_constant(w))
        editor.set_input(conv, bias_port, editor.add_constant(bias))
        editor.absorb(conv, norm)


def _along_filter(gain: Array, w: Array, geometry: Attributes, *, transposed: bool) -> Array:
    """The factor of each output channel, in a shape that broadcasts to the filter."""
    if transposed:
        groups = geometry["group"]
        table = np.repeat(gain.reshape(groups, -1), len(w) // groups, axis=0)
    else:
        table = gain[:, None]
    first = 1 if geometry["channels_last"] else 2
    return np.expand_dims(table, tuple(range(first, first + w.ndim - 2)))
