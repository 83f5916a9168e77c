"""Models where the backend under test rounds to bf16 or fp16."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import NARROW_TYPES, Array, rounding_error, widen
from ortgrad.opset.core.operator import Port, Role
from ortgrad.opset.core.table import has_trait, operator_of, parameter_roles
from ortgrad.opset.core.traits import Trait
from ortgrad.tools.validate.replay.estimate import Estimate
from ortgrad.tools.validate.replay.rewrites import Rewrites, is_frozen_norm

_FLOAT32 = np.dtype(np.float32)

Inputs = Sequence[Estimate | None]


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Describes the roundings that a backend may make.

    Our own runs round exactly where the graph's types say. Another runtime may also round any
    tensor to `narrow`, without showing it.
    """

    narrow: np.dtype[Any] | None = None
    follows_types: bool = True  # False if a precision has overruled the types in the file.
    own: bool = False
    rewrites: Rewrites = dataclasses.field(default_factory=Rewrites)  # What our passes recorded.

    def readings(self, node: ir.Node, inputs: Inputs) -> Iterator[Inputs]:
        """Yields each version of the inputs that the node may have computed with.

        The versions differ in which inputs were rounded. A single one must explain all of the
        outputs.
        """
        if any(item and item.error is not None for item in inputs):
            yield self.uncertain(node, inputs)
        elif self.narrow is None:
            yield self._as_typed(node, inputs)
        else:
            yield from self._exact_readings(node, inputs, self.narrow)

    def uncertain(self, node: ir.Node, inputs: Inputs) -> Inputs:
        """Returns the inputs of a node inside a span, with errors for roundings that went unseen.

        There a runtime may have folded parameters into each other, and rounded them again.
        """

        def loosened(item: Estimate | None) -> Estimate | None:
            if item is None or not item.is_float or item.error is not None or item.unbounded:
                return item
            if item.activation and (self.narrow is None or holds(self.narrow, item.value)):
                return dataclasses.replace(item, value=widen(item.value))
            error = rounding_error(np.abs(widen(item.value)), self.narrow or _FLOAT32)
            return Estimate(widen(item.value), error, item.activation)

        if not any(item and item.activation for item in inputs):
            return inputs
        exact = inputs if self.narrow else self._as_typed(node, inputs)
        if self.own and _takes_constants_as_they_are(node):
            return [_widened(item, None) for item in exact]
        if _has_whole_exponent(node, exact):
            return [loosened(exact[0]), _widened(exact[1], None)]
        return list(map(loosened, exact))

    def stored(self, value: ir.Value, estimate: Estimate) -> Estimate:
        """Returns an unrecorded output as later nodes read it, after rounding to its type."""
        if not estimate.is_float or estimate.unbounded:
            return estimate
        own = value.dtype.numpy() if self.follows_types and value.dtype in NARROW_TYPES else None
        if estimate.error is None and own is not None:
            return dataclasses.replace(estimate, value=estimate.value.astype(own))
        dtype = own or (self.narrow if estimate.activation else None) or _FLOAT32
        if estimate.error is None and holds(dtype, estimate.value):
            return estimate
        return dataclasses.replace(estimate, error=_after_rounding(estimate, dtype))

    def bound(self, node: ir.Node, inputs: Inputs, estimate: Estimate, got: Array) -> Array:
        """Returns how far a recorded output may lie from its estimate."""
        if not estimate.is_float or got.dtype == bool:
            return np.zeros(()) if estimate.error is None else estimate.error
        if self.narrow is None or not holds(self.narrow, got):
            return _after_rounding(estimate, got.dtype if got.itemsize < 4 else _FLOAT32)
        # Some runtimes round a product before they add its bias.
        roles = parameter_roles(node) if has_trait(node, Trait.CONTRACTS) else {}
        index = next((index for index, role in roles.items() if role == "bias"), len(inputs))
        bias = inputs[index] if index < len(inputs) else None
        if bias is None:
            return _after_rounding(estimate, self.narrow)
        size = np.abs(estimate.value) + np.abs(widen(bias.value)).max(initial=0)
        error = (0 if estimate.error is None else estimate.error) + rounding_error(
            size, self.narrow
        )
        return _after_rounding(Estimate(estimate.value, error), self.narrow)

    def typed(self, port: Port, value: ir.Value, array: Array) -> Array:
        """Returns an input of one of our nodes in the type that the runtime used.

        It serves a problem string, so a data tensor keeps only its shape, and is all zeros.
        """
        if port.role in (Role.INT64, Role.FLOAT32):
            return array.astype(np.int64 if port.role is Role.INT64 else _FLOAT32)
        dtype = value.dtype.numpy() if self.follows_types and value.dtype else _FLOAT32
        if port.role is Role.DATA and not self.follows_types:
            dtype = self.narrow or _FLOAT32
        return np.broadcast_to(np.zeros((), dtype), array.shape)

    def _as_typed(self, node: ir.Node, inputs: Inputs) -> Inputs:
        return _with_master_weight_rounded(node, inputs) if self.follows_types else inputs

    def _exact_readings(
        self, node: ir.Node, inputs: Inputs, narrow: np.dtype[Any]
    ) -> Iterator[Inputs]:
        """Yields the inputs with every choice of which of them are rounded to `narrow`.

        Vectors are rounded in groups: all parameters together, and all statistics together.
        """
        classes = {
            index: (item.activation, index if item.value.ndim > 1 else None)
            for index, item in enumerate(inputs)
            if item is not None and item.is_float and not holds(narrow, item.value)
            if item.activation or not has_trait(node, Trait.RESIZES)  # Scales are never narrowed.
        }
        kinds = sorted(set(classes.values()), key=str)
        for choice in itertools.product((True, False), repeat=len(kinds)):
            rounded = set(itertools.compress(kinds, choice))
            yield [
                _widened(item, narrow if classes.get(index) in rounded else None)
                for index, item in enumerate(inputs)
            ]


