"""The reverse walk, which visits only the nodes between `wrt` and the seeds."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set

import onnx
import onnx_ir as ir

from ortgrad.graphs.autodiff.builder import BackwardBuilder
from ortgrad.graphs.autodiff.control_flow import SubgraphGradient, Terms
from ortgrad.graphs.autodiff.rules import downstream, has_users_rule, rule_for
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import (
    captured,
    fed_inputs,
    is_discrete,
    omit_unused_outputs,
    reads,
    remove_dead,
)
from ortgrad.graphs.ir.onnx_tools import check_attributes
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import NARROW_TYPES
from ortgrad.opset.core.operator import DOMAINS, Role
from ortgrad.opset.core.table import describe, has_trait, operator_of, subgraphs_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.shape_rules import MALFORMED

_LAYERS = Trait.CONTRACTS | Trait.NORMALIZES


@dataclasses.dataclass(frozen=True, eq=False)
class AppliedRule:
    """What a rule made of one node."""

    node: ir.Node
    arriving: Mapping[ir.Value, ir.Value]  # The gradient of each output that has one.
    # For each value that it reads and whose gradient is wanted, its terms: one for each port that
    # it feeds, or none.
    parts: Mapping[ir.Value, Sequence[ir.Value]]


def add_backward(
    model: ir.Model, seeds: Mapping[ir.Value, ir.Value], wrt: Sequence[ir.Value]
) -> dict[ir.Value, ir.Value]:
    """Append the nodes that compute the gradient of each value in `wrt`, and return those.

    The model must have been through `prepare`. `seeds` holds the gradients that the walk starts
    from, each in the shape of its value. Every result is a new value of its own, in the type and
    shape of the value that it belongs to. It is zero if no seed depends on that value.
    """
    taken = {value for node in model.graph for value in node.outputs}
    walk = _Walk.of(model, wrt)
    walk.run(seeds)
    results = {value: walk.result(value, taken) for value in wrt}
    _prune(model, walk.emitted, set(results.values()))
    return results


def apply_rules(
    model: ir.Model, seeds: Mapping[ir.Value, ir.Value], wrt: Sequence[ir.Value]
) -> list[AppliedRule]:
    """Append the nodes of the rules that `add_backward` applies, but do not connect them.

    Each arriving gradient is a value of its own that no node gives, so a rule can be tried alone.
    """
    return _DetachedWalk.of(model, wrt).run(seeds)


class _Walk:
    """`active` values depend on `wrt`, and `activations` on the model's inputs."""

    def __init__(
        self,
        op: BackwardBuilder,
        forward: Sequence[ir.Node],
        active: Iterable[ir.Value],
        activations: Iterable[ir.Value],
    ) -> None:
        self._op, self._forward, self.emitted = op, forward, op.nodes
        # A layer gives activations even if its data comes from integers, such as a uint8 picture.
        layers = (node for node in forward if has_trait(node, _LAYERS) and _has_data(node))
        self._active: Set[ir.Value] = downstream(forward, active)
        self._activations = downstream(forward, [*activations, *(n.outputs[0] for n in layers)])
        self._sums: dict[ir.Value, ir.Value] = {}
        # The gradients of these values come from a seed whose shape the graph may not prove.
        self._loose: set[ir.Value] = set()

    @classmethod
    def of(cls, model: ir.Model, wrt: Sequence[ir.Value]) -> "_Walk":
        op = BackwardBuilder(model, Names(model), infer_shapes(model, variables=wrt))
        data = [value for value in fed_inputs(model.graph) if not is_discrete(value)]
        return cls(op, list(model.graph), wrt, data)

    def run(self, seeds: Mapping[ir.Value, ir.Value]) -> list[AppliedRule]:
        for value, seed in seeds.items():
            self.contribute(value, seed)
        self._loose.update(seeds)
        return list(filter(None, map(self.visit, reversed(self._forward))))

    def contribute(self, value: ir.Value, part: ir.Value) -> None:
        if value in self._active:
            self._op.turn_to(value)
            earlier = self._sums.get(value)
            self._sums[value] = part if earlier is None else self._op("Add", earlier, part)

    def visit(self, node: ir.Node) -> AppliedRule | None:
        wanted = [value in self._active for value in node.inputs]
        captures = not self._active.isdisjoint(captured(node))
        if not (any(wanted) or captures) or not any(v in self._sums for v in node.outputs):
            return None
        with blame(describe(node)):
            nests = has_trait(node, Trait.BRANCHES | Trait.REPEATS)
            nests &= captures or not has_users_rule(node)
            require(nests or not captures, "a gradient cannot pass through its subgraph")
            rule = None if nests else rule_for(node)
            self._check_schema(node)
            arriving = [self._total(value) for value in node.outputs]
            self._op.turn_to(next((value for value in node.outputs if value.name), node.outputs[0]))
            made = len(self._op.nodes)
            with self._op.arithmetic():
                try:
                    if rule is None:
                        parts = self._through_subgraphs(node, arriving)
                    else:
                        forward = Node.of(node, self._op.opset, wanted)
                        parts = _checked(rule(self._op, forward, *arriving), node)
                except MALFORMED as error:
                    # A built-in rule expects a node that ORT would run. A user's rule may be wrong.
                    if isinstance(error, InputError) or has_users_rule(node):
                        raise
                    raise InputError(f"its inputs or attributes do not fit: {error}") from error
        _label_float32_ports(self._op.nodes[made:])
        terms = {value: list[ir.Value]() for value in reads(node) if value in self._active}
        for value, part in parts:
            if value in terms:
                self.contribute(value, part)
                terms[value].append(part)
        if not self._loose.isdisjoint(node.outputs) and not has_trait(node, _LAYERS):
            self._loose.update(() if operator_of(node) else terms)
        reached = {y: dy for y, dy in zip(node.outputs, arriving, strict=True) if dy is not None}
        return AppliedRule(node, reached, terms)

    def result(self, value: ir.Value, taken: set[ir.Value]) -> ir.Value:
        """A value that the caller may rename. It is not among `taken`, and joins them."""
        op = self._op
        op.turn_to(value)
        total = self._sums[value] if value in self._sums else op.expand_like(0.0, value)
        total = self._as_type(total, value.dtype or op.float_type)
        if total in taken or total.producer() is None:
            total = op("Identity", total)
        total.type, total.shape = value.type, value.shape and value.shape.copy()
        taken.add(total)
        return total

    def _through_subgraphs(self, node: ir.Node, arriving: Sequence[ir.Value | None]) -> Terms:
        return SubgraphGradient(self._op, node, self._active, self._pull_back).terms(arriving)

    def _pull_back(
        self, nodes: Sequence[ir.Node], seeds: Terms, wanted: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Walks back through the nodes of a subgraph, in the graph that the builder is at."""
        op, results = self._op, []
        walk = _Walk(op, nodes, wanted, self._activations)
        for value, seed in seeds:
            walk.contribute(value, seed)
        walk.run({})
        for value in wanted:
            op.turn_to(value)
            total = walk._sums.get(value) or op.expand_like(0.0, value)
            results.append(op("Identity", self._as_type(total, op.float_type)))
            results[-1].dtype = op.float_type
        return results

    def _check_schema(self, node: ir.Node) -> None:
        if node.domain == "" and onnx.defs.has(node.op_type, self._op.opset):
            schema = onnx.defs.get_schema(node.op_type, self._op.opset)
            check_attributes(node, schema, self._op.opset)
            for name, attribute in schema.attributes.items():
                present = name in node.attributes or not attribute.required
                require(present, f"attribute {name} is required")
            count = len(node.outputs)
            require(count <= schema.max_output, f"it cannot have {count} outputs")

    def _total(self, value: ir.Value) -> ir.Value | None:
        """Only an activation's gradient is narrow: that of a weight's bf16 copy stays float32."""
        if value not in self._sums:
            return None
        self._op.turn_to(value)
        narrow = value.dtype if value.dtype in NARROW_TYPES else None
        dtype = narrow if narrow and value in self._activations else self._op.float_type
        total = self._pinned(self._as_type(self._sums[value], dtype), value)
        if total.type is None or (total.shape is None and total.producer() is not None):
            total.dtype, total.shape = dtype, value.shape and value.shape.copy()
        return total

    def _pinned(self, total: ir.Value, value: ir.Value) -> ir.Value:
        """Gives a loose gradient its value's shape, at the first standard layer that it meets.

        Every gradient after it then has sizes that are proved, which the passes need. Our own
        operators prove those of their results anyway.
        """
        op, node = self._op, value.producer()
        if (
            value not in self._loose
            or not node
            or operator_of(node)
            or not has_trait(node, _LAYERS)
        ):
            return total
        if op.known(total).shape == op.known(value).shape:
            return total
        return op("Reshape", total, op.shape(value), allowzero=1)

    def _as_type(self, total: ir.Value, dtype: ir.DataType) -> ir.Value:
        if total.dtype is None and dtype not in NARROW_TYPES:
            return total
        return self._op.cast(total, dtype)


class _DetachedWalk(_Walk):
    def _total(self, value: ir.Value) -> ir.Value | None:
        total = super()._total(value)
        return total and ir.Value(name=total.name, type=total.type, shape=total.shape)


def _has_data(layer: ir.Node) -> bool:
    """Whether a layer is one of ours, or a narrow product of more than two matrices."""
    y = layer.outputs[0]
    return bool(operator_of(layer)) or (y.dtype in NARROW_TYPES and len(y.shape or ()) > 2)


def _checked(parts: object, node: ir.Node) -> Terms:
    listed = list(parts) if isinstance(parts, list | tuple) else [NotImplemented]
    valid = all(part is None or isinstance(part, ir.Value) for part in listed)
    require(valid, f"its gradient rule must return a list of values or None, not {parts!r}")
    extra = sum(part is not None for part in listed[len(node.inputs) :])
    require(not extra, f"its gradient rule returned more gradients than {len(node.inputs)} inputs")
    return [(x, dx) for x, dx in zip(node.inputs, listed, strict=False) if x and dx]


def _label_float32_ports(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        if operator := operator_of(node):
            for port, value in zip(operator.outputs, node.outputs, strict=False):
                if port.role is Role.FLOAT32:
                    value.dtype = ir.DataType.FLOAT


def _prune(model: ir.Model, nodes: Sequence[ir.Node], results: set[ir.Value]) -> None:
    """Removes what the results do not need of the new nodes, and of the model's imports."""
    bodies = (graph for node in nodes for graph in subgraphs_of(node))
    inner = [node for graph in bodies for node in graph.all_nodes()]
    remove_dead([*nodes, *inner], results)
    omit_unused_outputs([*nodes, *inner], results)
    present = {node.domain for node in model.graph.all_nodes()}
    for domain in set(DOMAINS) - present:
        model.opset_imports.pop(domain, None)
