"""Notices that an exporter folded batch norm into the convolutions."""

import re

import onnx_ir as ir

from ortgrad.opset.conv.operators import CONV_FPROP
from ortgrad.opset.core.table import has_trait, operator_of
from ortgrad.opset.core.traits import Trait

# What PyTorch's two exporters, ORT's optimizer and tf2onnx call a folded weight or its result.
_FOLDED_WEIGHT = re.compile(r"onnx::Conv_\d+|.*ConvBnFusion.*|.*fused_bn.*")
_FOLDED_OUTPUT = re.compile(r"getitem(_\d+)?")
# Hardly any network this deep is designed without normalisation.
_DEEP = 20

ADVICE = (
    "batch norm seems to be folded into the convolutions, and such a model diverges at usual "
    "learning rates. Export it in training mode without optimisation, or use a far lower rate"
)


def has_folded_batch_norm(model: ir.Model) -> bool:
    convolutions = [node for node in model.graph if _is_convolution(node)]
    bare = [node for node in convolutions if not _is_normalised(node)]
    no_norms = not any(has_trait(node, Trait.NORMALIZES) for node in model.graph)
    return any(map(_has_folded_names, bare)) or (no_norms and len(bare) >= _DEEP)


def _is_convolution(node: ir.Node) -> bool:
    return node.op_type == "Conv" or operator_of(node) is CONV_FPROP


def _is_normalised(convolution: ir.Node) -> bool:
    return any(has_trait(user, Trait.NORMALIZES) for user in convolution.successors())


def _has_folded_names(convolution: ir.Node) -> bool:
    if _FOLDED_OUTPUT.fullmatch(convolution.outputs[0].name or ""):
        return True
    weights = [value for value in convolution.inputs[1:] if value is not None]
    # Under autocast the older exporter names every cast weight so, but those are not float32.
    cast = any(value.dtype != ir.DataType.FLOAT for value in weights) and any(
        node.op_type == "Cast" for node in convolution.graph or ()
    )
    return (
        not cast
        and len(weights) == 2
        and all(_FOLDED_WEIGHT.fullmatch(value.name or "") for value in weights)
    )
