"""What a gradient rule is given, and what it answers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.opset.errors import InputError


@dataclasses.dataclass(frozen=True)
class Forward:
    """The node to differentiate. `inputs`, `outputs` and `attributes` are public."""

    source: ir.Node
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    attributes: dict[str, Any]
    wanted: Sequence[bool]  # For each input, whether anything will use its gradient.

    @property
    def x(self) -> ir.Value:
        return self.input(0)

    @property
    def y(self) -> ir.Value:
        return self.outputs[0]

    def optional(self, index: int) -> ir.Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> ir.Value:
        if (value := self.optional(index)) is None:
            raise InputError(f"input {index} is missing")
        return value

    def operands(self) -> list[ir.Value]:
        return [self.input(index) for index in range(len(self.inputs))]

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.attributes[name] for name in names if name in self.attributes}


# One for each input, as far as the last that has any. None stands for zero.
Gradients = Sequence[ir.Value | None]
# Called with an Emitter, a Forward, and for each output its gradient or None. Nodes that turn out
# to be unused are removed, so a rule need not ask what is wanted.
Rule = Callable[..., Gradients]
