"""Pool hoisting: MaxPool(BatchNorm(x, moments)) → BatchNorm(PeakPool(x), moments).

The norm and its clamp keep or reverse the order of a channel, so pooling can go first, and neither
the full-size result nor its gradient is ever stored. Only the peaks take a gradient, so:

    BatchNormGrad(MaxPoolGrad(dp, y), x) → dscale, dB = BatchNormGrad(dp, peaks)
                                           dx = PeakPoolNormGrad(dp, x, argmax, dscale, dB)

The forward keeps its bits. Where the norm maps different values to one maximum, by rounding or by a
scale of zero, the gradient goes to the most extreme of them, and not to the first.
"""

import math

import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    discard,
    has_one_use,
    omit_unused_outputs,
    operand,
    operands,
    optional,
    set_input,
)
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.fuse.averages import pool_window
from ortgrad.graphs.passes.fuse.masks import as_mask
from ortgrad.graphs.passes.fused_forms import fused_form
from ortgrad.graphs.passes.steps import is_step
from ortgrad.opset.batch_norm.fused import FUSED_BATCH_NORM, FUSED_BATCH_NORM_GRAD
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pointwise.epilogue import BOUNDS
from ortgrad.opset.pool.operators import POOL, POOL_GRAD
from ortgrad.opset.pool.peaks import MOST_CELLS, PEAK_POOL, PEAK_POOL_NORM_GRAD


class PoolHoisting(Pass):
    def matches(self, node: ir.Node) -> bool:
        is_max = operator_of(node) is POOL and node.attributes.get_string("kind", "max") == "max"
        return is_max and operator_of(operand(node, 0).producer() or node) is FUSED_BATCH_NORM

    def rewrite(self, node: ir.Node) -> None:
        y, window = operand(node, 0), pool_window(node)
        norm = y.producer()
        assert norm is not None
        given = FUSED_BATCH_NORM.bind(attributes_of(norm), norm.inputs)
        decline_if(self.editor.strict, "strict math keeps the first of equal maxima")
        decline_if("moments" not in given.inputs, "the norm sums its input itself")
        decline_if("Z" in given.inputs, "a residual changes the order of the values")
        last = window["channels_last"] and given.attributes["channels_last"]
        decline_if(not last, "the data is not channels-last")
        decline_if(math.prod(window["kernel_shape"]) > MOST_CELLS, "the window is too large")
        gradients = () if has_one_use(y) else self._gradients(node, norm)

        attributes = {each.name: window[each.name] for each in PEAK_POOL.attributes}
        op, inputs = self.editor.builder(norm, node), [given["X"], given["scale"]]
        peaks, *argmax = op.ours(PEAK_POOL, inputs, attributes, outputs=2 if gradients else 1)
        if gradients:
            self._rewrite_gradients(*gradients, peaks, argmax[0], attributes)
        set_input(norm, 0, peaks)
        self.editor.absorb(norm, node)

    def _gradients(self, pool: ir.Node, norm: ir.Node) -> tuple[ir.Node, ir.Node]:
        """Returns the gradients of the pool and of the norm, if nothing else needs full size."""
        y = norm.outputs[0]
        unpool, *others = (use.node for use in y.uses() if use.node is not pool)
        alone = not others and operator_of(unpool) is POOL_GRAD and unpool.inputs[1] is y
        decline_if(
            not alone or pool_window(unpool) != pool_window(pool), "the norm has other users"
        )
        full = unpool.outputs[0]
        gradient = full.consumers()[0] if has_one_use(full) else None
        if gradient is None or fused_form(gradient) is not FUSED_BATCH_NORM_GRAD:
            raise Declined("no batch norm gradient is the only user of the pool's")
        flags = (gradient.attributes.get_int(name) for name in ("training_mode", "channels_last"))
        plain = all(flags) and operands(gradient)[5:] == []
        decline_if(not plain or optional(gradient, 1) is not norm.inputs[0], "the gradients differ")
        # All the values that a clamp cuts off tie for the maximum, so they must take no gradient.
        if bounds := {
            k.name: v for k in BOUNDS if (v := attributes_of(norm).get(k.name)) is not None
        }:
            where = operand(unpool, 0).producer()
            mask = as_mask(self.editor, where) if where and is_step(where, "Where") else None
            masked = mask and mask.y is pool.outputs[0] and mask.bounds == bounds
            decline_if(not masked, "the clamp's mask is not applied to the pooled gradient")
        return unpool, gradient

    def _rewrite_gradients(
        self,
        unpool: ir.Node,
        gradient: ir.Node,
        peaks: ir.Value,
        argmax: ir.Value,
        window: Attributes,
    ) -> None:
        op, dy, (_, x, *saved) = (
            self.editor.builder(gradient, unpool),
            operand(unpool, 0),
            operands(gradient),
        )
        flags = attributes_of(gradient)
        _, *sums = op.ours(FUSED_BATCH_NORM_GRAD, [dy, peaks, *saved], flags, outputs=3)
        (dx,) = op.ours(PEAK_POOL_NORM_GRAD, [dy, x, argmax, *saved, *sums], window)
        self.editor.replace(gradient, dx, *sums)
        discard(dx.producer())
        omit_unused_outputs(op.nodes)
