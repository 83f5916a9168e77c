"""The user's model without its weights, from which every other graph is made."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.files.models import copy_model, read_model, to_proto
from ortgrad.graphs.ir.editing import is_used
from ortgrad.graphs.ir.parameters import Kind, classify, untie
from ortgrad.graphs.quantization.ranges import range_statistics
from ortgrad.graphs.quantization.simulate import is_quantized, simulate
from ortgrad.graphs.quantization.view import without_rounding
from ortgrad.graphs.quantization.weights import separate_biases
from ortgrad.graphs.quantization.write_back import without_weights
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, Array, type_name

# Gives the contents of a tensor, by its name.
Weights = Callable[[str], Array]


@dataclasses.dataclass(frozen=True)
class WeightlessModel:
    """`graph` is a serialized model, in which the weights have a type and a shape but no data.

    For a quantised file it is the float simulation, and `quantized` is the file's own graph.
    """

    graph: bytes
    parameters: list[str]
    statistics: list[str]
    quantized: bytes | None = None

    @classmethod
    def of(cls, model: ir.Model) -> tuple["WeightlessModel", dict[str, ir.TensorProtocol]]:
        """Also returns the weights. The model is used up."""
        untie(model)
        file = model if is_quantized(model) else None
        if file is not None:
            separate_biases(file)
            model = simulate(copy_model(file), adapts=True)
        kinds = {
            model.graph.initializers[value.name or ""]: kind
            for value, kind in classify(without_rounding(model)).items()
            if kind != Kind.CONSTANT
        } | dict.fromkeys(range_statistics(model), Kind.STATISTIC)
        tensors = {value.name or "": _take_tensor(value) for value in kinds}
        parameters, statistics = (
            [value.name or "" for value, kind in kinds.items() if kind is wanted]
            for wanted in (Kind.PARAMETER, Kind.STATISTIC)
        )
        require(bool(parameters), "the model has no parameter to train")
        quantized = None if file is None else without_weights(file, tensors)
        return cls(to_proto(model).SerializeToString(), parameters, statistics, quantized), tensors

    @property
    def weight_names(self) -> list[str]:
        return [*self.parameters, *self.statistics]

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        tensors = onnx.ModelProto.FromString(self.graph).graph.initializer
        shapes = {tensor.name: tuple(tensor.dims) for tensor in tensors}
        return {name: shapes[name] for name in self.weight_names}

    def model(self, weights: Weights) -> ir.Model:
        """A new model in the file's types. A weight is fetched only when something reads it."""
        model = read_model(self.graph)
        for name in self.weight_names:
            fill(model.graph.initializers[name], weights)
        return model


def fill(value: ir.Value, weights: Weights) -> None:
    name, dtype, shape = value.name, value.dtype, value.shape
    assert name is not None and dtype is not None and shape is not None
    fetch = functools.partial(_tensor, weights, name, dtype)
    value.const_value = ir.LazyTensor(fetch, dtype, shape, name=name)


def make_masters(model: ir.Model, names: Collection[str], weights: Weights) -> None:
    """Hold these initializers in float32. Their users keep their types, and so round them."""
    for name in names:
        value = model.graph.initializers[name]
        value.type = ir.TensorType(FLOAT32)
        fill(value, weights)


def make_inputs(model: ir.Model, names: Collection[str]) -> None:
    """Takes the default from these inputs, and drops those that nothing uses."""
    for name in names:
        value = model.graph.initializers.pop(name)
        value.const_value = None
        if not is_used(value):
            model.graph.inputs.remove(value)


def _tensor(weights: Weights, name: str, dtype: ir.DataType) -> ir.Tensor[Array]:
    return ir.Tensor(np.asarray(weights(name), dtype.numpy()), dtype, name=name)


def _take_tensor(value: ir.Value) -> ir.TensorProtocol:
    tensor = value.const_value
    assert tensor is not None
    usable = tensor.dtype in DATA_TYPES
    require(usable, f"{value.name!r} is {type_name(tensor.dtype)}, which cannot be trained")
    header = onnx.TensorProto(name=value.name, dims=tensor.shape.numpy(), data_type=tensor.dtype)
    value.const_value = ir.TensorProtoTensor(header)
    return tensor
