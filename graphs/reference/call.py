"""What the reference of a standard operator is given."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ortgrad.opset.errors import InputError
from ortgrad.opset.numerics import Array


@dataclasses.dataclass(frozen=True)
class Call:
    """One node with its inputs. The float ones are in float64."""

    opset: int
    attributes: dict[str, Any]  # With the defaults of its opset.
    inputs: Sequence[Array | None]
    outputs: int  # How many the node asks for, up to the last that has a name.

    @property
    def x(self) -> Array:
        return self.input(0)

    def optional(self, index: int) -> Array | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> Array:
        if (array := self.optional(index)) is None:
            raise InputError(f"input {index} is missing")
        return array

    def listed(self, name: str, count: int, default: int) -> list[int]:
        return list(self.attributes.get(name) or [default] * count)


# Returns at least the outputs that are asked for. Raises InputError for a form that has no answer.
Reference = Callable[[Call], Sequence[Array]]
