"""Puts a batch norm back behind a convolution for training, and folds it away again.

    the file:      y = Conv(x, W′) + b′
    in training:   y = (Conv(x, W) - mean) · g + b,   with g = scale / √(variance + ε)
    folding:       W′ = W · g,   b′ = b - mean · g

W and b keep the names of W′ and b′. Without its norm, a network diverges at usual learning rates.
"""  # noqa: RUF002

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import read_model, to_proto
from ortgrad.graphs.ir.editing import hand_over, operand, set_input
from ortgrad.graphs.quantization.view import without_rounding
from ortgrad.graphs.training.build.weightless_model import WeightlessModel, Weights
from ortgrad.graphs.training.norms.folded import (
    bias_of,
    bias_port,
    channel_axis,
    filter_sizes,
    folded_convolutions,
    readers_of,
)
from ortgrad.graphs.training.norms.rounded import convolution_behind_rounding, fold_before_rounding
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.table import attributes_of

# This is near the usual 1e-5. As a power of two, it lets g start at exactly 1.
EPSILON = 2.0**-17
# A norm makes the size of its filters arbitrary, but Adam's step is not in proportion to that size.
# At this root mean square, the usual rate of 1e-3 changes a filter as much as fine-tuning should.
FILTER_SIZE = 0.06


@dataclasses.dataclass(frozen=True)
class RestoredNorm:
    """Names a convolution's filter and bias. `axis` is the filter's axis of output channels."""

    weight: str
    bias: str
    axis: int

    @property
    def scale(self) -> str:
        return f"train/restored/scale/{self.weight}"

    @property
    def mean(self) -> str:
        return f"train/restored/mean/{self.weight}"

    @property
    def variance(self) -> str:
        return f"train/restored/variance/{self.weight}"

    def neutral(self, channels: int) -> dict[str, Array]:
        """Returns the added tensors of a norm that changes nothing, in inference mode."""
        values = {self.scale: 1, self.mean: 0, self.variance: 1 - EPSILON}
        return {name: np.full(channels, value, np.float32) for name, value in values.items()}

    def folded(self, name: str, read: Weights) -> Array:
        """Returns the filter or the bias as the file has it."""
        gain = self._gain(read)
        if name == self.bias:
            return np.asarray(read(name) - read(self.mean) * gain, np.float32)
        return self._scaled(read(name), gain)

    def calibrated(self, read: Weights, mean: Array, variance: Array) -> dict[str, Array]:
        """Returns tensors for the same function, whose statistics are those measured of Conv(x, W).

        A step on such data then computes nearly what the file did.
        """
        gain, sizes = self._gain(read), filter_sizes(read(self.weight), self.axis)
        # A filter that has died out stays as it is, since nothing of its direction is left.
        factor = np.divide(FILTER_SIZE, sizes, np.ones_like(sizes), where=sizes > 1e-12)
        return {
            self.weight: self._scaled(read(self.weight), factor),
            self.bias: read(self.bias) + (mean - read(self.mean)) * gain,
            self.scale: gain * np.sqrt(variance * factor**2 + EPSILON) / factor,
            self.mean: mean * factor,
            self.variance: variance * factor**2,
        }

    def along_filter(self, rank: int) -> list[int]:
        """Returns the shape in which a factor for each channel broadcasts to the filter."""
        return [-1 if axis == self.axis % rank else 1 for axis in range(rank)]

    def _gain(self, read: Weights) -> Array:
        return np.asarray(read(self.scale) / np.sqrt(np.float64(EPSILON) + read(self.variance)))

    def _scaled(self, weight: Array, factors: Array) -> Array:
        return np.asarray(weight * factors.reshape(self.along_filter(weight.ndim)), np.float32)


