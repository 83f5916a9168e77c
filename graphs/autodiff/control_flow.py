"""The gradients of If, Scan and Loop.

Each is a node of the same kind. Its subgraph computes the forward one again, and then walks back
through that. So a branch that was not taken is not run backwards either, and a loop only has to
keep the state that each trip began with. Besides a node's inputs, the values that its subgraphs
read from outside get gradients.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.graphs.autodiff.builder import BackwardBuilder
from ortgrad.graphs.autodiff.rules import downstream
from ortgrad.graphs.ir.control_flow.loops import why_no_gradient
from ortgrad.graphs.ir.editing import operands, optional, reads
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import FLOAT32, NARROW_TYPES
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import attributes_of, has_trait
from ortgrad.opset.core.traits import Trait

Terms = list[tuple[ir.Value, ir.Value]]  # Each is a value, and a part of its gradient.
# Walks back through some nodes from these terms, and returns the gradients of some values. Each is
# in float32, or in float64 if its value is.
PullBack = Callable[[Sequence[ir.Node], Terms, Sequence[ir.Value]], list[ir.Value]]

_INT64, _BOOL = ir.DataType.INT64, ir.DataType.BOOL


class SubgraphGradient:
    """Differentiates one node. `active` holds the values outside it that need a gradient."""

    def __init__(
        self, op: BackwardBuilder, node: ir.Node, active: Collection[ir.Value], pull_back: PullBack
    ) -> None:
        self._op, self._node, self._active, self._pull_back = op, node, active, pull_back
        outer = reads(node)[len(operands(node)) :]
        self._captured = [value for value in dict.fromkeys(outer) if value in active]

    def terms(self, arriving: Sequence[ir.Value | None]) -> Terms:
        node = self._node
        if reason := why_no_gradient(node):
            raise InputError(reason)
        for value in self._captured:
            _gradient_type(value)
        if has_trait(node, Trait.BRANCHES):
            return self._if(arriving)
        return (self._loop if node.op_type == "Loop" else self._scan)(arriving)

    def _if(self, arriving: Sequence[ir.Value | None]) -> Terms:
        op, node = self._op, self._node

        def backward(branch: ir.Graph) -> list[ir.Value]:
            nodes, results = self._again(branch, [])
            seeds = [
                # The other branch may give another shape, and that is all that is known of dy.
                (y, dy if op.known(y).shape == op.known(output).shape else op.reshape_like(dy, y))
                for y, dy, output in zip(results, arriving, node.outputs, strict=True)
                if dy is not None
            ]
            return self._pull_back(nodes, seeds, self._captured)

        branches: dict[str, Any] = {
            name: op.subgraph([], functools.partial(backward, branch))
            for name, branch in attributes_of(node).items()
        }
        results = op.several(len(self._captured), "If", *node.inputs, **branches)
        return self._typed_terms(self._captured, results)

    def _scan(self, arriving: Sequence[ir.Value | None]) -> Terms:
        op, inputs, attributes = self._op, operands(self._node), attributes_of(self._node)
        body, scanned = attributes["body"], attributes["num_scan_inputs"]
        count = len(inputs) - scanned

        def listed(name: str, length: int) -> list[int]:
            return list(attributes.get(f"scan_{name}") or [0] * length)

        def remember(*given: ir.Value) -> list[ir.Value]:
            return [*self._again(body, given)[1][:count], *given[:count]]

        history: list[ir.Value] = []
        if count:
            settings = {k: v for k, v in attributes.items() if k != "body" and "output" not in k}
            again = op.subgraph([value.dtype for value in body.inputs], remember)
            history = op.several(2 * count, "Scan", *inputs, body=again, **settings)[count:]

        state = self._active_state(body, inputs, 0, range(count))
        slices = [at for at in range(count, len(inputs)) if inputs[at] in self._active]
        seeded = [at for at in range(count, len(arriving)) if arriving[at] is not None]
        sums = self._first_sums(state, arriving)
        steps = [*history, *inputs[count:], *(op.widen(dy) for dy in arriving[count:] if dy)]
        # Each tensor is scanned along its own axis, against the direction that it had.
        axes, turns = (
            [0] * count
            + listed(f"input_{name}", scanned)
            + [listed(f"output_{name}", len(arriving) - count)[at - count] for at in seeded]
            for name in ("axes", "directions")
        )

        def backward(*given: ir.Value) -> list[ir.Value]:
            own, rest = given[: len(sums)], given[len(sums) :]
            forward, dys = rest[: len(inputs)], rest[len(inputs) :]
            seeds = dict(zip([*state, *seeded], [*own[: len(state)], *dys], strict=True))
            return self._trip(
                body, forward, seeds, [*state, *slices], own[len(state) :], len(state)
            )

        types = [value.dtype for value in (*sums, *body.inputs)]
        types += [_gradient_type(body.outputs[at]) for at in seeded]
        results = op.several(
            len(sums) + len(slices),
            "Scan",
            *sums,
            *steps,
            body=op.subgraph(types, backward),
            num_scan_inputs=len(steps),
            scan_input_axes=axes,
            scan_input_directions=[1 - turn for turn in turns],
            scan_output_axes=[axes[at] for at in slices] or None,
            scan_output_directions=[1 - turns[at] for at in slices] or None,
        )
        targets = [*(inputs[at] for at in state), *self._captured, *(inputs[at] for at in slices)]
        return self._typed_terms(targets, results)

    def _loop(self, arriving: Sequence[ir.Value | None]) -> Terms:
        """The states are kept in sequences, because their shapes may change from trip to trip."""
        op, node, body = self._op, self._node, attributes_of(self._node)["body"]
        first = [value for value in node.inputs[2:] if value]
        count, types = len(first), [value.dtype for value in body.inputs]

        def remember(*given: ir.Value) -> list[ir.Value]:
            own, kept = given[: len(types)], given[len(types) :]
            results = self._again(body, own)[1][: 1 + count]
            longer = [op("SequenceInsert", *pair) for pair in zip(kept, own, strict=True)]
            for new, old in zip(longer, kept, strict=True):
                new.type = old.type
            return [*results, *longer]

        # No sequence holds bf16.
        wide = [FLOAT32 if dtype is None or dtype in NARROW_TYPES else dtype for dtype in types]
        empty = [op("SequenceEmpty", dtype=int(dtype)) for dtype in wide]
        lists = [ir.SequenceType(ir.TensorType(dtype)) for dtype in wide]
        again = op.subgraph([*types, *lists], remember)
        for new, old in zip(again.inputs[:2], body.inputs, strict=False):
            new.shape = old.shape or ir.Shape([])
        limits = [optional(node, 0), optional(node, 1)]
        history = op.several(count + len(types), "Loop", *limits, *first, *empty, body=again)
        history = history[count:]
        for value, kind in zip(history, lists, strict=True):
            value.type = kind
        trips = op("SequenceLength", history[0])

        state = self._active_state(body, [None, None, *first], 1, range(2, 2 + count))
        sums = self._first_sums([at - 2 for at in state], arriving)

        def backward(number: ir.Value, going: ir.Value, *own: ir.Value) -> list[ir.Value]:
            trip = trips - 1 - number
            forward = [op("SequenceAt", each, trip) for each in history]
            for at, dtype in enumerate(types):
                forward[at].dtype = wide[at]
                forward[at] = op.cast(forward[at], dtype or FLOAT32)
            seeds = {at - 1: dy for at, dy in zip(state, own, strict=False)}
            for at, dy in enumerate(arriving[count:], 1 + count):
                if dy is not None:
                    seeds[at] = op("Gather", dy, trip)
            return [going, *self._trip(body, forward, seeds, state, own[len(state) :], len(state))]

        reverse = op.subgraph([_INT64, _BOOL, *(value.dtype for value in sums)], backward)
        for value in (*reverse.inputs[:2], reverse.outputs[0]):
            value.shape = ir.Shape([])
        results = op.several(len(sums), "Loop", trips, None, *sums, body=reverse)
        return self._typed_terms([*(first[at - 2] for at in state), *self._captured], results)

    def _trip(
        self,
        body: ir.Graph,
        inputs: Sequence[ir.Value],
        seeds: Mapping[int, ir.Value],
        wanted: Sequence[int],
        totals: Sequence[ir.Value],
        carried: int,
    ) -> list[ir.Value]:
        """Walks back through one trip. `seeds` and `wanted` go by the places of the body's ports.

        Returns the gradients of the first `carried` of `wanted`, then the captured values' `totals`
        with this trip's share, and then the other gradients.
        """
        nodes, results = self._again(body, inputs)
        terms = [(results[at], self._like(dy, body.outputs[at])) for at, dy in seeds.items()]
        found = self._pull_back(nodes, terms, [*(inputs[at] for at in wanted), *self._captured])
        added = [total + part for total, part in zip(totals, found[len(wanted) :], strict=True)]
        return [*found[:carried], *added, *found[carried : len(wanted)]]

    def _active_state(
        self, body: ir.Graph, inputs: Sequence[ir.Value | None], shift: int, carried: range
    ) -> list[int]:
        """Returns the places of the carried inputs that depend on an active value in some trip.

        The body gives each of them back `shift` places earlier.
        """
        found = {at for at, value in enumerate(inputs) if value in self._active}
        while True:
            active = downstream(body, [*self._captured, *(body.inputs[at] for at in found)])
            more = {at for at in carried if body.outputs[at - shift] in active} - found
            if not more:
                return [at for at in carried if at in found]
            found |= more

    def _first_sums(
        self, state: Sequence[int], arriving: Sequence[ir.Value | None]
    ) -> list[ir.Value]:
        """Returns what the backward loop starts with: the last state's gradient, and zeros."""
        values = [*(self._node.outputs[at] for at in state), *self._captured]
        given = [*(arriving[at] for at in state), *[None] * len(self._captured)]
        sums = []
        for value, dy in zip(values, given, strict=True):
            dtype = _gradient_type(value)
            zero = dtype.numpy().type(0)
            sums.append(
                self._op.widen(dy) if dy else self._op("Expand", zero, self._op.shape(value))
            )
            sums[-1].dtype = dtype
        return sums

    def _again(
        self, graph: ir.Graph, inputs: Sequence[ir.Value]
    ) -> tuple[list[ir.Node], list[ir.Value]]:
        """Adds a copy of a subgraph's nodes, and returns it with its results."""
        copy = graph.clone(allow_outer_scope_values=True)
        for original, new in zip(graph.inputs, inputs, strict=True):
            self._like(new, original)
            new.type = original.type
        given = dict(zip(copy.inputs, inputs, strict=True))
        nodes, results = list(copy), [given.get(value, value) for value in copy.outputs]
        copy.outputs.clear()
        for old, new in given.items():
            old.replace_all_uses_with(new)
        nested = [value for each in copy.subgraphs() for value in each.inputs]
        made = [value for node in copy.all_nodes() for value in node.outputs]
        named: list[ir.Node | ir.Value] = [*copy.all_nodes(), *nested, *made]
        for item in named:
            item.name = item.name and self._op.fresh(f"{item.name}/again")
        copy.remove(nodes)
        for node in nodes:
            self._op.add_node(node)
        return nodes, results

    def _like(self, value: ir.Value, original: ir.Value) -> ir.Value:
        """Tells the analysis that a value of a new body has the shape of one in the old."""
        known = self._op.known(original)
        self._op.analysis.known[value] = ValueInfo(value.dtype or known.dtype, known.shape)
        if value.shape is None and known.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else None for n in known.shape])
        return value

    def _typed_terms(self, values: Sequence[ir.Value], gradients: Sequence[ir.Value]) -> Terms:
        for value, gradient in zip(values, gradients, strict=True):
            gradient.dtype = _gradient_type(value)
        return list(zip(values, gradients, strict=True))


def _gradient_type(value: ir.Value) -> ir.DataType:
    is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
    require(is_tensor, f"a gradient cannot pass through {value.name!r}, which is no tensor")
    return ir.DataType.DOUBLE if value.dtype == ir.DataType.DOUBLE else FLOAT32
