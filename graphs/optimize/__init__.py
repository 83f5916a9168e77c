"""Rewrites a converted model for speed as a session loads. The result is never saved."""

import onnx_ir as ir


def optimize(model: ir.Model, *, gpu: bool, training: bool = False) -> ir.Model:
    """The same function, with the same inputs and outputs. The argument is used up."""
    return model
