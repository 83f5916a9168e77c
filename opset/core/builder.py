"""The one way to add nodes to a graph.

with op.arithmetic():
    dx = dy * (1.0 - y * y)
    dx = op("Where", op("Greater", x, 0.0), dx, 0.0)
"""

import collections
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.arithmetic import arithmetic_with
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.shapes import Shape, ValueInfo
from ortgrad.opset.pointwise.operations import OPERATIONS, STEP

if TYPE_CHECKING:
    from ortgrad.opset.core.operator import Attributes, Operator

# A list or an integer becomes an int64 constant, and a float one of the builder's `float_type`.
Operand = ir.Value | Sequence[int] | Array | int | float

# From this opset on, a Reshape can ask for a size of 0.
FIRST_OPSET_WITH_ALLOWZERO = 14


def as_attributes(given: Mapping[str, Any]) -> list[ir.Attr]:
    """Converts each value but None. Integer lists get a shortcut, as onnx-ir is slow on them."""
    return [
        ir.AttrInt64s(name, value)
        if isinstance(value, list | tuple) and all(type(item) is int for item in value)
        else ir.convenience.convert_attribute(name, value)
        for name, value in given.items()
        if value is not None
    ]


class Names:
    """Hands out names that no node or value of a model has, even in its subgraphs."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        self._repeats: collections.Counter[str] = collections.Counter()
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update([node.name], (value.name for value in node.outputs))

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name


class Builder:
    """Puts new nodes in front of a node, or at the end of a graph, and names them `stem`/type.

    The graph layer overrides `known`, `contents`, `add_constant` and `add_node`. Through them it
    supplies shape analysis, folds constants, and records where each node came from.
    """

    def __init__(self, place: ir.Node | ir.Graph, names: Names, stem: str | None = None) -> None:
        self.stem = place.name if stem is None else stem
        self.float_type = FLOAT32
        self.nodes: list[ir.Node] = []
        self._place, self._names = place, names
        self._shared: dict[object, ir.Value] = {}

    def known(self, value: ir.Value) -> ValueInfo:
        """Returns what is certain of a value. Sizes that compare equal are equal in every run."""
        return ValueInfo.of_value(value)

    def contents(self, value: ir.Value) -> Array | None:
        """Returns the elements of a value, if they are known to be the same in every run."""
        return None

    def add_constant(self, array: Array) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = self("Constant", value=ir.tensor(array))
        return self._shared[key]

    def add_node(self, node: ir.Node) -> None:
        self.nodes.append(node)
        if isinstance(self._place, ir.Graph):
            self._place.append(node)
        else:
            self._place.prepend(node)

    def arithmetic(self) -> contextlib.AbstractContextManager[None]:
        """Lets `+`, `-`, `*` and `/` on values add nodes. Every rule is called inside it."""
        return arithmetic_with(self)

    def __call__(self, op_type: str, /, *inputs: Operand | None, **attributes: Any) -> ir.Value:
        """Add a node, and return its output. The keyword `domain` is not an attribute."""
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(
        self,
        count: int,
        op_type: str,
        /,
        *inputs: Operand | None,
        domain: str = "",
        **attributes: Any,
    ) -> list[ir.Value]:
        """Add a node with `count` outputs, and return them. An attribute of None is left out."""
        return self._add(domain, op_type, inputs, as_attributes(attributes), [None] * count)

    def ours(
        self,
        operator: "Operator",
        inputs: Sequence[Operand | None],
        attributes: "Attributes",
        outputs: int = 1,
    ) -> list[ir.Value]:
        """Add one of our operators, with its attributes checked."""
        made = operator.make_attributes(attributes)
        return self._add(operator.domain, operator.name, inputs, made, [None] * outputs)

    def step(self, name: str, *inputs: Operand, dtype: ir.DataType | None = None) -> ir.Value:
        """Add one operation of a program. The passes later group such steps into Pointwise."""
        dtype = dtype or (ir.DataType.BOOL if OPERATIONS[name].is_test else FLOAT32)
        return self._add(STEP, name, inputs, (), [dtype])[0]

    def subgraph(
        self,
        types: Sequence[ir.DataType | ir.TypeProtocol | None],
        build: Callable[..., Sequence[ir.Value]],
    ) -> ir.Graph:
        """Returns a subgraph with inputs of these types. `build` maps those to its outputs."""
        kinds = (ir.TensorType(each) if isinstance(each, ir.DataType) else each for each in types)
        inputs = [ir.Value(name=self.fresh(f"{self.stem}/input"), type=kind) for kind in kinds]
        graph = ir.Graph(inputs, [], nodes=[], name=self.fresh(f"{self.stem}/body"))
        outside = self._place, self._shared, self.nodes, self.stem, self.float_type
        self._place, self._shared, self.nodes = graph, dict(self._shared), []
        try:
            for value in build(*inputs):
                if value.producer() is None or value.graph is not graph or value in graph.outputs:
                    graph.outputs.append(self("Identity", value))
                    graph.outputs[-1].type = value.type
                else:
                    graph.outputs.append(value)
        finally:
            self._place, self._shared, self.nodes, self.stem, self.float_type = outside
        return graph

    def fresh(self, stem: str) -> str:
        return self._names.fresh(stem)

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        if not isinstance(operand, np.ndarray | np.generic):
            fractional = array.dtype.kind == "f" and array.size > 0
            array = array.astype(self.float_type.numpy() if fractional else np.int64)
        return self.add_constant(array)

    def cast(self, value: ir.Value, dtype: ir.DataType = FLOAT32) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._shared:
            self._shared[value, dtype] = result = self("Cast", value, to=int(dtype))
            result.dtype, result.shape = dtype, value.shape
        return self._shared[value, dtype]

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return value
        return self("Transpose", value, perm=list(order))

    def concat(self, *lists: Operand) -> ir.Value:
        return self("Concat", *lists, axis=0)

    def sum(self, value: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
        """Sums along `axes`. An empty list means no axis, where ReduceSum would take all."""
        return self("ReduceSum", value, list(axes), keepdims=keepdims) if axes else value

    def sizes(self, value: ir.Value) -> Shape:
        """Returns the shape of a value, or raises InputError if even its rank is unknown."""
        if (sizes := self.known(value).shape) is None:
            raise InputError(f"it needs the rank of {value.name!r}, which is unknown")
        return sizes

    def rank(self, value: ir.Value) -> int:
        return len(self.sizes(value))

    def integers(self, value: ir.Value) -> list[int] | None:
        array = self.contents(value)
        return None if array is None else [int(item) for item in array.ravel()]

    def shape(self, value: ir.Value, axes: Sequence[int] | None = None) -> ir.Value:
        """Returns the sizes of all axes or of some, as a constant if they are static."""
        if (sizes := self._static_sizes(value, axes)) is not None:
            return self.value(sizes)
        if value not in self._shared:
            self._shared[value] = self("Shape", value)
        return self._shared[value] if axes is None else self("Gather", self._shared[value], axes)

    def count(self, value: ir.Value, axes: Sequence[int] | None = None) -> ir.Value | float:
        """Returns the number of elements along these axes, as a float."""
        if (sizes := self._static_sizes(value, axes)) is not None:
            return float(math.prod(sizes))
        return self.cast(self("ReduceProd", self.shape(value, axes), keepdims=0), self.float_type)

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Reshapes a value. `shape` must pass `is_spellable`, and hold as many elements."""
        if self.known(value).shape == shape:
            return value
        return self("Reshape", value, [size if isinstance(size, int) else -1 for size in shape])

    def reshape_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        if (sizes := self.known(like).shape) is not None and is_spellable(sizes):
            return self("Reshape", value, [size if isinstance(size, int) else -1 for size in sizes])
        return self("Reshape", value, self.shape(like), allowzero=1)

    def expand_like(self, value: ir.Value | float, like: ir.Value) -> ir.Value:
        return self("Expand", value, self.shape(like))

    def _static_sizes(self, value: ir.Value, axes: Sequence[int] | None) -> list[int] | None:
        if (sizes := self.known(value).shape) is None:
            return None
        chosen = sizes if axes is None else [sizes[axis] for axis in axes]
        static = [size for size in chosen if isinstance(size, int)]
        return static if len(static) == len(chosen) else None

    def _add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Operand | None],
        attributes: Sequence[ir.Attr],
        types: Sequence[ir.DataType | None],
    ) -> list[ir.Value]:
        values = [None if item is None else self.value(item) for item in inputs]
        while values and values[-1] is None:
            values.pop()
        name = self._names.fresh(f"{self.stem}/{op_type}" if self.stem else op_type)
        outputs = [
            ir.Value(
                name=self._names.fresh(f"{name}:{index}") if index else name,
                type=None if dtype is None else ir.TensorType(dtype),
            )
            for index, dtype in enumerate(types)
        ]
        self.add_node(ir.Node(domain, op_type, values, attributes, outputs=outputs, name=name))
        return outputs


def is_spellable(shape: Shape) -> bool:
    """Whether a constant can ask Reshape for this shape, at every opset."""
    return 0 not in shape and sum(not isinstance(size, int) for size in shape) <= 1