def choose_norms(
    weightless: WeightlessModel, weights: Weights, fixed: Container[str]
) -> tuple[WeightlessModel, Weights, list[RestoredNorm]]:
    """Returns a norm for each folded convolution, unless one of its parameters is in `fixed`.

    The model and the weights that it returns have a bias for each norm to fold into, because
    exporters leave out one that is zero. The weights also give the norms' own tensors.
    """
    model = without_rounding(weightless.model(weights))
    folded = folded_convolutions(model, set(weightless.parameters))
    names, norms, added, biases = Names(model), [], dict[str, Array](), dict[str, str]()
    for node in folded:
        weight, bias, axis = operand(node, 1), bias_of(node), channel_axis(node)
        assert weight.name is not None and weight.shape is not None
        if weight.name in fixed or (bias and bias.name in fixed):
            continue
        if bias is None and weightless.quantized is not None:
            continue  # The file's own nodes have no place for a new one.
        channels = weight.shape.numpy()[axis]
        bias_name = (bias and bias.name) or names.fresh(f"{weight.name}_bias")
        if bias is None:
            biases[weight.name], added[bias_name] = bias_name, np.zeros(channels, np.float32)
        norms.append(RestoredNorm(weight.name, bias_name, axis))
        added |= norms[-1].neutral(channels)
    if biases:
        weightless = _with_biases(weightless, biases, added)
    return weightless, lambda name: added[name] if name in added else weights(name), norms


def _with_biases(
    weightless: WeightlessModel, biases: Mapping[str, str], zeros: Mapping[str, Array]
) -> WeightlessModel:
    """Gives the convolutions of these filters a bias of that name."""
    model = read_model(weightless.graph)
    for weight_name, name in biases.items():
        weight = model.graph.initializers[weight_name]
        assert weight.dtype is not None
        bias = ir.val(name, const_value=ir.tensor(zeros[name].astype(weight.dtype.numpy())))
        model.graph.register_initializer(bias)
        (node,) = readers_of(weight)
        set_input(node, bias_port(node), bias)
    graph, parameters = to_proto(model).SerializeToString(), [*weightless.parameters]
    return dataclasses.replace(weightless, graph=graph, parameters=[*parameters, *biases.values()])


def insert_norms(model: ir.Model, norms: Iterable[RestoredNorm]) -> None:
    """Adds the norms to a mapped model, in inference mode. `make_masters` gives them contents."""
    graph, names, is_sorted = model.graph, Names(model), True
    for norm in norms:
        weight, bias = graph.initializers[norm.weight], graph.initializers[norm.bias]
        rounded = convolution_behind_rounding(weight)
        convolution = rounded or bias.consumers()[0]
        assert bias.shape is not None
        neutral = norm.neutral(bias.shape.numpy()[0])
        scale, mean, variance = (ir.val(k, const_value=ir.tensor(v)) for k, v in neutral.items())
        for value in (scale, mean, variance):
            graph.register_initializer(value)
        bias.type, bias.const_value = ir.TensorType(FLOAT32), ir.tensor(neutral[norm.mean])

        x, y = convolution.outputs[0], ir.Value()
        hand_over(x, y)
        x.name = names.fresh(f"train/restored/input/{norm.weight}")
        attributes = {"epsilon": EPSILON, "training_mode": 0}
        attributes["channels_last"] = attributes_of(convolution).get("channels_last", 0)
        node = ir.Node(
            BATCH_NORM_MIXED.domain,
            BATCH_NORM_MIXED.name,
            [x, scale, bias, mean, variance],
            BATCH_NORM_MIXED.make_attributes(attributes),
            outputs=[y],
            name=names.fresh(f"train/restored/{convolution.name}"),
        )
        convolution.append(node)
        if rounded is None:
            convolution.resize_inputs(bias_port(convolution))
        else:
            op, rank = Builder(node, names), len(weight.shape or ())
            fold_before_rounding(op, convolution, weight, norm.along_filter(rank), node)
            is_sorted = False
    if not is_sorted:
        graph.sort()


def folding(norms: Iterable[RestoredNorm], read: Weights) -> Weights:
    """Returns the weights as the file has them, given those of training."""
    folds: dict[str, Callable[[], Array]] = {
        name: functools.partial(norm.folded, name, read)
        for norm in norms
        for name in (norm.weight, norm.bias)
    }
    return lambda name: folds[name]() if name in folds else read(name)
