"""Finds the layers that give an output its classes, or that the output holds only features."""

import dataclasses
import re
from typing import NamedTuple

import onnx_ir as ir

from ortgrad.graphs.ir.editing import is_standard, operand, operands
from ortgrad.graphs.ir.parameters import origin
from ortgrad.graphs.training.head.activation import probabilities_in
from ortgrad.graphs.training.head.axes import Axes, Layer
from ortgrad.graphs.training.head.meaning import class_axis
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.table import attributes_of, describe, has_trait, parameter_roles, record_of
from ortgrad.opset.core.traits import Trait

_FEATURES = re.compile(r"hidden|embed|feat|pooler|pooled|latent|descriptor", re.IGNORECASE)
_PROJECTION = re.compile(r"projection|projector|pooler|(visual|text)\.proj$", re.IGNORECASE)
_IMAGENET_CLASSES = 1000
_FEWEST_FEATURES = 128
_LINEAR = Trait.CASTS | Trait.MOVES_DATA | Trait.SUMS | Trait.CORRECTLY_ROUNDED


@dataclasses.dataclass(frozen=True)
class Head:
    """The last layers of all an output's branches, which give `width` classes.

    `places` has the axis that holds the classes, for each value from the layers to the output.
    That axis may hold more, as a detector's holds the classes of several anchors.
    """

    width: int
    layers: list[Layer]
    places: dict[ir.Value, int]


def find_head(axes: Axes, output: ir.Value, *, classifies: bool = True) -> Head | None:
    """Returns None if the output holds a backbone's features, which needs one of these reasons.

    A name says so, or it is a residual stream, or an activation follows each of its last layers.
    A regression may end in an activation of its own, so it must say that it does not `classify`.
    Raises InputError for a head whose width cannot change.
    """
    found = probabilities_in(axes, output)
    axis = class_axis(axes, output, found)
    width = axes.width(output, axis)
    trace = _Trace(axes, output, None if width is None else axis)
    if found is None and _holds_features(output, trace, width, classifies):
        return None
    if width is None:
        raise InputError(f"output {output.name!r} has no axis with a fixed number of classes")
    if trace.obstacle is not None:
        raise InputError(f"{describe(trace.obstacle)} depends on the number of classes")
    if not trace.layers or trace.is_residual():
        raise InputError(f"no layer gives {output.name!r} alone")
    return Head(width, list(trace.layers.values()), trace.places)


def is_depthwise(axes: Axes, layer: Layer) -> bool:
    """Whether a convolution has one filter for each channel, as a learnt upsampling does."""
    groups = attributes_of(layer.node).get("group", 1)
    return bool(groups > 1 and axes.shape(operand(layer.node, layer.index))[:2] == (groups, 1))


def _holds_features(output: ir.Value, trace: "_Trace", width: int | None, classifies: bool) -> bool:
    name = output.name or ""
    if (_FEATURES.search(name) and "logit" not in name.lower()) or trace.is_residual():
        return True
    # An exporter that transposes a weight loses its name, but may keep it in the node's.
    weights = (origin(operand(each.node, each.index)) for each in trace.layers.values())
    names = [node.name or "" for node in trace.layers]
    names += [weight.name or "" for weight in weights if weight is not None]
    is_classifier = any("classifier" in each for each in names)
    if trace.has_bare_layer:
        return not is_classifier and "logit" not in name and any(map(_PROJECTION.search, names))
    convolutions = [node for node in trace.layers if has_trait(node, Trait.WINDOWED)]
    if len(convolutions) == 1 and (is_classifier or width == _IMAGENET_CLASSES):
        return False  # SqueezeNet's head ends in a Relu and a mean.
    pooled = bool(convolutions) and len(output.shape or ()) == 2
    return classifies or pooled or not trace.layers or (width or 0) >= _FEWEST_FEATURES


class _Path(NamedTuple):
    """Tells what lies between a value and the output."""

    activated: bool = False
    summed: bool = False


