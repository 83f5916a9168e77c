"""A builder for rules that are written for the newest opset, in a model of any opset."""

import functools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder, Operand, as_attributes
from ortgrad.opset.core.errors import Declined
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.schemas import schema_of
from ortgrad.opset.standard.table import STANDARD

_NEWEST = onnx.defs.onnx_opset_version()


class OpsetBuilder(Builder):
    """Respells what `opset` lacks: an operator as its parts, and an input as an attribute."""

    opset: int

    def several(
        self,
        count: int,
        op_type: str,
        /,
        *inputs: Operand | None,
        domain: str = "",
        **attributes: Any,
    ) -> list[ir.Value]:
        record = None if domain else STANDARD.get(op_type)
        if record and record.decomposition and schema_of(op_type, self.opset) is None:
            values = [None if item is None else self.value(item) for item in inputs]
            # The node has no inputs of its own, so that it does not count among their users.
            source = ir.Node("", op_type, [], as_attributes(attributes), num_outputs=count)
            node = Node(Node.of(source, _NEWEST).attributes, values, source, _NEWEST)
            return list(record.decompose(self, node))[:count]
        if record and (names := _former_attributes(op_type, self.opset)):
            for name, item in zip(names, inputs[1:], strict=False):
                attributes[name] = None if item is None else self._literal(name, item)
            inputs = inputs[:1]
        return super().several(count, op_type, *inputs, domain=domain, **attributes)

    def _literal(self, name: str, item: Operand) -> Any:
        if not isinstance(item, ir.Value):
            return np.asarray(item).tolist()
        if (array := self.contents(item)) is None:
            raise Declined(f"opset {self.opset} takes {name!r} only as a constant")
        return array.tolist()


@functools.cache
def _former_attributes(op_type: str, opset: int) -> list[str]:
    """Returns the names of the inputs after the first, if this opset takes them as attributes."""
    old, new = schema_of(op_type, opset), schema_of(op_type, _NEWEST)
    if old is None or new is None or old.max_input != 1:
        return []
    names = [port.name for port in new.inputs[1:]]
    return names if names and names[0] in old.attributes else []
