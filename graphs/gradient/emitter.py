"""What a rule emits its nodes with. It takes care of names, types and dynamic shapes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.gradient.facts import Dynamic, Facts, Sizes
from ortgrad.opset.builder import Names, Operand
from ortgrad.opset.errors import InputError, require
from ortgrad.opset.internal.pointwise import port_inputs
from ortgrad.opset.internal.program import Program
from ortgrad.opset.numerics import FLOAT32, NARROW_TYPES
from ortgrad.opset.operator import INTERNAL_DOMAIN

# These keep the type of their first input. Other standard operators compute in float32.
_MOVES_DATA = frozenset(
    {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
    | {"Unsqueeze"}
)
_TAKES_ANY_TYPE = _MOVES_DATA | {"Cast", "Shape", "Size"}


class Emitter:
    """Appends nodes to a model. `__call__`, `several` and `sum_to` are public: users' rules get it.

    A new value has a type only if it is narrow or was cast. Inference finds the others.
    """

    def __init__(self, model: ir.Model, names: Names, facts: Facts) -> None:
        self.facts = facts
        self.opset = model.opset_imports[""]
        self.nodes: list[ir.Node] = []
        self.wide_type = FLOAT32
        self._model = model
        self._names = names
        self._stem = ""
        self._result_sizes: Sizes | None = None
        self._shared: dict[object, ir.Value] = {}

    def turn_to(self, value: ir.Value) -> None:
        """The nodes that follow serve the gradient of this value, or of the node that gives it."""
        self._stem = f"{(value.producer() or value).name}/grad"
        self._result_sizes = self.facts.sizes(value)
        self.wide_type = ir.DataType.DOUBLE if value.dtype == ir.DataType.DOUBLE else FLOAT32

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
        """Add a node with `count` outputs, and return them."""
        values = [None if item is None else self._value(item) for item in inputs]
        if domain == "" and op_type not in _TAKES_ANY_TYPE:
            values = [value and self.widen(value) for value in values]
        while values and values[-1] is None:
            values.pop()
        name = self._names.fresh(f"{self._stem}/{op_type}")
        outputs = [
            ir.Value(name=self._names.fresh(f"{name}:{i}") if i else name) for i in range(count)
        ]
        first = values[0] if values else None
        if first is not None and first.dtype in NARROW_TYPES:
            narrow = outputs if op_type in _MOVES_DATA else outputs[:1] if domain else []
            for output in narrow:
                output.dtype = first.dtype
        given = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(
            ir.node(op_type, values, given, domain=domain, outputs=outputs, name=name)
        )
        self._model.graph.append(self.nodes[-1])
        self._model.opset_imports.setdefault(domain, 1)
        return outputs

    def sum_to(self, gradient: ir.Value, like: ir.Value) -> ir.Value:
        """Undo broadcasting: sum a tensor shaped like the node's output to the shape of `like`."""
        return self.unbroadcast(gradient, self._result_sizes, like, self.facts.sizes(like))

    def unbroadcast(
        self, gradient: ir.Value, full: Sizes | None, like: ir.Value, sizes: Sizes | None
    ) -> ir.Value:
        """`full` are the gradient's sizes, and `sizes` those of `like`."""
        if sizes is not None and all(size == 1 for size in sizes) and sizes != full:
            return self.reshape(self("ReduceSum", gradient, keepdims=0), [1] * len(sizes))
        if sizes is None or full is None:
            return self._sum_to_shape(gradient, self.shape(like))
        added = len(full) - len(sizes)
        differing = [axis for axis, size in enumerate(sizes) if size != full[added + axis]]
        if any(isinstance(sizes[axis], Dynamic) for axis in differing):
            return self._sum_to_shape(gradient, self.shape(like))
        stretched = [added + axis for axis in differing if sizes[axis] == 1]
        if not stretched:
            return self.sum(gradient, range(added), keepdims=0)
        total = self.sum(gradient, [*range(added), *stretched])
        return self("Squeeze", total, list(range(added))) if added else total

    def sum(self, value: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
        return self("ReduceSum", value, list(axes), keepdims=keepdims) if axes else value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._shared:
            self._shared[value, dtype] = self("Cast", value, to=int(dtype))
            self._shared[value, dtype].dtype = dtype
        return self._shared[value, dtype]

    def widen(self, value: ir.Value) -> ir.Value:
        return self.cast(value, FLOAT32) if value.dtype in NARROW_TYPES else value

    def sizes(self, value: ir.Value) -> Sizes:
        """For a value of the forward graph, where a rule cannot do without its rank."""
        if (sizes := self.facts.sizes(value)) is None:
            raise InputError(f"its gradient needs the rank of {value.name!r}, which is unknown")
        return sizes

    def rank(self, value: ir.Value) -> int:
        return len(self.sizes(value))

    def integers(self, value: ir.Value) -> list[int] | None:
        array = self.facts.constant(value)
        return None if array is None else [int(item) for item in array.ravel()]

    def shape(self, value: ir.Value, axes: Sequence[int] | None = None) -> ir.Value:
        """The sizes of all axes or of some, as a constant if they are static."""
        if (sizes := self._static_sizes(value, axes)) is not None:
            return self._value(sizes)
        if value not in self._shared:
            self._shared[value] = self("Shape", value)
        return self._shared[value] if axes is None else self("Gather", self._shared[value], axes)

    def count(self, value: ir.Value, axes: Sequence[int] | None = None) -> ir.Value | float:
        """The number of elements along these axes, as a float."""
        if (sizes := self._static_sizes(value, axes)) is not None:
            return float(math.prod(sizes))
        return self.cast(self("ReduceProd", self.shape(value, axes), keepdims=0), self.wide_type)

    def reshape(self, value: ir.Value, shape: Operand) -> ir.Value:
        return self("Reshape", value, shape, allowzero=1)

    def reshape_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        sizes = self.facts.sizes(like)
        listed = [size if isinstance(size, int) else -1 for size in sizes or ()]
        if sizes is not None and listed.count(-1) <= 1 and 0 not in listed:
            return self("Reshape", value, listed)
        return self.reshape(value, self.shape(like))

    def expand_like(self, value: ir.Value | float, like: ir.Value) -> ir.Value:
        return self("Expand", value, self.shape(like))

    def concat(self, *lists: Operand) -> ir.Value:
        return self("Concat", *lists, axis=0)

    def _static_sizes(self, value: ir.Value, axes: Sequence[int] | None) -> list[int] | None:
        if (sizes := self.facts.sizes(value)) is None:
            return None
        chosen = sizes if axes is None else [sizes[axis] for axis in axes]
        static = [size for size in chosen if isinstance(size, int)]
        return static if len(static) == len(chosen) else None

    def _sum_to_shape(self, gradient: ir.Value, shape: ir.Value) -> ir.Value:
        require(self.wide_type == FLOAT32, "in float64, its broadcasting must be static")
        inputs = port_inputs([gradient], shape=shape)
        total = self("Reduce", *inputs, domain=INTERNAL_DOMAIN, **Program.identity().attributes())
        total.dtype = FLOAT32
        return total

    def _value(self, operand: Operand) -> ir.Value:
        """Equal constants are made once."""
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        if not isinstance(operand, np.ndarray | np.generic):
            fractional = array.dtype.kind == "f" and array.size > 0
            array = array.astype(self.wide_type.numpy() if fractional else np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = self("Constant", value=ir.tensor(array))
        return self._shared[key]
