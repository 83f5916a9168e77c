"""Runs a model for inference, with inputs and outputs by name."""

from collections.abc import Mapping

import onnx_ir as ir

from ortgrad.graphs.files.models import to_proto
from ortgrad.graphs.ir.editing import fed_inputs
from ortgrad.graphs.runtime.session import InferenceSession
from ortgrad.graphs.training.build.custom_loss import describe_tensor
from ortgrad.graphs.training.build.export import switch_to_inference
from ortgrad.opset.core.numerics import Array


class Network:
    """Holds a session on a loaded model, which it may change.

    A file that was exported in training mode runs with its running statistics and no dropout.
    """

    def __init__(self, model: ir.Model, device: str, threads: int | None) -> None:
        switch_to_inference(model)
        self.inputs = [describe_tensor(value) for value in fed_inputs(model.graph)]
        self._outputs = [value.name or "" for value in model.graph.outputs]
        self._session = InferenceSession(to_proto(model), device=device, threads=threads)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
