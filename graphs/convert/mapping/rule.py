"""What a mapping rule is given, and what it answers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.operator import Operator
from ortgrad.opset.standard.call import Arguments


@dataclasses.dataclass(frozen=True)
class Source(Arguments[ir.Value]):
    node: ir.Node
    opset: int
    for_gradient: bool  # A node that is declined would then have no gradient.


@dataclasses.dataclass(frozen=True)
class Replacement:
    operator: Operator
    inputs: Sequence[ir.Value | None]
    attributes: dict[str, Any]


# A rule emits helper nodes only once it can no longer decline.
MappingRule = Callable[[Builder, Source], Replacement]
