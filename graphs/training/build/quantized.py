"""Prepares a quantised file for the changes that a trainer may make to its ending."""

import onnx_ir as ir

from ortgrad.graphs.quantization.head import dequantize_head
from ortgrad.graphs.quantization.simulate import is_quantized
from ortgrad.graphs.training.head.api import is_backbone
from ortgrad.graphs.training.head.logits import suits_loss
from ortgrad.graphs.training.head.meaning import choose_output


def open_head(
    model: ir.Model, plain: ir.Model, output: str | None, loss: str | None, *, replaced: bool
) -> None:
    """Makes the last layer a float one if it is to be `replaced`, or given another activation.

    `plain` is the model without its rounding.
    """
    if not is_quantized(model):
        return
    name = choose_output(model, output).name or ""
    if (replaced and not is_backbone(plain, name)) or not suits_loss(plain, name, loss):
        dequantize_head(model, name)
