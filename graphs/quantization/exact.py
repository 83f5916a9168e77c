"""Has ORT compute a quantised model as the file says, where it would otherwise approximate.

docs/quantization.md lists what it gets wrong.
"""

import onnx_ir as ir

from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir.editing import hand_over, is_standard, operand, optional
from ortgrad.graphs.quantization.saturation import cpu_saturates, may_saturate, shift_to_unsigned
from ortgrad.graphs.quantization.unfuse import Unfuser
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait

# By default ORT rounds the float data of a product with quantised weights to int8. It also merges
# two quantisations in a row into one of another scale.
SESSION_SETTINGS = {
    "session.qdq_matmulnbits_accuracy_level": "1",
    "session.disable_double_qdq_remover": "1",
}

_SATURATES = (
    "on x86 CPUs without VNNI, ORT's products of uint8 data and int8 weights overflow 16 bits; "
    "quantise with reduce_range=True or uint8 weights, or set session.x64quantprecision to 1"
)
_ROUNDS_DATA = (
    "ORT rounds the float data of such a product to int8, "
    "unless session.qdq_matmulnbits_accuracy_level is 1"
)
_COARSE_SOFTMAX = "ORT's kernel rounds 1 / y_scale down to a whole number"


def with_exact_kernels(model: ir.Model) -> ir.Model:
    """Returns the model, or a copy that means the same and avoids ORT's inexact kernels."""
    if not any(_saturates(n) or _is_quantized_softmax(n) for n in model.graph.all_nodes()):
        return model
    model = copy_model(model)
    unfuser = Unfuser(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "QLinearSoftmax" and _is_quantized_softmax(node):
            unfuser.split(node)
    names = Names(model)
    for node in list(model.graph.all_nodes()):
        if _saturates(node):
            shift_to_unsigned(node, names)
        elif _is_quantized_softmax(node):
            _keep_unfused(node, names)
    return model


def likely_cause(node: ir.Node) -> str | None:
    """Says how stock ORT is known to get such a node wrong, for a report of its failure."""
    weights = optional(node, 1) if has_trait(node, Trait.CONTRACTS) else None
    source = weights and weights.producer()
    if source and has_trait(source, Trait.DEQUANTIZES):
        data = operand(node, 0).producer()
        if not has_trait(data, Trait.DEQUANTIZES):
            return None if has_trait(node, Trait.WINDOWED) else _ROUNDS_DATA
        node = source
    if may_saturate(node):
        return _SATURATES
    return _COARSE_SOFTMAX if node.op_type == "QLinearSoftmax" else None


def _saturates(node: ir.Node) -> bool:
    return may_saturate(node) and cpu_saturates()


def _is_quantized_softmax(node: ir.Node) -> bool:
    """ORT's QLinearSoftmax rounds 1 / scale down, so a scale of 1/255 can cost a whole step."""
    if is_standard(node, "Softmax"):
        return any(has_trait(user, Trait.QUANTIZES) for user in node.successors())
    return node.op_type == "QLinearSoftmax" and has_trait(node, Trait.QUANTIZED)


def _keep_unfused(softmax: ir.Node, names: Names) -> None:
    """Puts an Abs behind it, which changes no probability. ORT would remove an Identity."""
    y, name = softmax.outputs[0], names.fresh(f"{softmax.name}/Abs")
    hand_over(y, same := ir.Value())
    y.name = name
    softmax.append(ir.node("Abs", [y], outputs=[same], name=name))
