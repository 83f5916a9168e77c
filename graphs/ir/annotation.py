"""Writes what shape analysis has proved into a model, in place of what the file declared.

ORT takes a declared shape as true wherever it has no rule of its own, as for our nodes. It also
takes two axes of one name to be equal, and then shares a buffer between their tensors.
"""

import collections
import itertools
from collections.abc import Collection, Iterable

import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.onnx_inference import type_variables
from ortgrad.opset.core.shapes import Dim, Shape, shape_of
from ortgrad.opset.core.sizes import Size


def infer_shapes(
    model: ir.Model, variables: Collection[ir.Value] = (), *, check_types: bool = False
) -> ShapeAnalysis:
    """Gives each computed value its type and shape, and checks our own nodes on the way."""
    nodes = list(model.graph.all_nodes())
    while True:
        analysis = ShapeAnalysis(model, variables, check_types=check_types)
        for node in model.graph:
            analysis.infer(node)
        if not _take_types_from_users(nodes, model.opset_imports.get("", 0)):
            break
    _write_shapes(model.graph, analysis, nodes)
    return analysis


def _write_shapes(graph: ir.Graph, analysis: ShapeAnalysis, nodes: Iterable[ir.Node]) -> None:
    """Declares the shapes of the nodes' outputs. Those of a graph keep their axes' names."""
    shapes = {
        value: analysis.shape(value)
        for node in nodes
        for value in node.outputs
        if value.name and (value.type is None or isinstance(value.type, ir.TensorType))
    }
    names = SizeNames(graph, analysis)
    outputs = {value: shape_of(value) for value in shapes if value.is_graph_output()}
    # Someone who edits the sizes of a model's inputs leaves all its other shapes as they were.
    unproved = any(not isinstance(n, int) for value in outputs for n in shapes[value] or ())
    stale = unproved and any(_refutes(shape, shape_of(value)) for value, shape in shapes.items())
    for value, shape in shapes.items():
        if shape is None:
            continue
        if value not in outputs:
            value.shape = names.declare(shape)
            continue
        claims = outputs[value]
        if claims is None or len(claims) != len(shape):
            claims = (None,) * len(shape)
        value.shape = ir.Shape(
            _output_size(size, claim, names, stale=stale)
            for size, claim in zip(shape, claims, strict=True)
        )


class SizeNames:
    """Names dynamic sizes. An input's axis lends its name only if no other axis has the same."""

    def __init__(self, graph: ir.Graph, analysis: ShapeAnalysis) -> None:
        axes = [
            (size, name)
            for value in graph.inputs
            for size, name in zip(analysis.shape(value) or (), shape_of(value) or (), strict=False)
            if isinstance(name, str)
        ]
        counts = collections.Counter(name for _, name in axes)
        self.given = {size: name for size, name in axes if name and counts[name] == 1}
        taken = {*counts, *(name for value in graph.outputs for name in shape_of(value) or ())}
        numbered = (f"ortgrad_size_{number}" for number in itertools.count())
        unused = (name for name in numbered if name not in taken)
        self._names = collections.defaultdict(unused.__next__, self.given)

    def declare(self, shape: Shape) -> ir.Shape:
        return ir.Shape([size if isinstance(size, int) else self._names[size] for size in shape])


def _output_size(size: Dim, claim: Dim, names: SizeNames, *, stale: bool) -> int | str | None:
    """Keeps the user's name for an output's axis, and a number that the graph does not refute."""
    if isinstance(claim, str):
        return claim
    if isinstance(size, int):
        return size
    believed = isinstance(claim, int) and not stale and not _refutes((size,), (claim,))
    return claim if believed and isinstance(claim, int) else names.given.get(size)


def _refutes(proved: Shape | None, declared: Shape | None) -> bool:
    """A declared number is wrong where the size is another, or follows a dynamic input."""
    if proved is None or declared is None:
        return False
    return len(proved) != len(declared) or any(
        isinstance(claim, int) and (size.is_formula if isinstance(size, Size) else size != claim)
        for size, claim in zip(proved, declared, strict=True)
    )


def _take_types_from_users(nodes: Iterable[ir.Node], opset: int) -> bool:
    """Analysis stops at operators that ONNX does not know, but their users may tell the type.

    Returns whether any type was found, in which case the analysis can go further.
    """
    found = False
    for node in nodes:
        values = [*node.inputs, *node.outputs]
        if all(value.type or not value.name for value in values if value):
            continue
        counts = len(node.inputs), len(node.outputs)
        for group in type_variables(node.op_type, opset, node.domain, *counts):
            tied = [value for index in group if (value := values[index]) and value.name]
            known = next((value.type for value in tied if value.type), None)
            for value in tied:
                if value.type is None and isinstance(known, ir.TensorType):
                    value.type, found = ir.TensorType(known.dtype), True
    return found
