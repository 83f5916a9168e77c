"""What the rules of a record are given: one node, with graph values or with arrays as inputs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import onnx
import onnx_ir as ir

from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.schemas import schema_of

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Arguments(Generic[_Item]):
    attributes: dict[str, Any]
    inputs: Sequence[_Item | None]

    @property
    def x(self) -> _Item:
        return self.input(0)

    def optional(self, index: int) -> _Item | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> _Item:
        if (item := self.optional(index)) is None:
            raise InputError(f"input {index} is missing")
        return item

    def operands(self) -> list[_Item]:
        return [self.input(index) for index in range(len(self.inputs))]

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.attributes[name] for name in names if name in self.attributes}


@dataclasses.dataclass(frozen=True)
class Node(Arguments[ir.Value]):
    """A node to rewrite or to differentiate. `inputs`, `outputs` and `attributes` are public.

    `attributes` holds those that the file sets, and `node[name]` falls back on ONNX's default.
    """

    source: ir.Node
    opset: int
    wanted: Sequence[bool] = ()  # For each input, whether anything will use its gradient.

    @classmethod
    def of(cls, source: ir.Node, opset: int, wanted: Sequence[bool] = ()) -> "Node":
        attributes = {name: attribute.value for name, attribute in source.attributes.items()}
        return cls(attributes, source.inputs, source, opset, wanted)

    @property
    def outputs(self) -> Sequence[ir.Value]:
        return self.source.outputs

    @property
    def y(self) -> ir.Value:
        return self.outputs[0]

    def __getitem__(self, name: str) -> Any:
        fallback = defaults(self.source.op_type, self.opset, self.source.domain)
        return self.attributes.get(name, fallback.get(name))


@dataclasses.dataclass(frozen=True)
class Call(Arguments[Array]):
    """A node to evaluate. Float inputs are in float64, and `attributes` includes the defaults."""

    opset: int
    outputs: int  # How many the node asks for, up to the last that has a name.

    def listed(self, name: str, count: int, default: int) -> list[int]:
        return list(self.attributes.get(name) or [default] * count)


# A rule returns a gradient for each input, up to the last that has one. None stands for zero.
Gradients = Sequence[ir.Value | None]
# Returns at least the outputs that are asked for. Raises InputError for a form that has no answer.
Reference = Callable[[Call], Sequence[Array]]


@functools.cache
def defaults(op_type: str, opset: int, domain: str = "") -> Mapping[str, Any]:
    """Returns each attribute's default, from the newest opset if this one lacks the operator."""
    newest = onnx.defs.onnx_opset_version()
    schema = schema_of(op_type, opset, domain) or schema_of(op_type, newest, domain)
    listed = schema.attributes.items() if schema else ()
    return {
        name: ir.serde.deserialize_attribute(each.default_value).value
        for name, each in listed
        if each.default_value.name
    }
