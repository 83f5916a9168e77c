"""ORT's operators that take float data, and weights of a few bits with a scale for each block."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import DEVIATIONS, UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.sums import roundoff_of_products
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import kind
from ortgrad.opset.standard.reference.quantized import weights
from ortgrad.opset.standard.reference.quantized.weights import Weights
from ortgrad.opset.standard.schemas import MICROSOFT
from ortgrad.opset.standard.shape_rules import Inputs, Shapes

# The unit roundoff of fp16 and bf16, by the `accuracy_level` that lets a kernel round to them.
_NARROW_ROUNDOFF = {2: 2.0**-11, 3: 2.0**-8}
_INT8_ACCURACY = 4

Unpack = Callable[[Evaluation], Weights]


def _moved_by(error: Array, w: Array) -> Array:
    """Returns how far a product with `w` moves, if the errors of the data partly cancel."""
    return np.asarray(np.minimum(error @ np.abs(w), DEVIATIONS * np.sqrt(error**2 @ w**2)))


def _half_int8_step(a: Array, block: int) -> Array:
    """Returns the error of data whose blocks are each quantised symmetrically to int8."""
    starts = np.arange(0, a.shape[-1], block)
    peaks = np.maximum.reduceat(np.abs(a), starts, -1)
    return np.asarray(peaks[..., np.arange(a.shape[-1]) // block] / 254)


def _product_error(unpack: Unpack, node: Evaluation) -> list[Array]:
    """Bounds a float product, its dequantised weights, and what `accuracy_level` allows."""
    a, stored, level = widen(node.x), unpack(node), node.attributes.get("accuracy_level", 0)
    w, bias, shape = stored.real(), node.optional(5), node.outputs[0].shape
    sizes = np.abs(a) @ np.abs(w) + (0 if bias is None else np.abs(bias))
    relative = roundoff_of_products(np.atleast_2d(a), w, extra=3)
    relative = relative.reshape(shape) if relative.ndim else relative
    error = (relative + 2 * _NARROW_ROUNDOFF.get(level, 0)) * sizes
    error = error + 3 * UNIT_ROUNDOFF * (np.abs(a) @ stored.sizes())
    if level == _INT8_ACCURACY:
        error = error + _moved_by(_half_int8_step(a, node.attributes["block_size"]), w)
    return [error]


def _product_spread(unpack: Unpack, node: Evaluation, errors: Errors) -> list[Array]:
    """The weights are linear in the scales, so the scales' errors are unpacked like them."""
    total = bounds.by_corners(node, bounds.without(errors, 0, 2))[0]
    if 0 in errors:
        total = total + _moved_by(np.broadcast_to(errors[0], node.x.shape), unpack(node).real())
    if 2 in errors:
        inputs = [*node.inputs[:2], np.broadcast_to(errors[2], node.input(2).shape)]
        moved = unpack(dataclasses.replace(node, inputs=[*inputs, *node.inputs[3:]])).real()
        total = total + (np.abs(node.x) + errors.get(0, 0)) @ np.abs(moved)
    return [total]


def _product_bound(unpack: Unpack) -> Bound:
    return Bound(
        functools.partial(_product_error, unpack), functools.partial(_product_spread, unpack)
    )


def _product_shape(attributes: Attributes, inputs: Inputs) -> Shapes:
    return [(*inputs[0].shape[:-1], attributes["N" if attributes.get("transB", 1) else "K"])]


def _gathered_shape(attributes: Attributes, inputs: Inputs) -> Shapes:
    table, axis = list(inputs[0].shape), attributes.get("gather_axis", 0)
    if inputs[0].dtype == ir.DataType.UINT8:
        table[-1] *= 8 // attributes.get("bits", 4)
    return [(*table[:axis], *inputs[1].shape, *table[axis:][1:])]


def _gather_parts(op: Builder, node: Node) -> ir.Value:
    decline_if(op.known(node.x).dtype == ir.DataType.UINT8, "its table is packed into bytes")
    blocks = {"axis": node["quantize_axis"], "block_size": node["block_size"]}
    table = op("DequantizeLinear", node.x, node.input(2), node.optional(3), **blocks)
    return op("Gather", table, node.input(1), axis=node["gather_axis"])


_contrib = kind(Trait.QUANTIZED, domain=MICROSOFT)

RECORDS = (
    _contrib(
        "MatMulNBits",
        shape_rule=_product_shape,
        reference=weights.matmul_n_bits,
        bound=_product_bound(weights.n_bit_weights),
    ),
    _contrib(
        "MatMulBnb4",
        shape_rule=_product_shape,
        reference=weights.matmul_bnb4,
        bound=_product_bound(weights.bnb4_weights),
    ),
    _contrib(
        "GatherBlockQuantized",
        shape_rule=_gathered_shape,
        decomposition=_gather_parts,
        reference=lambda call: [weights.gathered_weights(call).real()],
        bound=Bound(lambda node: [3 * UNIT_ROUNDOFF * weights.gathered_weights(node).sizes()]),
    ),
)
