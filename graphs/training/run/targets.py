"""What a loss expects of its targets, and the checks that keep a mismatch from broadcasting."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortgrad.graphs.runtime.arrays import is_cupy
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array, is_float
from ortgrad.opset.core.shapes import Shape, show

SUM_TOLERANCE = 2.0**-6  # Probabilities that were stored in bf16 add up to 1 no more closely.


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """A size in `shape` is a number, a name, or None. `shape` is None if the rank is unknown."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None


@dataclasses.dataclass(frozen=True)
class Labels:
    classes: int
    ignored: int
    axis: int
    weights: Sequence[float] | None = None


@dataclasses.dataclass(frozen=True)
class Contract:
    """Sizes that share a name, in any of the shapes, must be equal."""

    outputs: Mapping[str, Shape | None]  # By the names of the model's outputs.
    targets: tuple[TensorInfo, ...]
    labels: Labels | None = None
    threshold: float | None = None  # For targets from 0 to 1: an output above it stands for 1.
    by_element: bool = False  # Whether the loss is a mean over the target's elements.

    def checked(self, target: Any) -> dict[str, Array]:
        """The targets by name, in the loss's types."""
        names = [info.name for info in self.targets]
        if not isinstance(target, Mapping):
            target = {} if target is None else {names[0] if len(names) == 1 else None: target}
        wanted = (
            "a target" if len(names) == 1 else f"a mapping of {names}" if names else "no target"
        )
        require(set(target) == set(names), f"the loss takes {wanted}")
        arrays = {info.name: self._converted(info, target[info.name]) for info in self.targets}
        self.check_shapes(arrays, {})
        return arrays

    def check_shapes(self, targets: Mapping[str, Array], outputs: Mapping[str, Shape]) -> None:
        sizes: dict[str, Any] = {}
        for name, shape in outputs.items():
            _match(f"output {name!r}", shape, self.outputs[name], sizes)
        for info in self.targets:
            (wanted,) = self.outputs.values() if self.is_soft(targets) else [info.shape]
            _match(_subject(info), targets[info.name].shape, wanted, sizes)

    def is_soft(self, targets: Mapping[str, Array]) -> bool:
        """Whether checked targets hold each class's probability, in place of labels."""
        return self.labels is not None and targets["target"].dtype == np.float32

    def count(self, targets: Mapping[str, Array], examples: int) -> float:
        """Returns what the loss divides its sum by, which is a batch's weight beside others."""
        if self.labels is None:
            return targets["target"].size if self.by_element else examples
        target, labels = targets["target"], self.labels
        if self.is_soft(targets):
            return float(target.any(labels.axis).sum())
        counted = target[target != labels.ignored]
        weights = labels.weights
        return counted.size if weights is None else float(np.take(weights, counted).sum())

    def decide(self, output: Array) -> Array:
        """The target that the output comes closest to."""
        if self.labels is not None:
            return np.asarray(output.argmax(self.labels.axis))
        return output if self.threshold is None else np.asarray(output > self.threshold)

    def _converted(self, info: TensorInfo, given: Any) -> Array:
        kind = "real numbers" if is_float(info.dtype) else "integers"
        array = real_array(_subject(info), given, kind)
        if self.labels is not None and _has_a_class_axis(array, info, self.labels):
            return _checked_probabilities(array.astype(np.float32, copy=False), self.labels)
        usable = is_float(info.dtype) or not is_float(array.dtype)
        require(usable, f"{_subject(info)} must hold {kind}, not {array.dtype.name}")
        if self.labels is not None:
            _check_labels(array, self.labels)
        if self.threshold is not None and array.size:
            least, most = array.min(), array.max()
            outside = least < 0 or most > 1
            require(not outside, f"the target must lie in [0, 1], but spans [{least}, {most}]")
        return array.astype(info.dtype, copy=False)


def real_array(subject: str, given: Any, wanted: str = "real numbers") -> Array:
    """Returns what the user gave as a NumPy array of booleans, integers or floats."""
    try:
        array = np.asarray(given.get() if is_cupy(given) else given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject} is not an array: {error}") from error
    is_real = array.dtype.kind in "biu" or is_float(array.dtype)
    require(is_real, f"{subject} must hold {wanted}, not {array.dtype.name}")
    return array


def _subject(info: TensorInfo) -> str:
    return "the target" if info.name == "target" else f"target {info.name!r}"


def _has_a_class_axis(array: Array, info: TensorInfo, labels: Labels) -> bool:
    has_rank = array.ndim == len(info.shape or ()) + 1
    return has_rank and array.shape[labels.axis] == labels.classes


def _checked_probabilities(array: Array, labels: Labels) -> Array:
    """Soft labels add up to 1. Where all of them are 0, the position is ignored."""
    sums = array.sum(labels.axis)
    valid = ((np.abs(sums - 1) <= SUM_TOLERANCE) | (sums == 0)) & (array >= 0).all(labels.axis)
    if not valid.all():
        rule = f"soft labels must not be negative, and must add up to 1 along axis {labels.axis}"
        raise InputError(f"{rule}, but some add up to {sums[~valid][0]:g}")
    return array


def _check_labels(array: Array, labels: Labels) -> None:
    if array.size == 0 or (array.min() >= 0 and array.max() < labels.classes):
        return
    wrong = array[((array < 0) | (array >= labels.classes)) & (array != labels.ignored)]
    if wrong.size:
        known = f"the model's classes are 0 to {labels.classes - 1}"
        raise InputError(
            f"label {wrong[0]} is out of range: {known}, and {labels.ignored} is ignored"
        )


def _match(subject: str, given: Shape, declared: Shape | None, sizes: dict[str, Any]) -> None:
    if declared is None:
        return
    if len(given) == len(declared):
        for dim, size in zip(declared, given, strict=True):
            if isinstance(dim, str):
                sizes.setdefault(dim, size)
    wanted = [sizes.get(dim) if isinstance(dim, str) else dim for dim in declared]
    if len(given) != len(wanted) or any(
        a not in (None, b) for a, b in zip(wanted, given, strict=True)
    ):
        raise InputError(f"{subject} must have shape {show(wanted)}, not {show(given)}")
