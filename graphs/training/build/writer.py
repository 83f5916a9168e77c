"""Adds inputs, outputs and state to the graph of a training step."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.shapes import Dim, declarable

StateShapes = dict[str, tuple[int, ...]]


def successor(name: str) -> str:
    """The output that holds a state input's value after the step."""
    return f"next/{name}"


@dataclasses.dataclass
class StepWriter:
    model: ir.Model
    state: StateShapes = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.notice_new_names()

    def notice_new_names(self) -> None:
        """After another pass has added nodes."""
        self.names = Names(self.model)

    @contextlib.contextmanager
    def section(self, name: str, after: ir.Node | None = None) -> Iterator[Builder]:
        """Builds nodes named `name`/..., behind `after` or else at the graph's end."""
        anchor = ir.node("Identity", [], name=name)
        if after is None:
            self.model.graph.append(anchor)
        else:
            after.append(anchor)
        op = Builder(anchor, self.names)
        with op.arithmetic():
            yield op
        self.model.graph.remove(anchor)

    def add_input(
        self, name: str, shape: Sequence[Dim] | None = (), dtype: ir.DataType = FLOAT32
    ) -> ir.Value:
        value = ir.Value()
        self._declare(value, name, shape, dtype)
        self.model.graph.inputs.append(value)
        return value

    def add_output(
        self, value: ir.Value, name: str, shape: Sequence[Dim], dtype: ir.DataType = FLOAT32
    ) -> None:
        self._declare(value, name, shape, dtype)
        self.model.graph.outputs.append(value)

    def carry(self, old: ir.Value, new: ir.Value) -> None:
        """Make `new` the value that `old` has in the next step."""
        assert old.name is not None and old.shape is not None
        self.state[old.name] = old.shape.numpy()
        self.add_output(new, successor(old.name), old.shape.numpy())

    def _declare(
        self, value: ir.Value, name: str, shape: Sequence[Dim] | None, dtype: ir.DataType
    ) -> None:
        free = self.names.fresh(name) == name
        require(free, f"training needs the name {name!r}, which the model already uses")
        value.name, value.type = name, ir.TensorType(dtype)
        value.shape = None if shape is None else ir.Shape(declarable(shape))


def total(op: Builder, value: ir.Value, rank: int) -> ir.Value:
    return op("ReduceSum", value, list(range(rank)), keepdims=0) if rank else value
