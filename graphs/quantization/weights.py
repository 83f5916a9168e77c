"""Finds the tensors that a file stores as codes, and the scales that must change with them."""

import collections
import dataclasses
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import is_standard, operand, operands, optional, reachable
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.quantization.builder import Layout
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import FLOAT32, Array, widen
from ortgrad.opset.core.table import describe, has_trait, parameter_roles
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.reference.quantized.linear import aligned, code_range, is_minifloat
from ortgrad.opset.standard.shape_rules import MALFORMED

# Weights of a reduced range stay within it, since it keeps some CPUs' 16-bit sums from saturating.
_REDUCED_RANGE = 64
# A bias stays within half of int32's range, and leaves the rest to the products that it joins.
_BIAS_RANGE = 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class StoredWeight:
    """Holds a constant and its codes. `reader` is the first node that applies its scale."""

    value: ir.Value
    reader: ir.Node
    codes: Array
    scale: Array
    zero: Array
    layout: Layout

    @property
    def scale_value(self) -> ir.Value:
        return operand(self.reader, 1)

    @property
    def is_bias(self) -> bool:
        return self.codes.dtype == np.int32

    def centred(self) -> Array:
        return widen(self.codes) - self.spread(self.zero)

    def real(self) -> Array:
        return np.asarray(self.centred() * self.spread(self.scale), np.float32)

    def limits(self) -> tuple[float, float]:
        """Returns the codes that training may use: those of the type, less what the file avoids."""
        low, high = code_range(self.codes.dtype)
        least, most = (float(extreme(widen(self.codes), initial=0)) for extreme in (np.min, np.max))
        if self.is_bias:
            return min(least, -_BIAS_RANGE), max(most, _BIAS_RANGE)
        if self.codes.dtype == np.int8 and 0 < max(-least, most) <= _REDUCED_RANGE:
            return -_REDUCED_RANGE, _REDUCED_RANGE
        symmetric = low < least and low < 0 and not self.zero.any()
        return -high if symmetric else low, high

    def spread(self, parameter: Array) -> Array:
        layout = self.layout
        grouped = parameter.reshape(layout.grouped(parameter))
        if layout.block:
            return aligned(grouped, self.codes.shape, layout.axis, layout.block)
        return widen(grouped)


def keeps_codes(node: ir.Node) -> bool:
    """Whether each result is one of the node's operands, so that it can work on codes."""
    if has_trait(node, Trait.RESIZES):
        return node.attributes.get_string("mode", "nearest") == "nearest"
    if has_trait(node, Trait.CASTS):
        return node.outputs[0].dtype == operand(node, 0).dtype
    picks = Trait.MOVES_DATA | Trait.SELECTS | Trait.POOLS
    return has_trait(node, picks) or is_standard(node, "Relu") or is_standard(node, "Clip")


def is_stored(value: ir.Value) -> bool:
    return value.is_initializer() or is_standard(value.producer(), "Constant")


def require_integers(dtype: ir.DataType | None) -> ir.DataType:
    if dtype is None:
        raise InputError("the type of its codes is unknown")
    name = dtype.numpy().name
    require(not is_minifloat(dtype.numpy()), f"only integer codes can be trained, not {name}")
    return dtype


def separate_biases(model: ir.Model) -> None:
    """Gives each quantised node its own copy of an int32 bias that it shares with another.

    Exporters merge equal tensors, such as fresh biases. Each is in the scale of its own layer.
    """
    names, seen = Names(model), set[ir.Value]()
    for node in (node for node in model.graph if has_trait(node, Trait.QUANTIZED)):
        is_basic = has_trait(node, Trait.DEQUANTIZES)  # Its later inputs are no codes.
        for index, value in enumerate(node.inputs[:1] if is_basic else node.inputs):
            if value in seen and value.const_value is not None:
                name = names.fresh(f"{value.name}.bias")
                tensor = ir.tensor(tensor_array(value.const_value), name=name)
                model.graph.register_initializer(copy := ir.val(name, const_value=tensor))
                node.replace_input_with(index, copy)
            elif value and value.dtype == ir.DataType.INT32 and len(value.shape or ()) == 1:
                seen.add(value)


def stored_weights(graph: ir.Graph) -> list[StoredWeight]:
    """Returns the constants that reach a DequantizeLinear. The graph has no fused nodes."""
    found: dict[ir.Value, StoredWeight] = {}
    for node in graph:
        if has_trait(node, Trait.DEQUANTIZES):
            for value in _stored_sources(operand(node, 0)):
                with blame(describe(node)):
                    weight = stored_weight(value, node)
                    first = found.setdefault(value, weight)
                    same = first is weight or np.array_equal(first.real(), weight.real())
                    require(same, f"it gives {value.name!r} another scale than an earlier node")
    return list(found.values())


