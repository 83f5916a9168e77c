"""Average hoisting: a 1x1 layer and the average pooling after it trade places, as both are linear.

Pool(Conv(x, W))                → Conv(Pool(x), W)
ConvDgrad(PoolGrad(dp), W)      → PoolGrad(ConvDgrad(dp, W))
ConvWgrad(PoolGrad(dp), x)      → ConvWgrad(dp, Pool(x))

At a stride of 2, as in DenseNet's transitions, that leaves a quarter of the products.
"""

import math

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operand
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.fused_forms import fused_form, is_one_by_one
from ortgrad.opset.conv.fused import FUSED_CONV_DGRAD, FUSED_CONV_FPROP, FUSED_CONV_WGRAD
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pool.operators import POOL, POOL_GRAD

# The layer's own sum must be so many times as long as a window, to hide the new order of rounding.
_LEAST_CHANNELS_PER_TAP = 8


class AverageHoisting(Pass):
    def matches(self, node: ir.Node) -> bool:
        averages = operator_of(node) is POOL and node.attributes.get_string("kind") == "average"
        return averages and fused_form(operand(node, 0).producer()) is FUSED_CONV_FPROP

    def rewrite(self, node: ir.Node) -> None:
        editor, conv, window = self.editor, operand(node, 0).producer(), pool_window(node)
        assert conv is not None
        x = operand(conv, 0)
        decline_if(editor.strict or x.dtype != FLOAT32, "it would round in a new place")
        decline_if(not self._is_plain(conv, 3), "the layer is not 1x1")
        padded = any(window["pads"] or ()) or window["auto_pad"] not in ("NOTSET", "VALID")
        decline_if(padded or window["ceil_mode"], "some windows are not whole")
        decline_if(math.prod(window["strides"] or ()) == 1, "the pooled tensor is hardly smaller")
        channels, taps = (editor.shape(x) or (None, None))[1], math.prod(window["kernel_shape"])
        deep = isinstance(channels, int) and channels >= _LEAST_CHANNELS_PER_TAP * taps
        decline_if(not deep or window["channels_last"], "the layer has too few channels")
        gradients = self._gradients(node, x)

        op = editor.builder(node, conv)
        (pooled,) = op.ours(POOL, [x], attributes_of(node))
        result = op.ours(FUSED_CONV_FPROP, [pooled, *conv.inputs[1:]], attributes_of(conv))
        for layer, unpool in gradients:
            op, dp = editor.builder(layer, unpool), operand(unpool, 0)
            if fused_form(layer) is FUSED_CONV_WGRAD:
                made = op.ours(
                    FUSED_CONV_WGRAD, [dp, pooled], attributes_of(layer), len(layer.outputs)
                )
            else:
                inputs = [dp, operand(layer, 1), op("Shape", pooled)]
                (small,) = op.ours(FUSED_CONV_DGRAD, inputs, attributes_of(layer))
                made = op.ours(POOL_GRAD, [small, x], attributes_of(node))
            editor.replace(layer, *made)
        editor.replace(node, *result)

    def _gradients(self, pool: ir.Node, x: ir.Value) -> list[tuple[ir.Node, ir.Node]]:
        """Returns the layer's gradients, each with the PoolGrad that makes its dY."""
        found = []
        for unpool, port in operand(pool, 0).uses():
            if unpool is pool:
                continue
            alike = (
                operator_of(unpool) is POOL_GRAD
                and port == 1
                and pool_window(unpool) == pool_window(pool)
            )
            decline_if(not alike, f"{unpool.name!r} needs the layer's whole result")
            for layer, index in unpool.outputs[0].uses():
                weights = fused_form(layer) is FUSED_CONV_WGRAD and layer.inputs[1] is x
                data = fused_form(layer) is FUSED_CONV_DGRAD and self.editor.same_shape(
                    layer.outputs[0], x
                )
                fits = index == 0 and (weights or data) and self._is_plain(layer, 2 + data)
                decline_if(not fits, f"{layer.name!r} needs the whole gradient")
                found.append((layer, unpool))
        return found

    def _is_plain(self, layer: ir.Node, inputs: int) -> bool:
        given = attributes_of(layer)
        extended = any(layer.inputs[inputs:]) or given.get("channels_last") or given.get("split_k")
        return not extended and is_one_by_one(self.editor, layer)


def pool_window(node: ir.Node) -> Attributes:
    """Returns the attributes of a Pool or of its gradient, with their defaults."""
    return POOL.bind(attributes_of(node), node.inputs[:1]).attributes
