"""Puts a float32 master weight behind each tensor of codes, and lets its scale grow with it.

Codes and scales are computed in the graph, from the masters and the statistics of the ranges. So
writing back only has to evaluate them.
"""

import functools

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import discard, operand, operands
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.quantization.builder import Parameter, QuantizerBuilder, sides
from ortgrad.graphs.quantization.ranges import Range
from ortgrad.graphs.quantization.weights import (
    StoredWeight,
    plan_scales,
    rounded_weights,
    stored_weights,
)
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.marks import is_quantizer
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait

# Node metadata. The node's result is the new content of the file's tensor of this name.
STORED_AS = "ortgrad.stored_as"
# Node metadata. The result holds codes of so many bits, which the file may pack into bytes.
CODE_BITS = "ortgrad.code_bits"

# A tensor of zeros has an arbitrary scale, usually 1. It starts from this one instead, and grows.
_FINEST_SCALE = 2.0**-24


def add_masters(model: ir.Model, names: Names, ranges: list[Range]) -> dict[ir.Value, ir.Value]:
    """Turns each stored tensor of codes into its master, which keeps the name.

    Its users read a Cast of the computed codes. Returns those float codes by the Cast's result.
    The scales of the weights and of `ranges` are replaced by ones that can grow.
    """
    graph, stored = model.graph, stored_weights(model.graph)
    weights = [*stored, *rounded_weights(graph)]
    integers = {each: _turn_into_master(graph, each, names) for each in stored}
    masters = {each: each.value for each in weights} | {
        each: graph.initializers[each.value.name or ""] for each in stored
    }
    _let_scales_grow(graph, names, masters, ranges)
    codes = {}
    for each, result in integers.items():
        op, name = QuantizerBuilder(graph, names, each.value.name), each.value.name or ""
        scale = scale_of(each.reader)
        codes[result] = op.quantize(masters[each], scale, each.zero, each.limits(), each.layout)
        bits = ir.DataType.from_numpy(each.codes.dtype).bitwidth
        op.nodes[-1].metadata_props.update({STORED_AS: name, CODE_BITS: str(bits)})
        cast = result.producer()
        assert cast is not None
        cast.replace_input_with(0, codes[result])
    return codes


def scale_of(node: ir.Node) -> Parameter:
    """Returns a node's scale, as an array unless it is computed or can grow."""
    scale = operand(node, 1)
    product = scale.producer()
    makers = [product, *(value.producer() for value in operands(product))] if product else []
    array = None if any(map(is_quantizer, makers)) else fold_value(scale)
    return scale if array is None else array


def _let_scales_grow(
    graph: ir.Graph, names: Names, masters: dict[StoredWeight, ir.Value], ranges: list[Range]
) -> None:
    free, biases = plan_scales(list(masters), (scale for each in ranges for scale in each.scales))
    followed = {scale for factors in biases.values() for scale in factors}
    growths: dict[ir.Value, ir.Value] = {}
    bases: dict[ir.Value, Array] = {}
    for group in (each for each in ranges if free.issuperset(each.scales)):
        growths |= dict.fromkeys(group.scales, group.add_gain(graph, names))
    for weight, master in masters.items():
        if (scale := weight.scale_value) in free:
            # A bias that follows a tiny scale would overflow.
            alone = scale not in followed and all(map(_applies_scale, scale.consumers()))
            blank = alone & ((weight.scale == 0) | (not weight.centred().any()))
            bases[scale] = np.where(blank, np.float32(_FINEST_SCALE), weight.scale)
            op = QuantizerBuilder(graph, names, scale.name)
            growths[scale] = _growth(op, weight, master, bases[scale])
    factors = {scale: [scale] for scale in growths}
    factors |= {bias.scale_value: scales for bias, scales in biases.items()}
    for scale, sources in factors.items():
        if found := [growths[each] for each in sources if each in growths]:
            _grow_scale(QuantizerBuilder(graph, names, scale.name), scale, bases.get(scale), found)


def _applies_scale(node: ir.Node) -> bool:
    return has_trait(node, Trait.QUANTIZED)


def _turn_into_master(graph: ir.Graph, weight: StoredWeight, names: Names) -> ir.Value:
    """Returns the value that takes over the users. It comes from a Cast that has no input yet."""
    old, name = weight.value, weight.value.name or ""
    dtype, shape = ir.DataType.from_numpy(weight.codes.dtype), ir.Shape(weight.codes.shape)
    integers = ir.val(names.fresh(f"{name}/codes"), dtype, shape)
    graph.append(
        ir.node("Cast", [None], {"to": int(dtype)}, outputs=[integers], name=integers.name)
    )
    old.replace_all_uses_with(integers, replace_graph_outputs=True)
    discard(old.producer())
    graph.initializers[name] = ir.val(name, const_value=ir.tensor(weight.real(), name=name))
    return integers


def _growth(op: QuantizerBuilder, weight: StoredWeight, master: ir.Value, base: Array) -> ir.Value:
    """Returns for each scale the factor, at least 1, by which it must grow to cover the master.

    It counts whole steps of the file's scale. So it is exactly 1 at first, changes seldom, and has
    no gradient.
    """
    layout, (up, down) = weight.layout, sides(weight.limits(), weight.zero)
    steps = op("Round", op("Div", master, op.spread(np.where(base == 0, np.inf, base), layout)))
    needs = op("Max", *(op("Div", steps, op.spread(side, layout)) for side in (up, -down)))

    shape, groups = list(weight.codes.shape), layout.grouped(base)
    groups = [1] * (len(shape) - len(groups)) + groups
    axes = [axis for axis, size in enumerate(groups) if size == 1]
    if layout.block and base.size > 1:
        axis = layout.axis % len(shape)
        if spare := groups[axis] * layout.block - shape[axis]:
            needs = op("Pad", needs, [0, spare], None, [axis])
        needs = op("Reshape", needs, [*groups[: axis + 1], layout.block, *groups[axis + 1 :]])
        axes = [axis + 1]
    most = op("ReduceMax", needs, axes) if axes else needs
    return op("Max", op("Reshape", most, [base.size]), 1.0)


def _grow_scale(
    op: QuantizerBuilder, old: ir.Value, base: Array | None, growths: list[ir.Value]
) -> None:
    """Replaces a stored scale, for all its users, by these growths times `base` or itself."""
    base = fold_value(old) if base is None else base
    assert base is not None
    factor = functools.reduce(functools.partial(op, "Mul"), growths)
    new = op("Reshape", op("Mul", factor, base.ravel()), list(base.shape))
    new.type, new.shape = ir.TensorType(FLOAT32), ir.Shape(base.shape)
    op.nodes[-1].metadata_props[STORED_AS] = old.name or ""
    old.replace_all_uses_with(new)