def _stored_sources(codes: ir.Value) -> list[ir.Value]:
    """Returns the constants whose elements are moved into `codes`. A lone fill value is none."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or not keeps_codes(node):
            return []
        first, *others = (each for each in operands(node) if each.dtype == codes.dtype)
        return [first, *(each for each in others if each.shape is None or each.shape.rank())]

    return sorted(filter(is_stored, reachable([codes], sources)), key=lambda v: v.name or "")


def stored_weight(value: ir.Value, reader: ir.Node) -> StoredWeight:
    require_integers(value.dtype)
    codes, scale = fold_value(value), fold_value(operand(reader, 1))
    zero = fold_value(given) if (given := optional(reader, 2)) else np.zeros(())
    if codes is None or scale is None or zero is None:
        raise InputError(f"the scale and the zero point of {value.name!r} must be constants")
    moved = value is not reader.inputs[0] and max(scale.size, zero.size) > 1
    require(not moved, f"{value.name!r} has several scales, and is moved before they apply")
    layout = dataclasses.replace(Layout.of(reader), shape=codes.shape)
    return _checked(StoredWeight(value, reader, codes, scale, widen(zero), layout))


def _checked(weight: StoredWeight) -> StoredWeight:
    try:
        fits = weight.real().shape == weight.codes.shape
    except MALFORMED:
        fits = False
    require(fits, f"its scale or zero point does not fit the shape of {weight.value.name!r}")
    return weight


def rounded_weights(graph: ir.Graph) -> list[StoredWeight]:
    """Returns the float constants that the graph itself quantises, if none of them saturates."""
    found = []
    for node in graph:
        if not has_trait(node, Trait.QUANTIZES) or not optional(node, 1):
            continue
        readers = node.outputs[0].consumers()
        paired = all(
            has_trait(n, Trait.DEQUANTIZES) and n.inputs[1] is node.inputs[1] for n in readers
        )
        arrays = [
            fold_value(value) if value else np.zeros(()) for value in (*node.inputs, None)[:3]
        ]
        x, scale, zero = arrays
        if not paired or x is None or scale is None or zero is None or not scale.all():
            continue
        with blame(describe(node)):
            dtype = require_integers(node.outputs[0].dtype).numpy()
            weight = _checked(
                StoredWeight(operand(node, 0), node, x, scale, widen(zero), Layout.of(node))
            )
        codes = np.rint(widen(x) / weight.spread(scale)) + weight.spread(zero)
        low, high = code_range(dtype)
        if low <= codes.min(initial=0) and codes.max(initial=0) <= high:
            found.append(dataclasses.replace(weight, codes=codes.astype(np.int64).astype(dtype)))
    return found


def plan_scales(
    weights: list[StoredWeight], activations: Iterable[ir.Value]
) -> tuple[set[ir.Value], dict[StoredWeight, list[ir.Value]]]:
    """Returns the scales that may grow, and for each bias those of them that its own follows.

    Integer kernels add an int32 bias to their sums, so its scale must stay the product of the
    data's and the weight's. A scale stays fixed if that cannot be kept, or if two weights share it.
    """
    owners = collections.Counter(weight.scale_value for weight in weights)

    def owns_scale(weight: StoredWeight) -> bool:
        scale = weight.scale_value
        return is_stored(scale) and scale.dtype == FLOAT32 and owners[scale] == 1

    sizes = dict.fromkeys(activations, 1)
    sizes |= {w.scale_value: w.scale.size for w in weights if owns_scale(w) and not w.is_bias}
    biases = {bias: _factors(bias) for bias in weights if bias.is_bias}
    for bias, factors in biases.items():
        product = bias.scale_value.producer()
        for scale in set(factors).difference(operands(product) if product else ()):
            if not owns_scale(bias) or sizes.get(scale) not in (1, bias.scale.size):
                sizes.pop(scale, None)
    return set(sizes), {bias: factors for bias, factors in biases.items() if owns_scale(bias)}


def _factors(bias: StoredWeight) -> list[ir.Value]:
    """Returns the scales of the data and the weight in the layer that takes this bias."""
    layers = [node for node, index in bias.reader.outputs[0].uses() if index == 2]
    makers = (v.producer() for n in layers if parameter_roles(n) for v in n.inputs[:2] if v)
    scales = (operand(node, 1) for node in makers if node and has_trait(node, Trait.DEQUANTIZES))
    return list(dict.fromkeys(scales))
