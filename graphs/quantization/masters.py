"""Puts a float32 master weight behind each tensor of codes, and lets its scale grow with it.

Codes and scales are functions of the masters alone, computed in the graph. So training needs no
further state, and writing back only has to evaluate them.
"""

import functools

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import discard
from ortgrad.graphs.quantization.builder import Parameter, QuantizerBuilder
from ortgrad.graphs.quantization.weights import StoredWeight, plan_scales, stored_weights
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.numerics import FLOAT32, Array

# Node metadata. The node's result is the new content of the file's tensor of this name.
STORED_AS = "ortgrad.stored_as"
# Node metadata. The result holds codes of so many bits, which the file may pack into bytes.
CODE_BITS = "ortgrad.code_bits"

# A tensor of zeros has an arbitrary scale, usually 1. It starts from this one instead, and grows.
_FINEST_SCALE = 2.0**-24


def add_masters(model: ir.Model, names: Names) -> dict[ir.Value, ir.Value]:
    """Turns each stored tensor of codes into its master, which keeps the name.

    Its users read a Cast of the computed codes. Returns those float codes by the Cast's result.
    """
    graph, weights = model.graph, stored_weights(model.graph)
    growing, following = plan_scales(weights)
    ops = {each: QuantizerBuilder(graph, names, each.value.name) for each in weights}
    integers = {each: _turn_into_master(graph, each, names) for each in weights}
    bases = {each: each.scale for each in weights}
    followed = {scale for scales in following.values() for scale in scales}
    growths: dict[ir.Value, ir.Value] = {}
    for each in growing:
        if each.scale_value not in followed and not _is_factor(each.scale_value):
            blank = (each.scale == 0) | (not each.centred().any())
            bases[each] = np.where(blank, np.float32(_FINEST_SCALE), each.scale)
        growths[each.scale_value] = _growth(ops[each], each, _master(graph, each), bases[each])
    factors = {each: [each.scale_value] for each in growing} | following
    for each, scales in factors.items():
        _grow_scale(ops[each], each, bases[each], [growths[scale] for scale in scales])

    codes = {}
    for each, op in ops.items():
        changes = each in factors or each.scale_value.producer() is not None
        scale: Parameter = each.scale_value if changes else each.scale
        found = op.quantize(_master(graph, each), scale, each.zero, each.limits(), each.layout)
        codes[integers[each]] = found
        bits = ir.DataType.from_numpy(each.codes.dtype).bitwidth
        op.nodes[-1].metadata_props.update({STORED_AS: op.stem or "", CODE_BITS: str(bits)})
        cast = integers[each].producer()
        assert cast is not None
        cast.replace_input_with(0, found)
    return codes


def _master(graph: ir.Graph, weight: StoredWeight) -> ir.Value:
    return graph.initializers[weight.value.name or ""]


def _is_factor(scale: ir.Value) -> bool:
    """Whether a bias's scale is computed from this one."""
    return any(node.op_type == "Mul" for node in scale.consumers())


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
    no gradient. A side of the zero point that has few codes may saturate, since to cover it would
    coarsen the other side many times over.
    """
    layout, (low, high) = weight.layout, weight.limits()
    up, down = high - weight.zero, weight.zero - low
    longer = np.maximum(up, down)
    up, down = (np.where(2 * side < longer, longer, side) for side in (up, down))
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
    op: QuantizerBuilder, weight: StoredWeight, base: Array, growths: list[ir.Value]
) -> None:
    """Replaces a stored scale, for all its users, by its product with these growths."""
    old = weight.scale_value
    factor = functools.reduce(functools.partial(op, "Mul"), growths)
    new = op("Reshape", op("Mul", factor, base.ravel()), list(base.shape))
    new.type, new.shape = ir.TensorType(FLOAT32), ir.Shape(base.shape)
    op.nodes[-1].metadata_props[STORED_AS] = old.name or ""
    old.replace_all_uses_with(new)
