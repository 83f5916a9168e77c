"""What a mapping rule is given, and what it answers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.operator import Operator


@dataclasses.dataclass(frozen=True)
class Source:
    node: ir.Node
    attributes: dict[str, Any]
    opset: int
    for_gradient: bool = False  # A node that is declined would then have no gradient.

    def optional(self, index: int) -> ir.Value | None:
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def input(self, index: int) -> ir.Value:
        if (value := self.optional(index)) is None:
            raise InputError(f"input {index} is missing")
        return value

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.attributes[name] for name in names if name in self.attributes}


@dataclasses.dataclass(frozen=True)
class Replacement:
    operator: Operator
    inputs: Sequence[ir.Value | None]
    attributes: dict[str, Any]


# A rule emits helper nodes only once it can no longer decline.
MappingRule = Callable[[Builder, Source], Replacement]
