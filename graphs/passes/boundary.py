"""Turns a graph's outputs, and whatever its subgraphs read, into ordinary uses and back again.

No pass then needs a case for either: a value that is used by an unknown node stays as it is.
"""

import dataclasses

import onnx_ir as ir

from ortgrad.graphs.ir.annotation import SizeNames
from ortgrad.graphs.ir.editing import (
    captured,
    omit_unused_outputs,
    operand,
    remove_unused_constants,
    set_input,
)
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.ir.provenance import Original, origins, set_original
from ortgrad.opset.core.table import operator_of

_MOST_NAMED_ORIGINS = 4


@dataclasses.dataclass(frozen=True)
class _Output:
    name: str
    type: ir.TypeProtocol | None
    shape: ir.Shape | None


class Boundary:
    def __init__(self, editor: Editor) -> None:
        self._editor, graph = editor, editor.graph
        self._outputs = [_Output(each.name or "", each.type, each.shape) for each in graph.outputs]
        # Each output has its own sink, because onnx-ir copies all of a node's inputs to change one.
        self._sinks = [
            ir.Node("ai.ortgrad.sink", "Output", [value], outputs=[], name=value.name)
            for value in graph.outputs
        ]
        self._own_names = {node.name for node in graph}
        self._input_counts: dict[ir.Node, int] = {}
        for value in dict.fromkeys(graph.outputs):
            if value.producer() is not None:
                value.name = editor.names.fresh(value.name or "")
        graph.outputs.clear()
        for node in graph:
            self._declare_captures(node)
        graph.extend(self._sinks)

    def close(self) -> None:
        editor, graph = self._editor, self._editor.graph
        outputs = self._named_outputs()
        graph.remove(self._sinks, safe=True)
        for node, count in self._input_counts.items():
            if node.graph is not None:
                node.resize_inputs(count)
        graph.outputs.extend(outputs)
        remove_unused_constants(graph.initializers.values())
        omit_unused_outputs(graph)
        names = SizeNames(graph, editor.analysis)
        for node in graph.all_nodes():
            for value in node.outputs:
                if not value.is_graph_output() and isinstance(value.type, ir.TensorType):
                    shape = editor.shape(value)
                    value.shape = None if shape is None else names.declare(shape)
        self._name_after_origins()

    def _declare_captures(self, node: ir.Node) -> None:
        outer = dict.fromkeys(v for v in captured(node) if v.graph is self._editor.graph)
        if outer:
            self._input_counts[node] = len(node.inputs)
        for value in outer:
            set_input(node, len(node.inputs), value)

    def _named_outputs(self) -> list[ir.Value]:
        by_name: dict[str, ir.Value] = {}
        taken: set[ir.Value] = set()
        for sink, output in zip(self._sinks, self._outputs, strict=True):
            value = operand(sink, 0)
            if value.producer() is None and value.name == output.name:
                by_name[output.name] = value
            elif output.name not in by_name:
                if value.producer() is None or value in taken:
                    value = self._copy(value)
                value.name, value.type, value.shape = output.name, output.type, output.shape
                set_original(value, Original(output.name))
                by_name[output.name] = value
                taken.add(value)
        return [by_name[output.name] for output in self._outputs]

    def _copy(self, value: ir.Value) -> ir.Value:
        name = self._editor.names.fresh(f"{value.name}/Identity")
        node = ir.node("Identity", [value], outputs=[ir.Value(name=name)], name=name)
        self._editor.graph.append(node)
        return node.outputs[0]

    def _name_after_origins(self) -> None:
        """Names our new nodes after the user's, so that an error in one of them names those."""
        graph = self._editor.graph
        taken = {node.name for node in graph}
        for node in graph:
            if operator_of(node) and node.name not in self._own_names:
                name = stem = "+".join(origins(node)[:_MOST_NAMED_ORIGINS])
                while name in taken:
                    name = self._editor.names.fresh(stem)
                node.name = name
                taken.add(name)