def holds(dtype: np.dtype[Any], array: Array) -> bool:
    """Returns whether rounding the array to `dtype` would change nothing."""
    if array.dtype == dtype:
        return True
    return np.array_equal(array.astype(dtype).astype(array.dtype), array, equal_nan=True)


def _widened(item: Estimate | None, through: np.dtype[Any] | None) -> Estimate | None:
    if item is None or not item.is_float:
        return item
    value = item.value if through is None else item.value.astype(through)
    return dataclasses.replace(item, value=value.astype(np.promote_types(value.dtype, _FLOAT32)))


def _after_rounding(estimate: Estimate, dtype: np.dtype[Any]) -> Array:
    """Returns the estimate's error bound once its value has been rounded to `dtype`."""
    error = np.zeros(()) if estimate.error is None else estimate.error
    total: Array = error + rounding_error(np.abs(widen(estimate.value)) + error, dtype)
    return total


def _has_whole_exponent(node: ir.Node, inputs: Inputs) -> bool:
    """Returns whether the node is a power such as a square, whose exponent no runtime rounds.

    With an error in the exponent, the power of a negative number could be anything.
    """
    exponent = inputs[1] if node.op_type == "Pow" else None
    return exponent is not None and exponent.error is None and not (exponent.value % 1).any()


def _takes_constants_as_they_are(node: ir.Node) -> bool:
    """Returns whether our own runs give the node its constants without rounding them again.

    Any new rounding of a convolution's filter is covered by `Rewrites` instead.
    """
    return (
        not is_frozen_norm(node)
        if operator_of(node)
        else has_trait(node, Trait.COMPARES | Trait.SELECTS)
    )


def _with_master_weight_rounded(node: ir.Node, inputs: Inputs) -> Inputs:
    """Rounds a float32 filter to the data's narrow type, as our convolutions do."""
    operator = operator_of(node)
    dtype = node.inputs[0].dtype if operator and node.inputs[0] else None
    if operator is None or dtype is None or dtype not in NARROW_TYPES:
        return inputs
    return [
        _widened(item, dtype.numpy()) if port.name == "W" else item
        for port, item in zip(operator.inputs, inputs, strict=False)
    ]
