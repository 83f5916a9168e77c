"""Chooses each parameter's share of the learning rate, so that one rate suits most trained models.

Adam moves every weight by about the learning rate, whatever its size. That is the wrong step in two
common cases, which `lr_scales="auto"` mends:

- A batch norm makes the size of the filters before it arbitrary. Training recipes leave sizes that
  differ tenfold, so such a filter's rate is set in proportion to its size.
- Without batch norm, the changes of a layer's weights add up over its fan-in, and the plain rate
  destroys what the model has learnt. So the rate falls as the layers widen.

A model whose weights are still random has nothing to lose, and keeps the plain rate.
"""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import optional
from ortgrad.graphs.ir.parameters import origin
from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.norms.restored import FILTER_SIZE
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import has_trait, parameter_roles
from ortgrad.opset.core.traits import Trait

# Without batch norm, a layer's share is this over the usual fan-in, within limits. At 1e-3 that
# gives the rates in common use: 4e-4 for a tiny vision transformer, and 1e-4 for one of base size.
_SHARE_TIMES_FAN_IN = 75
LEAST_SHARE, MOST_SHARE = 0.05, 0.4

# The largest singular value of a random matrix lies within a few percent of a known limit. Training
# lifts it far beyond that.
_TRAINED_BEYOND = 1.3
_SMALLEST_SIDE, _LAYERS_TRIED, _ITERATIONS = 16, 7, 12


class FittedScales(dict[str, float]):
    """Holds `lr_scales` that leave the weights which no pattern matches to `automatic_scales`."""


def automatic_scales(held: HeldModel, new_head: Collection[str]) -> dict[str, float]:
    """Returns factors on the learning rate, by parameter. Any other has the factor 1."""
    model, settings = held.weightless.model(held.weights), held.settings
    if not is_trained(model):
        return {}
    layers = {name: node for name, node in _layers(model).items() if name in held.shapes}
    frozen, restored = set(settings.frozen), {norm.weight for norm in settings.restored_norms}
    normalised = [
        name
        for name, layer in layers.items()
        if settings.batch_norm == "batch" and _has_batch_norm(layer, frozen)
    ]
    if 2 * (len(normalised) + len(restored)) < len(layers.keys() - frozen - {*new_head}):
        usual = np.median([_fan_in(node, held.shapes[name]) for name, node in layers.items()])
        share = float(np.clip(_SHARE_TIMES_FAN_IN / usual, LEAST_SHARE, MOST_SHARE))
        return {name: share for name in held.parameters if name not in new_head}
    sizes = {
        name: float(np.sqrt(np.square(held.weights(name), dtype=float).mean()))
        for name in normalised
    }
    return {
        name: size / FILTER_SIZE for name, size in sizes.items() if size and name not in new_head
    }


def is_trained(model: ir.Model) -> bool:
    """Whether the weights of most layers have structure that a random start does not have."""
    tensors = (model.graph.initializers[name].const_value for name in _layers(model))
    usable = [each for each in tensors if each and _shorter_side(each) >= _SMALLEST_SIDE]
    tried = usable[:: len(usable) // _LAYERS_TRIED + 1]
    excesses = [_spectral_excess(tensor_array(each)) for each in tried]
    return bool(tried) and bool(np.median(excesses) > _TRAINED_BEYOND)


def _layers(model: ir.Model) -> dict[str, ir.Node]:
    """Returns the convolutions and matrix products that have a weight, by the weight's name."""
    products = (node for node in model.graph if has_trait(node, Trait.CONTRACTS))
    weights = ((value and origin(value), n) for n in products for value in [optional(n, 1)])
    return {weight.name: node for weight, node in weights if weight and weight.name}


def _fan_in(layer: ir.Node, weight: tuple[int, ...]) -> int:
    """Returns how many products each result of a layer adds up."""
    if has_trait(layer, Trait.WINDOWED) or layer.attributes.get_int("transB"):
        return math.prod(weight[1:])
    return math.prod(weight[:-1])


def _has_batch_norm(layer: ir.Node, frozen: Collection[str]) -> bool:
    """Whether a norm that uses the batch's statistics reads the layer's result."""
    statistics = [
        origin(value)
        for user in layer.successors()
        for port, role in parameter_roles(user).items()
        if role == "variance" and (value := optional(user, port))
    ]
    return any(each and each.name not in frozen for each in statistics)


def _shorter_side(tensor: ir.TensorProtocol) -> int:
    rows = tensor.shape.numpy()[0] if len(tensor.shape) > 1 else 0
    return rows and min(rows, tensor.size // rows)


def _spectral_excess(weight: Array) -> float:
    """Returns the largest singular value, over that of a random matrix with the same deviation.

    The first comes from power iteration, and the second from the law of Marchenko and Pastur.
    """
    matrix = weight.reshape(len(weight), -1).astype(np.float32)
    matrix -= matrix.mean()
    limit = matrix.std() * sum(np.sqrt(matrix.shape))
    if not 0 < limit < np.inf:
        return 0.0
    matrix /= limit
    vector = np.random.default_rng(0).standard_normal(len(matrix), np.float32)
    for _ in range(_ITERATIONS):
        vector = matrix @ (vector @ matrix / np.linalg.norm(vector))
    return float(np.sqrt(np.linalg.norm(vector)))
