"""Finds the tensors that stand where a parameter could, but that the model's author had fixed.

A file does not record which tensors were trained. Their place, their contents and their names
tell it, and whatever gives no such sign trains.
"""

import re

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import is_standard, operands, reachable
from ortgrad.graphs.ir.weights import contents
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import has_trait, parameter_roles, record_of
from ortgrad.opset.core.traits import Trait

NORMALIZATION = "normalisation"
DECODING = "anchors, strides and grids"
MASK = "masks"
SINUSOID = "sinusoid tables"
FILTER = "fixed filters"
MADE_UP = "norms without parameters"

_AFFINE = Trait.CASTS | Trait.REARRANGES | Trait.SCALES | Trait.CORRECTLY_ROUNDED
_FOLDED_CONSTANT = re.compile(r"val_\d+")  # What PyTorch's dynamo exporter names them.
# These are the last words in the names that authors give to their buffers.
_NAMED = {
    reason: re.compile(rf"(?:^|[._/])(?:{words})(?:[._]?\d+)?$", re.IGNORECASE)
    for reason, words in {
        NORMALIZATION: "(?<!log_)(?:mean|std|stddev|running_var|variances?)",
        DECODING: "anchors?|anchor_points|strides?|grids?|priors?|coords|coords_table",
        MASK: "mask",
        SINUSOID: "inv_freq|freqs|cos|sin|cos_cached|sin_cached|rope|forward_basis|inverse_basis",
        FILTER: "window|mel_basis|mel_filters|mel_scale.fb|melW.weight|melW",
    }.items()
}


class FixedTensors:
    """Judges the initializers of one graph. `data` are the values that depend on its inputs."""

    def __init__(self, nodes: list[ir.Node], data: set[ir.Value]) -> None:
        self._data = data
        layers = [node for node in nodes if self._is_layer(node)]
        learners = [*layers, *filter(self._normalises, nodes)]
        self._after_layer = reachable(
            (value for node in learners for value in node.outputs),
            lambda value: (
                each for node in value.consumers() for each in node.outputs if each in data
            ),
        )
        self._before_layer = reachable(
            (value for node in layers for value in self._sources(node)),
            lambda value: self._sources(node) if (node := value.producer()) else (),
        )

    def reason(self, initializer: ir.Value, node: ir.Node, index: int, role: str) -> str:
        """Says why a tensor that reaches this input in this role is fixed. It is empty if not."""
        assert initializer.const_value is not None
        name, array = initializer.name or "", tensor_array(initializer.const_value)
        is_folded = _FOLDED_CONSTANT.fullmatch(name) is not None
        if has_trait(node, Trait.NORMALIZES):
            # ONNX demands a scale and a bias even of a layer that has none, so exporters add them.
            return MADE_UP if is_folded and contents.is_uniform(array) else ""
        if role == "state":  # Exporters spell out the zeros with which a recurrent layer starts.
            return "" if array.astype(np.float32).any() else "initial states"
        named = next((why for why, words in _NAMED.items() if words.search(name)), "")
        # A layer that predicts a mean may have a weight that is named after it.
        if named and not (named == NORMALIZATION and index in parameter_roles(node)):
            return named
        if role == "weight":
            return self._of_weight(array, node)
        if index in parameter_roles(node):
            return ""
        if contents.is_sinusoid(array):  # A ramp is a sine of frequency 0.
            return DECODING if contents.is_grid(array) else SINUSOID
        if is_folded and contents.varying_axes(array) > 1 and contents.is_uniform(array):
            return MASK  # It hides nothing.
        if index == 0 and self._is_layer(node):
            return ""  # An embedding is large, and a quantised one repeats evenly spaced values.
        return self._of_operand(array, node)

    def _of_weight(self, array: Array, node: ir.Node) -> str:
        if contents.is_ramp(array) and self._follows_squashing(node):
            return DECODING
        if has_trait(node, Trait.WINDOWED) and array.ndim > 2:
            if contents.is_classic_filter(array):
                return FILTER
            if contents.scales_colours(array):
                return NORMALIZATION
        is_basis = array.size >= 256 and contents.is_sinusoid(array)
        return SINUSOID if is_basis or contents.is_geometric(array) else ""

    def _of_operand(self, array: Array, node: ir.Node) -> str:
        """Judges what is added to, multiplied with or joined to the data."""
        is_vector = contents.varying_axes(array) <= 1
        is_bias = is_standard(node, "Add") and has_trait(self._last_step(node), Trait.CONTRACTS)
        # A layer's bias may start as zeros and ones, as a forget gate's does.
        if contents.is_mask(array) and not (is_bias and is_vector and array.min() == 0):
            return MASK
        if is_bias and is_vector:
            return ""
        if contents.is_grid(array):
            return DECODING
        if contents.is_geometric(array) or contents.repeats_sines(array):
            return SINUSOID
        if not has_trait(node, Trait.ELEMENTWISE):
            return ""
        is_first = node.outputs[0] not in self._after_layer
        is_last = node.outputs[0] not in self._before_layer
        if is_first and not is_last and is_vector:
            return NORMALIZATION
        if is_last and not is_first:
            # Behind the last layer, only a scale or a shift for each channel is learnt.
            by_position = not is_vector and not is_bias and not self._follows_norm(node)
            # TensorFlow crops the result of a transposed convolution before it adds the bias.
            shifts = is_standard(node, "Add") and has_trait(self._last_step(node), Trait.MOVES_DATA)
            decodes = self._follows_squashing(node) or (self._follows_cut(node) and not shifts)
            if by_position or decodes or contents.is_round(array):
                return DECODING
        return ""

    def _sources(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in operands(node) if value in self._data]

    def _last_step(
        self, node: ir.Node, skipped: Trait = Trait.CASTS | Trait.REARRANGES
    ) -> ir.Node | None:
        """Returns the node that computed this one's data, behind any with the skipped traits."""
        step = next((value.producer() for value in self._sources(node)), None)
        while (
            step is not None
            and has_trait(step, skipped)
            and len(sources := self._sources(step)) == 1
        ):
            step = sources[0].producer()
        return step

    def _behind_affine(self, node: ir.Node) -> ir.Node | None:
        return self._last_step(node, _AFFINE | Trait.MOVES_DATA)

    def _follows_squashing(self, node: ir.Node) -> bool:
        """Whether the data come from a sigmoid, a softmax, an Exp or a power, as boxes do."""
        step = self._behind_affine(node)
        if step is None:
            return False
        is_power = has_trait(step, Trait.ELEMENTWISE) and has_trait(step, Trait.STAYS_WIDE)
        return is_power or record_of(step).loss is not None

    def _follows_cut(self, node: ir.Node) -> bool:
        """Whether the data are a part of a layer's result, such as one coordinate of the boxes."""
        step = self._last_step(node, _AFFINE)
        return step is not None and has_trait(step, Trait.MOVES_DATA) and record_of(step).data == 1

    def _follows_norm(self, node: ir.Node) -> bool:
        return (step := self._behind_affine(node)) is not None and self._normalises(step)

    def _normalises(self, node: ir.Node) -> bool:
        """Whether a node is a normalisation, or the last step of one that is spelt out."""
        divides = has_trait(node, Trait.SCALES) and len(self._sources(node)) == 2
        return divides or (has_trait(node, Trait.NORMALIZES) and node.outputs[0] in self._data)

    def _is_layer(self, node: ir.Node) -> bool:
        if not self._sources(node):
            return False
        if has_trait(node, Trait.MOVES_DATA) and record_of(node).data == 1:
            return node.inputs[0] not in self._data  # It looks up an embedding.
        return "weight" in parameter_roles(node).values()
