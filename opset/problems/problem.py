"""One instance of an operator, and seeded inputs for it."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.operator import Attributes, Operator
from ortgrad.opset.core.shapes import ValueInfo

# `grid` is normal data in sixteenths. Every type holds it, and its sums are exact in any order.
DATA_KINDS = ("grid", "normal", "ones")
_GRID_STEPS = 16


@dataclasses.dataclass(frozen=True)
class Problem:
    """An operator, its attributes and an input for each port. Only sizes and scales have values."""

    operator: Operator
    attributes: Attributes
    inputs: tuple[ValueInfo | None, ...]
    data: str = DATA_KINDS[0]

    def elements(self) -> int:
        """Counts the elements of all its inputs and outputs."""
        tensors = (*self.inputs, *self.operator.infer(self.attributes, self.inputs))
        return sum(math.prod(sizes_of(known)) for known in tensors if known is not None)

    def make_inputs(self, seed: int = 0) -> list[Array | None]:
        """Draws an array for each port. The same seed gives the same arrays."""
        random = np.random.default_rng(seed)
        arrays: dict[str, Array] = {}
        for port, known in zip(self.operator.inputs, self.inputs, strict=True):
            if known is not None:
                assert known.dtype is not None
                values = known.values or self._draw(random, port.name, known, arrays)
                arrays[port.name] = np.asarray(values, known.dtype.numpy())
        return [arrays.get(port.name) for port in self.operator.inputs]

    def _draw(
        self, random: np.random.Generator, port: str, known: ValueInfo, earlier: Mapping[str, Array]
    ) -> Array:
        shape = sizes_of(known)
        if self.data == "ones":
            return np.ones(shape, np.float32)
        if port.startswith("saved_") and self.attributes.get("training_mode") and earlier["X"].size:
            return self._saved_statistic(port, widen(earlier["X"]))
        values: Array = random.standard_normal(shape, np.float32)
        if self.data == "grid":
            values = np.round(values * _GRID_STEPS) / _GRID_STEPS
        return np.abs(values) + 0.5 if port in ("var", "saved_inv_std") else values

    def _saved_statistic(self, port: str, x: Array) -> Array:
        """Returns what the forward pass would have saved, so that the result is a true gradient."""
        x = np.moveaxis(x, -1 if self.attributes.get("channels_last") else 1, -1)
        columns = x.reshape(math.prod(x.shape[:-1]), -1)
        saved: Array = columns.mean(0) if port == "saved_mean" else (columns.var(0) + 1e-5) ** -0.5
        return saved


def sizes_of(known: ValueInfo) -> tuple[int, ...]:
    """Returns a shape as integers. That drops nothing, as a problem's shapes are fully known."""
    return tuple(size for size in known.shape or () if isinstance(size, int))