class _Trace:
    """Walks back from an output to the nearest layers, along the class axis as far as it can."""

    def __init__(self, axes: Axes, output: ir.Value, axis: int | None) -> None:
        self.layers: dict[ir.Node, Layer] = {}
        self.places: dict[ir.Value, int] = {}
        self.obstacle: ir.Node | None = None
        self.has_bare_layer = False  # Whether some layer reaches the output without an activation.
        self._axes, self._reaches_input = axes, False
        self._summands: set[ir.Value] = set()
        self._pending, seen = [(output, axis, _Path())], set[object]()
        while self._pending:
            if (state := self._pending.pop()) not in seen:
                seen.add(state)
                self._visit(*state)

    def is_residual(self) -> bool:
        """Whether the output sums what later layers have also read, as a residual stream does."""
        sources = [value for node in self.layers for value in self._axes.data_inputs(node)]
        earlier = self._axes.ancestors(*sources)
        return self._reaches_input or not earlier.isdisjoint(self._summands)

    def _visit(self, value: ir.Value, axis: int | None, path: _Path) -> None:
        axes, node = self._axes, value.producer()
        if node is None:
            self._reaches_input |= axis is not None and axes.width(value, axis) != 1
            return
        if axis is not None:
            self.places[value] = axis
        layer, sources = axes.layer(node), axes.data_inputs(node)
        sums = len(sources) > 1 and (layer is not None or has_trait(node, Trait.ELEMENTWISE))
        path = _Path(path.activated or self._is_activation(node), path.summed or sums)
        if layer is not None and not is_depthwise(axes, layer):
            self.layers[node] = layer
            self._summands.update(node.outputs if path.summed else ())
            self.has_bare_layer |= not path.activated
            if axis != layer.axis or attributes_of(node).get("group", 1) > 1:
                self.obstacle = self.obstacle or node
            # One of ORT's fused convolutions may add a residual.
            sources = [each for each in node.inputs[2:] if each in sources and each is not None]
            self._pending += [(source, axis, path) for source in sources]
            return
        if layer is None and "weight" in parameter_roles(node).values():
            self.obstacle = self.obstacle or node  # A recurrent layer, or attention.
            self.has_bare_layer |= not path.activated and has_trait(node, Trait.CONTRACTS)
            return
        if has_trait(node, Trait.MOVES_DATA) and not sources:
            self._reaches_input = True  # It looks up an embedding.
            return
        places = [None if axis is None else axes.before(node, each, axis) for each in sources]
        if axis is None or any(place is not None for place in places):
            # What is broadcast along the classes, as a mask or a softmax's sum, does not give them.
            pairs = zip(sources, places, strict=True)
            self._pending += [(a, b, path) for a, b in pairs if axis is None or b is not None]
        elif not has_trait(node, Trait.GENERATES):
            self.obstacle = self.obstacle or node
            self._pending += [(source, None, path) for source in sources]

    def _is_activation(self, node: ir.Node) -> bool:
        """A final sigmoid does not count, since it is what a head ends in."""
        if has_trait(node, Trait.NORMALIZES):
            return not parameter_roles(node)  # Embeddings are scaled to a length of 1.
        if has_trait(node, Trait.SCALES):  # A gate is one, as in SiLU, but a mask is not.
            sources = self._axes.data_inputs(node)
            centred = bool(sources) and is_standard(sources[0].producer(), "Sub")  # A layer norm.
            return len(sources) == 2 and not centred and all(map(self._follows_layer, sources))
        if "activation" in node.attributes:
            return bool(attributes_of(node)["activation"] != "Sigmoid")
        # A node that joins several tensors or applies a condition merges branches, or masks.
        masks = any(each.dtype == ir.DataType.BOOL for each in operands(node))
        linear = masks or len(self._axes.data_inputs(node)) > 1 or has_trait(node, _LINEAR)
        return has_trait(node, Trait.ELEMENTWISE) and not linear and not record_of(node).loss

    def _follows_layer(self, value: ir.Value) -> bool:
        nodes = (each.producer() for each in self._axes.ancestors(value))
        return any(node is not None and parameter_roles(node) for node in nodes)
