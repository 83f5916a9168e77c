"""What is certain before a run: which sizes are equal, and what the short constant lists hold."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.evaluate import Evaluator, NoReference
from ortgrad.graphs.files import tensor_array
from ortgrad.opset.numerics import Array
from ortgrad.opset.shapes import LONGEST_LIST, shape_of
from ortgrad.opset.table import attributes_of, subgraphs_of

_BROADCASTS = ("Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum", "Where")
_WINDOWS = ("AveragePool", "ConvFprop", "MaxPool")
# Exporters give these to sizes that have nothing in common.
_NO_NAMES = (None, "", "?", "-1", "None")


@dataclasses.dataclass(frozen=True)
class Dynamic:
    """The size `(base + offset) // divisor`, which is what any chain of windows makes of `base`."""

    base: object
    offset: int = 0
    divisor: int = 1

    def strided(self, margin: int, stride: int) -> "Dynamic":
        return Dynamic(self.base, self.offset + margin * self.divisor, self.divisor * stride)


Sizes = tuple[int | Dynamic, ...]


class Facts:
    """Shapes must have been inferred. The values in `variables` are never taken as constant."""

    def __init__(self, model: ir.Model, variables: Collection[ir.Value]) -> None:
        self._evaluator = Evaluator(model.opset_imports, {})
        self._constants: dict[ir.Value, Array | None] = dict.fromkeys(variables)
        self._symbols: dict[str, Dynamic] = {}
        self._sizes: dict[ir.Value, Sizes | None] = {}
        for value in model.graph.inputs:
            self.sizes(value)
        for node in model.graph:
            for value in node.outputs:
                self._sizes[value] = self._read_sizes(value, self._derive(node))

    def sizes(self, value: ir.Value) -> Sizes | None:
        """Two items that compare equal are equal in every run."""
        if value not in self._sizes:
            self._sizes[value] = self._read_sizes(value, None)
        return self._sizes[value]

    def constant(self, value: ir.Value) -> Array | None:
        """The contents of a short tensor, if they are the same in every run."""
        pending = [value]
        while pending:
            top = pending[-1]
            missing = [] if top in self._constants else self._missing_inputs(top)
            if not missing and pending.pop() not in self._constants:
                self._constants[top] = self._fold(top)
            pending += missing
        return self._constants[value]

    def _read_sizes(self, value: ir.Value, derived: Sizes | None) -> Sizes | None:
        if (shape := shape_of(value)) is None:
            return None
        sizes: list[int | Dynamic] = []
        for axis, dim in enumerate(shape):
            found = derived[axis] if derived and len(derived) == len(shape) else None
            size = found if isinstance(found, Dynamic) else Dynamic((value, axis))
            if isinstance(dim, str) and dim not in _NO_NAMES:
                size = self._symbols.setdefault(dim, size)
            sizes.append(dim if isinstance(dim, int) else size)
        return tuple(sizes)

    def _derive(self, node: ir.Node) -> Sizes | None:
        """ONNX gives a new name to any size that it cannot copy from an input."""
        if node.op_type not in (*_BROADCASTS, *_WINDOWS):
            return None
        given = [self.sizes(value) for value in node.inputs if value is not None]
        known = [sizes for sizes in given if sizes is not None]
        if not known or len(known) < len(given):
            return None
        return broadcast(known) if node.op_type in _BROADCASTS else _windowed(node, known)

    def _missing_inputs(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or node.op_type == "Shape" or not _is_foldable(node, value):
            return []
        return [each for each in node.inputs if each is not None and each not in self._constants]

    def _fold(self, value: ir.Value) -> Array | None:
        if (node := value.producer()) is None:
            tensor = None if value.is_graph_input() else value.const_value
            return tensor_array(tensor) if tensor and tensor.size <= LONGEST_LIST else None
        if not _is_foldable(node, value):
            return None
        if node.op_type == "Shape":
            return _static(self._listed_sizes(value))
        inputs = [each and self._constants[each] for each in node.inputs]
        sizes = None
        if node.op_type in ("Gather", "Slice") and node.inputs[0]:  # Of a partly dynamic shape.
            sizes = self._listed_sizes(node.inputs[0])
            inputs[0] = inputs[0] if sizes is None else np.arange(len(sizes))
        arrays = [each if isinstance(each, np.ndarray) else None for each in inputs]
        if any(given and array is None for given, array in zip(node.inputs, arrays, strict=True)):
            return None
        try:
            result = self._evaluator.run_node(node, arrays)[node.outputs.index(value)]
        except NoReference:
            return None
        if sizes is not None:
            picked = _static([sizes[index] for index in result.ravel()])
            return None if picked is None else picked.reshape(result.shape)
        return result if isinstance(result, np.ndarray) else None

    def _listed_sizes(self, value: ir.Value) -> Sizes | None:
        node = value.producer()
        if node is None or node.op_type != "Shape" or node.inputs[0] is None:
            return None
        attributes, sizes = attributes_of(node), self.sizes(node.inputs[0])
        return sizes and sizes[attributes.get("start") : attributes.get("end")]


def broadcast(operands: Sequence[Sizes]) -> Sizes:
    result: list[int | Dynamic] = []
    for axis in range(-max(map(len, operands)), 0):
        sizes = {each[axis] for each in operands if len(each) >= -axis} - {1} or {1}
        static = [size for size in sizes if isinstance(size, int)]
        result.append(static[0] if static else Dynamic(object()) if len(sizes) > 1 else sizes.pop())
    return tuple(result)


def _windowed(node: ir.Node, inputs: Sequence[Sizes]) -> Sizes | None:
    attributes, sizes = attributes_of(node), list(inputs[0])
    rank, first = len(sizes) - 2, 1 if attributes.get("channels_last") else 2
    kernel = attributes.get("kernel_shape") or inputs[min(1, len(inputs) - 1)][first : first + rank]
    strides, gaps = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = attributes.get("pads") or [0] * 2 * rank
    fits = len(kernel) == len(strides) == len(gaps) == len(pads) / 2 == rank
    if attributes.get("ceil_mode") or not fits:
        return None
    same = attributes.get("auto_pad", "").startswith("SAME")
    for axis, taps in enumerate(kernel):
        if not isinstance(taps, int):
            return None
        margin = 0 if same else pads[axis] + pads[rank + axis] - (taps - 1) * gaps[axis]
        if isinstance(size := sizes[first + axis], Dynamic):
            sizes[first + axis] = size.strided(margin + strides[axis] - 1, strides[axis])
    if node.op_type == "ConvFprop":
        sizes[-1 if first == 1 else 1] = inputs[1][0]
    return tuple(sizes)


def _is_foldable(node: ir.Node, value: ir.Value) -> bool:
    shape = shape_of(value) or ()
    long = np.prod([dim for dim in shape if isinstance(dim, int)], dtype=float) > LONGEST_LIST
    return node.domain == "" and not long and not subgraphs_of(node)


def _static(sizes: Sequence[int | Dynamic] | None) -> Array | None:
    if sizes is None or any(isinstance(size, Dynamic) for size in sizes):
        return None
    return np.array(sizes, np.int64)
