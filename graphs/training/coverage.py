"""Accounts for every tensor of a model: it trains, or there is a reason why it does not."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from ortgrad.graphs.files.models import initializers
from ortgrad.graphs.ir.editing import is_standard, is_used
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.ir.parameters import constant_reasons
from ortgrad.graphs.ir.weights.contents import is_uniform
from ortgrad.graphs.ir.weights.roles import IN_LOOP, UNKNOWN_ROLE
from ortgrad.graphs.quantization.view import without_rounding
from ortgrad.graphs.training.build.weightless_model import WeightlessModel, Weights
from ortgrad.opset.core.numerics import is_float
from ortgrad.opset.core.shapes import LONGEST_LIST

_QUANTIZED = "quantised weights"
_LARGE = 4096  # Elements. A smaller tensor is not worth a warning.


@dataclasses.dataclass(frozen=True)
class Coverage:
    """Holds the number of elements of each tensor by its name. `untrained` is grouped by reason.

    Running statistics are in neither, and nor are scalars and settings.
    """

    trained: Mapping[str, int]
    untrained: Mapping[str, Mapping[str, int]]

    def __str__(self) -> str:
        total, count = sum(self.trained.values()), len(self.trained)
        line = f"Training {total:,} weights in {count:,} tensor{'s' * (count != 1)}"
        return f"{line}; not trained: {_listed(self.untrained)}." if self.untrained else f"{line}."


def coverage(
    weightless: WeightlessModel, weights: Weights, trained: Collection[str], frozen: Collection[str]
) -> Coverage:
    model = without_rounding(weightless.model(weights))
    sizes = {value.name or "": _size(value) for value in model.graph.initializers.values()}
    untrained: dict[str, dict[str, int]] = {}
    for name in weightless.parameters:
        if name not in trained:
            reason = "frozen" if name in frozen else "not used by the loss"
            untrained.setdefault(reason, {})[name] = sizes[name]
    untrained |= _constants(model, set(weightless.weight_names))
    return Coverage({name: sizes[name] for name in trained}, untrained)


def unsupported_weights(model: ir.Model) -> str:
    """Lists the large tensors that stay as they are only because no rule covers their nodes."""
    large = {
        reason: {name: size for name, size in sizes.items() if size >= _LARGE}
        for reason, sizes in _constants(model, ()).items()
        if reason in (_QUANTIZED, IN_LOOP) or reason.startswith(UNKNOWN_ROLE)
    }
    return _listed({reason: sizes for reason, sizes in large.items() if sizes})


def _constants(model: ir.Model, weights: Collection[str]) -> dict[str, dict[str, int]]:
    reasons = {value: why for value, why in constant_reasons(model).items() if _size(value) > 1}
    literals = [
        node.outputs[0] for node in model.graph.all_nodes() if is_standard(node, "Constant")
    ]
    for value in (*initializers(model), *literals):
        if value.dtype is None or _size(value) <= LONGEST_LIST or not is_used(value):
            continue
        if not is_float(value.dtype.numpy()):
            if (
                value.dtype not in (ir.DataType.BOOL, ir.DataType.STRING)
                and value.dtype.bitwidth <= 8
            ):
                reasons[value] = _QUANTIZED
        elif not value.is_initializer() and not _is_filled(value):
            reasons[value] = "Constant nodes"
    grouped: dict[str, dict[str, int]] = {}
    for value, reason in reasons.items():
        if value.name not in weights:
            grouped.setdefault(reason, {})[value.name or ""] = _size(value)
    return grouped


def _is_filled(value: ir.Value) -> bool:
    """Whether a Constant repeats one number, as an initial state does, and so is no weight."""
    array = fold_value(value)
    return array is not None and is_uniform(array)


def _size(value: ir.Value) -> int:
    shape = value.shape if value.const_value is None else value.const_value.shape
    return math.prod(size for size in shape or () if isinstance(size, int))


def _listed(groups: Mapping[str, Mapping[str, int]]) -> str:
    """Names the largest tensor of each group, and counts the others."""
    parts = []
    for reason, sizes in groups.items():
        more = f" and {len(sizes) - 1:,} more" * (len(sizes) > 1)
        parts.append(f"{max(sizes, key=sizes.__getitem__)!r}{more} ({reason})")
    return ", ".join(parts)
