"""Finds the passes of ORT's graph optimizer that would get a model wrong.

ORT can turn a pass off only for a whole session. So a pass is named only if the model holds the
pattern that it mistakes, and every other model keeps all its fusions. A file can turn nothing off,
so there the pattern is hidden. ORT matches after it has removed Identities and moved Casts and
Transposes, so the patterns here look through those.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import is_standard, operand, optional
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.kernels.library import onnxruntime_version
from ortgrad.opset.core.builder import FIRST_OPSET_WITH_ALLOWZERO, Builder, Names
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import attributes_of, has_trait
from ortgrad.opset.core.traits import Trait

_LAYER_NORM = ("LayerNormFusionL1", "LayerNormFusionL2")
_RMS_NORM = "SimplifiedLayerNormFusion"
# Before this version, both fusions put 1e-5 for any epsilon but a float32 constant on the right.
_READS_ANY_EPSILON = (1, 32)

_WEIGHT_QUANTIZATION = "WeightBiasQuantization"
_FUSED_CLIP_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_RESIZABLE_AXES = ({2, 3}, {1, 2})  # Of a 4-D tensor, by ORT's linear kernel.

# For each value, the Transposes above it that ORT may push down to it, as their permutations.
_Transposes = dict[ir.Value | None, frozenset[tuple[int, ...]]]


class _Trap(NamedTuple):
    """An input of a node through which these passes would match a pattern, and mistake it."""

    node: ir.Node
    port: int
    passes: tuple[str, ...]


def faulty_optimizers(model: ir.Model) -> set[str]:
    """Returns names for `disabled_optimizers`. The nodes must be in order."""
    faulty = {name for trap in _traps(model, for_file=False) for name in trap.passes}
    # This pass is never right, so it need not wait for a pattern.
    return faulty | {_WEIGHT_QUANTIZATION}


def hide_from_optimizers(model: ir.Model) -> ir.Model:
    """Changes a model that is to be saved, so that ORT runs it right with its default options.

    Each pattern is cut by a Flatten and a Reshape back. ORT neither matches nor moves anything
    through those, they copy nothing, and our own passes remove them. The nodes must be in order.
    """
    names = Names(model)
    for node, port, _ in _traps(model, for_file=True):
        op, x = Builder(node, names), operand(node, port)
        if standard_opset(model) >= FIRST_OPSET_WITH_ALLOWZERO:
            same = op("Reshape", op("Flatten", x, axis=0), op("Shape", x), allowzero=1)
        else:  # Here a size of 0 means "as before", so an empty batch must keep its axis.
            same = op("Reshape", op("Flatten", x, axis=1 if shape_of(x) else 0), op("Shape", x))
        same.type, same.shape = x.type, x.shape
        node.replace_input_with(port, same)
    return model


def _traps(model: ir.Model, *, for_file: bool) -> Iterator[_Trap]:
    """Yields the traps in order. A file must also suit older versions of ORT than this one."""
    transposes: _Transposes = {}
    any_epsilon = not for_file and onnxruntime_version() >= _READS_ANY_EPSILON
    for node in list(model.graph.all_nodes()):
        if node.domain == "" and optional(node, 0) and node.outputs:
            if node.op_type == "Div":
                yield from _false_normalization(node, any_epsilon=any_epsilon)
            elif passes := _mistakes(node, transposes.get(node.inputs[0], frozenset())):
                yield _Trap(node, 0, passes)
            elif for_file:
                yield from _float_weights(node)
            _carry_transposes(node, transposes)
        elif (body := model.functions.get(node.op_identifier())) is not None:
            # Without our library, ORT puts the body in the node's place before it matches.
            if _is_dequantized(optional(node, 0)):
                yield _Trap(node, 0, (_WEIGHT_QUANTIZATION,))
            perms = frozenset(_perm(each) for each in body if is_standard(each, "Transpose"))
            transposes.update(dict.fromkeys(node.outputs, perms))


def _mistakes(node: ir.Node, perms: frozenset[tuple[int, ...]]) -> tuple[str, ...]:
    """Names the passes that mistake a node together with what makes its first input."""
    match node.op_type:
        case "Clip" if _made_by(node.inputs[0], "Relu") and not _has_fusable_type(node):
            return ("FuseReluClip",)  # It throws, and the session does not load.
        case "MatMul" if any(map(_moves_last_axis, perms)) and _may_be_vector(optional(node, 1)):
            return ("MatmulTransposeFusion",)  # Its product with a vector ignores the Transpose.
        case "Resize" if any(_cannot_resize_before(node, perm) for perm in perms):
            return ("TransposeOptimizer_CPUExecutionProvider",)
        case "Pad" if perms and optional(node, 3):
            # They reorder the pads as if those were for every axis.
            return ("TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider")
    return ()


def _float_weights(node: ir.Node) -> Iterator[_Trap]:
    """Finds a layer on quantised data whose float weight or bias ORT would round to integers.

    It does that to a convolution and a Gemm, and first makes a Gemm of a MatMul and an Add.
    """
    is_layer = has_trait(node, Trait.CONTRACTS) and not is_standard(node, "MatMul")
    if is_standard(node, "Add"):
        for port, value in enumerate(node.inputs):
            product = _made_by(value, "MatMul")
            if product and _rounds_parameters(*product.inputs, optional(node, 1 - port)):
                yield _Trap(node, port, (_WEIGHT_QUANTIZATION,))
    elif is_layer and _rounds_parameters(*node.inputs):
        yield _Trap(node, 0, (_WEIGHT_QUANTIZATION,))


def _rounds_parameters(x: ir.Value | None, *parameters: ir.Value | None) -> bool:
    return _is_dequantized(x) and not all(map(_is_dequantized, filter(None, parameters)))


def _is_dequantized(value: ir.Value | None) -> bool:
    """ORT repeats a DequantizeLinear behind the nodes that only move or select its results."""
    while (source := _source(value)) and (node := source.producer()):
        moves = has_trait(node, Trait.MOVES_DATA) or is_standard(node, "MaxPool")
        if not moves or is_standard(node, "Flatten"):
            return has_trait(node, Trait.DEQUANTIZES)
        value = optional(node, 0)
    return False


def _false_normalization(div: ir.Node, *, any_epsilon: bool) -> Iterator[_Trap]:
    """Finds a chain around a Div that a fusion would take for a layer norm that it is not.

    They match the operators of `x / Sqrt(ReduceMean(Pow(x, 2)) + epsilon) * scale`, where x may be
    centred by a ReduceMean and a Sub. They check few of the attributes, operands and shapes.
    """
    root = _fed_by(div, "Sqrt")
    add = _fed_by(root, "Add")
    variance = _fed_by(add, "ReduceMean")
    power = _fed_by(variance, "Pow")
    if root is None or add is None or variance is None or power is None:
        return
    centring = _made_by(optional(power, 0), "Sub")
    mean = _fed_by(centring, "ReduceMean")
    exponent = _constant(optional(power, 1))
    genuine = (
        all(attributes_of(each).get("keepdims", 1) for each in (variance, mean) if each is not None)
        and exponent is not None
        and exponent.size == 1
        and exponent.item() == 2
        and _made_by(optional(div, 1), "Sqrt") is root
        and _source(optional(div, 0)) is _source(optional(power, 0))
        and (
            centring is None
            or mean is None
            or _made_by(optional(centring, 1), "ReduceMean") is mean
        )
        and (any_epsilon or _is_plain_epsilon(add, variance))
        and _keeps_its_shape(power.inputs[0], add)
    )
    passes = [] if genuine else [_RMS_NORM]
    # The fusion swallows the Casts around the chain, and then gives x a scale of another type.
    after = (user.outputs[0] for user in div.successors() if has_trait(user, Trait.CASTS))
    if mean and (not genuine or any(map(_is_cast, (mean.inputs[0], power.inputs[0], *after)))):
        passes += _LAYER_NORM
    if passes:
        yield _Trap(root, 0, tuple(passes))


def _is_cast(value: ir.Value | None) -> bool:
    """Whether the value has been cast from another type."""
    while value is not None and (node := value.producer()) and _passes_through(node):
        source = optional(node, 0)
        if source is not None and has_trait(node, Trait.CASTS) and source.dtype != value.dtype:
            return True
        value = source
    return False


def _is_plain_epsilon(add: ir.Node, variance: ir.Node) -> bool:
    value = optional(add, 1)
    if value is None or _made_by(add.inputs[0], "ReduceMean") is not variance:
        return False
    epsilon = _constant(value)
    return epsilon is not None and epsilon.size == 1 and value.dtype in (None, ir.DataType.FLOAT)


def _keeps_its_shape(x: ir.Value | None, add: ir.Node) -> bool:
    """A fused node gives the shape of x, and takes any operand of rank 1 for its scale."""
    shape = _shape(x)
    if shape is None:
        return True
    widened = any(len(_shape(value) or ()) > len(shape) for value in add.inputs)
    return len(shape) > 1 and shape[-1] != 1 and not widened


def _has_fusable_type(clip: ir.Node) -> bool:
    values = (*clip.inputs, *clip.outputs)
    return len(clip.inputs) == 1 or any(v and v.dtype in _FUSED_CLIP_TYPES for v in values)


def _moves_last_axis(perm: tuple[int, ...]) -> bool:
    return not perm or perm[-1] != len(perm) - 1


def _may_be_vector(value: ir.Value | None) -> bool:
    shape = _shape(value)
    if shape is None and (transpose := _made_by(value, "Transpose")):
        return len(_perm(transpose)) < 2
    return shape is None or len(shape) == 1


def _cannot_resize_before(resize: ir.Node, perm: tuple[int, ...]) -> bool:
    """ORT moves a Resize above a change of layout, although its kernels take only some axes."""
    mode = attributes_of(resize).get("mode", "nearest")
    if mode == "nearest" or perm not in ((0, 2, 3, 1), (0, 3, 1, 2)):
        return False
    if mode != "linear" or "axes" in resize.attributes:
        return True
    scales = _constant(optional(resize, 2))
    if scales is not None and scales.shape == (4,):
        resized = np.flatnonzero(scales != 1).tolist()
    else:
        sizes = zip(_shape(resize.inputs[0]) or (), _shape(resize.outputs[0]) or (), strict=False)
        resized = [
            axis
            for axis, (old, new) in enumerate(sizes)
            if isinstance(old, int) and isinstance(new, int) and old != new
        ]
    moved = {perm[axis] for axis in resized if axis < len(perm)}
    return not any(moved <= axes for axes in _RESIZABLE_AXES)


def _carry_transposes(node: ir.Node, transposes: _Transposes) -> None:
    if node.op_type == "Shape" or node.op_type == "Flatten" or has_trait(node, Trait.CONTRACTS):
        return
    perms = frozenset[tuple[int, ...]]().union(*(transposes.get(v, ()) for v in node.inputs))
    if node.op_type == "Transpose":
        own = _perm(node)
        # ORT merges two Transposes into one, but only if it can bring them together.
        same_rank = (perm for perm in perms if sorted(perm) == sorted(own) == list(range(len(own))))
        perms = frozenset({own, *(tuple(perm[axis] for axis in own) for perm in same_rank)})
    if perms:
        transposes.update(dict.fromkeys(node.outputs, perms))


def _perm(transpose: ir.Node) -> tuple[int, ...]:
    """Returns the order of the axes, which is empty if an unknown number of them is reversed."""
    perm = attributes_of(transpose).get("perm")
    if isinstance(perm, list | tuple):
        return tuple(perm)
    return tuple(reversed(range(len(_shape(transpose.inputs[0]) or ()))))


def _fed_by(node: ir.Node | None, op_type: str) -> ir.Node | None:
    """Returns the first node of this type that makes one of the node's inputs."""
    makers = (_made_by(value, op_type) for value in (() if node is None else node.inputs))
    return next((maker for maker in makers if maker is not None), None)


def _made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    source = _source(value)
    node = None if source is None else source.producer()
    return node if node and node.inputs and is_standard(node, op_type) else None


def _source(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) and _passes_through(node):
        value = optional(node, 0)
    return value


def _passes_through(node: ir.Node) -> bool:
    return has_trait(node, Trait.CASTS) or node.op_type == "Dropout" or node.op_type == "Identity"


def _constant(value: ir.Value | None) -> Array | None:
    source = _source(value)
    return None if source is None else fold_value(source)


def _shape(value: ir.Value | None) -> tuple[object, ...] | None:
    return None if value is None else shape_of(value)
