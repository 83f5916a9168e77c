"""Lets the calibrated range of each activation follow it as the weights change.

An activation that outgrows a fixed range saturates and gets no gradient, so its layer stops
learning. Each range therefore has a running statistic of two numbers:

    gain      multiplies the file's scale. It starts as 1, and is never less.
    baseline  is how far the first batch overshot the range. That much is meant to saturate, as
              behind a folded ReLU6 or a calibration that left outliers out.
"""

import collections
import dataclasses
import json
from collections.abc import Container

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import input_dependent, operand, optional, reachable
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.quantization.builder import QuantizerBuilder, sides
from ortgrad.graphs.quantization.weights import is_stored, keeps_codes
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.numerics import FLOAT32, widen
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.reference.quantized.linear import code_range

# Node metadata, on the Div by an activation's scale: its statistic, and the steps on either side.
OBSERVED = "ortgrad.observed"

_MOMENTUM = 0.1  # As for batch norm.
# A range grows only for a larger overshoot. So probabilities keep a scale of 1/256.
_SLACK = 1 + 1 / 64
# A value so far outside its range is a mask, which is meant to saturate.
_MASKING = 64.0


@dataclasses.dataclass(frozen=True)
class Range:
    """Holds the nodes that quantise to one range, and the stored scales that describe it."""

    quantizers: list[ir.Node]
    scales: list[ir.Value]

    def add_gain(self, graph: ir.Graph, names: Names) -> ir.Value:
        """Adds the statistic, notes it on the quantisers, and returns its gain."""
        name = names.fresh(f"{self.scales[0].name}.range")
        state = ir.val(name, const_value=ir.tensor(np.array([1, 0], np.float32), name=name))
        graph.register_initializer(state)
        for node in self.quantizers:
            zero = fold_value(given) if (given := optional(node, 2)) else None
            limits = code_range((node.outputs[0].dtype or FLOAT32).numpy())
            up, down = sides(limits, np.zeros(()) if zero is None else widen(zero))
            node.metadata_props[OBSERVED] = json.dumps([name, up.item(), down.item()])
        return QuantizerBuilder(graph, names, name)("Gather", state, [0])


def activation_ranges(graph: ir.Graph) -> list[Range]:
    """Returns the ranges that can change. One stays if a caller feeds or receives its codes."""
    data = input_dependent(graph)
    quantizers = [
        node
        for node in graph
        if has_trait(node, Trait.QUANTIZES) and optional(node, 1) and node.inputs[0] in data
    ]
    codes = {node: reachable(node.outputs, _moved) for node in quantizers}
    linked: dict[ir.Node, set[ir.Node]] = collections.defaultdict(set)
    for node, values in codes.items():
        for reader in (user for value in values for user in value.consumers()):
            if has_trait(reader, Trait.DEQUANTIZES):
                linked[node].add(reader)
                linked[reader].add(node)

    def neighbours(node: ir.Node) -> set[ir.Node]:
        users = operand(node, 1).consumers()
        return linked[node].union(n for n in users if has_trait(n, Trait.QUANTIZED))

    found, seen = [], set[ir.Node]()
    for first in (node for node in quantizers if node not in seen):
        seen |= (group := reachable([first], neighbours))
        members = [node for node in quantizers if node in group]
        exposed = any(value.is_graph_output() for node in members for value in codes[node])
        if not exposed and all(linked[node] and _has_one_stored_scale(node) for node in group):
            scales = {operand(node, 1) for node in group}
            found.append(Range(members, sorted(scales, key=lambda value: value.name or "")))
    return found


def _moved(codes: ir.Value) -> list[ir.Value]:
    users = filter(keeps_codes, codes.consumers())
    return [value for user in users for value in user.outputs if value.dtype == codes.dtype]


def _has_one_stored_scale(node: ir.Node) -> bool:
    scale, arrays = operand(node, 1), [fold_value(value) for value in node.inputs[1:] if value]
    single = all(array is not None and array.size == 1 for array in arrays)
    return single and is_stored(scale) and scale.dtype == FLOAT32


def _observers(graph: ir.Graph) -> dict[str, list[tuple[ir.Node, float, float]]]:
    found = collections.defaultdict(list)
    for node in graph:
        if OBSERVED in node.metadata_props:
            name, up, down = json.loads(node.metadata_props[OBSERVED])
            found[name].append((node, up, down))
    return found


def range_statistics(model: ir.Model) -> list[ir.Value]:
    return [model.graph.initializers[name] for name in _observers(model.graph)]


def next_ranges(model: ir.Model, frozen: Container[str]) -> dict[ir.Value, ir.Value]:
    """Adds the nodes that update each range's statistic, and returns its value after a step."""
    observers = {name: each for name, each in _observers(model.graph).items() if name not in frozen}
    if not observers:
        return {}
    names, updated = Names(model), {}
    for name, nodes in observers.items():
        # Right behind the last observer, an activation is read while it is still needed anyway.
        op = Builder(nodes[-1][0].successors()[0], names, f"train/range/{name}")
        with op.arithmetic():
            state = model.graph.initializers[name]
            updated[state] = _next_state(op, state, [_overshoot(op, *each) for each in nodes])
    return updated


def _overshoot(op: Builder, division: ir.Node, up: float, down: float) -> ir.Value:
    """Returns the factor by which the present range falls short of the batch."""
    x = op.cast(operand(division, 0))
    reach = op("Max", *(x * (1 / side) for side in (up, -down) if np.isfinite(side)))
    axes = list(range(len(x.shape or ()))) or None
    return op("Div", op("ReduceMax", reach, axes, keepdims=0), operand(division, 1))


def _next_state(op: Builder, state: ir.Value, overshoots: list[ir.Value]) -> ir.Value:
    gain, baseline = op("Gather", state, [0]), op("Gather", state, [1])
    overshoot = op("Max", *overshoots)
    need = overshoot * gain
    first = op("Where", op("Greater", baseline, 0.0), baseline, op("Max", need, 1.0))
    wanted = op("Where", op("Greater", need, first * _SLACK), need / first, 1.0)
    moved = op.concat(gain + (wanted - gain) * _MOMENTUM, first)
    new = op("Where", op("Less", overshoot, op("Max", baseline, 1.0) * _MASKING), moved, state)
    new.type, new.shape = ir.TensorType(FLOAT32), state.shape
    return new
