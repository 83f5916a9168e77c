"""A loss that the user wrote as an ONNX model, joined to the end of the model being trained."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import fed_inputs
from ortgrad.graphs.training.build.losses import Objective, target_input
from ortgrad.graphs.training.build.writer import StepWriter
from ortgrad.graphs.training.run.targets import Contract, TensorInfo
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32
from ortgrad.opset.core.shapes import shape_of


class CustomLoss:
    """Inputs that are named after outputs of the model receive them, and the rest are targets.

    If no name matches, the first input receives the output `default`. The loss is the mean of the
    first output. `loss` must be at the model's opset, and is used up.
    """

    def __init__(self, loss: ir.Model, outputs: Mapping[str, ir.Value], default: str) -> None:
        self._loss = loss
        inputs = fed_inputs(loss.graph)
        require(bool(inputs and loss.graph.outputs), "the loss needs an input and an output")
        for value in (*inputs, loss.graph.outputs[0]):
            typed = isinstance(value.type, ir.TensorType)
            require(typed, f"the loss's {value.name!r} must be a tensor of a declared type")
        named = {value.name or "": value for value in inputs if value.name in outputs}
        self._ports = named or {default: inputs[0]}
        self._targets = [value for value in inputs if value not in self._ports.values()]
        self.predictions = {name: outputs[name] for name in self._ports}

    def write(self, writer: StepWriter, op: Builder, scale: ir.Value | float) -> Objective:
        infos = tuple(map(describe_tensor, self._targets))
        contract = Contract({name: shape_of(port) for name, port in self._ports.items()}, infos)
        arguments = {
            port: op.cast(self.predictions[name], port.dtype or FLOAT32)
            for name, port in self._ports.items()
        }
        for value, info in zip(self._targets, infos, strict=True):
            # The loss's names for its sizes mean nothing in the model.
            shape = info.shape and [size if isinstance(size, int) else None for size in info.shape]
            arguments[value] = writer.add_input(
                target_input(info.name), shape, value.dtype or FLOAT32
            )

        result = self._move_into(writer, op, arguments)
        require(result.dtype in DATA_TYPES, f"the loss must be float32, not {result.dtype}")
        loss = op("ReduceMean", op.cast(result), keepdims=0)
        seed = op.value(scale)
        for value in (loss, seed):
            value.type, value.shape = ir.TensorType(FLOAT32), ir.Shape([])
        return Objective(loss, {loss: seed}, contract)

    def _move_into(
        self, writer: StepWriter, op: Builder, arguments: Mapping[ir.Value, ir.Value]
    ) -> ir.Value:
        """Returns the loss's first output."""
        graph, names = self._loss.graph, writer.names
        result = graph.outputs[0]
        graph.outputs.clear()
        graph.inputs.clear()
        for port, argument in arguments.items():
            port.replace_all_uses_with(argument)
        for value in list(graph.initializers.values()):
            graph.initializers.pop(value.name or "")
            value.name = names.fresh(f"train/loss/{value.name}")
            writer.model.graph.register_initializer(value)
        for node in graph.all_nodes():
            node.name = names.fresh(f"train/loss/{node.name}")
            for value in node.outputs:
                value.name, value.shape = (
                    value.name and names.fresh(f"train/loss/{value.name}"),
                    None,
                )
        nodes, place = list(graph), op("Identity", arguments.get(result, result))
        graph.remove(nodes)
        op.nodes[-1].prepend(nodes)
        for domain, version in self._loss.opset_imports.items():
            writer.model.opset_imports.setdefault(domain, version)
        place.type = result.type
        return place


def describe_tensor(value: ir.Value) -> TensorInfo:
    if not isinstance(value.type, ir.TensorType):
        raise InputError(f"{value.name!r} must be a tensor of a known type")
    return TensorInfo(value.name or "", np.dtype(value.type.dtype.numpy()), shape_of(value))
