"""The table of gradient rules, and the rule of an operator that only has a decomposition."""

import dataclasses
import functools
from collections.abc import Iterable

import onnx_ir as ir

from ortgrad.graphs.autodiff.own_rules import OWN_RULES
from ortgrad.graphs.convert.mapping.apply import RULES as MAPPED
from ortgrad.graphs.ir.editing import captured, is_discrete
from ortgrad.opset.core.errors import Declined, InputError, require
from ortgrad.opset.core.operator import DOMAIN
from ortgrad.opset.core.table import has_trait, read_inputs
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import GradientRule, Record
from ortgrad.opset.standard.table import CONTRIB, STANDARD


def _through_parts(
    record: Record, op: GradientBuilder, node: Node, *arriving: ir.Value | None
) -> Gradients:
    """Computes the node again from its parts, and walks back through those.

    Parts whose results no gradient reads are removed with the other unused nodes.
    """
    inputs = [value and op.widen(value) for value in node.inputs]
    first = len(op.nodes)
    try:
        results = record.decompose(op, dataclasses.replace(node, inputs=inputs))
    except Declined as reason:
        raise InputError(f"it has no gradient, as {reason}") from reason
    require(not any(arriving[len(results) :]), "a gradient cannot pass through its other outputs")
    parts = op.nodes[first:]
    for value in (value for part in parts for value in part.outputs):
        op.known(value)  # The analysis gives each value its type.
    wanted = (value for value, flag in zip(inputs, node.wanted, strict=True) if value and flag)
    active, sums = downstream(parts, wanted), dict[ir.Value | None, ir.Value]()

    def contribute(values: Iterable[ir.Value | None], terms: Gradients) -> None:
        for value, term in zip(values, terms, strict=False):
            if term is not None and value in active:
                sums[value] = sums[value] + term if value in sums else term

    contribute(results, arriving)
    for part in reversed(parts):
        if any(gradients := [sums.pop(value, None) for value in part.outputs]):
            op.result, rule = (
                part.outputs[0],
                _BUILT_IN.get((part.domain, part.op_type)) or _no_rule(part),
            )
            view = Node.of(part, node.opset, [value in active for value in part.inputs])
            contribute(part.inputs, rule(op, view, *gradients))
    return [sums.pop(value, None) for value in inputs]


def _no_rule(node: ir.Node) -> GradientRule:
    if node.domain == "" and node.op_type in MAPPED:
        raise InputError("it has no gradient, as it is left to ONNX Runtime; `convert` says why")
    if has_trait(node, Trait.BLOCKED):
        raise InputError(
            "it has no gradient, as ONNX Runtime saved this file at ORT_ENABLE_ALL, which "
            "reorders the weights for one kind of CPU and does not record which; use the "
            "original model, or save it with graph_optimization_level ORT_ENABLE_EXTENDED"
        )
    operator = f"{node.domain}.{node.op_type}".lstrip(".")
    raise InputError(
        f"a gradient must pass through it, but {operator} has no rule; "
        "ortgrad.register_gradient adds one"
    )


# By domain and operator. `register_gradient` adds to it.
RULES: dict[tuple[str, str], GradientRule] = {
    (DOMAIN, name): rule for name, rule in OWN_RULES.items()
} | {
    (record.domain, record.name): record.gradient or functools.partial(_through_parts, record)
    for record in (*STANDARD.values(), *CONTRIB.values())
    if (record.gradient or record.decomposition) and Trait.BLOCKED not in record.traits
}
_BUILT_IN = dict(RULES)


def has_users_rule(node: ir.Node) -> bool:
    key = node.domain, node.op_type
    return RULES.get(key) is not _BUILT_IN.get(key)


def rule_for(node: ir.Node) -> GradientRule:
    return RULES.get((node.domain, node.op_type)) or _no_rule(node)


def downstream(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Returns the sources, and the float values that are computed from their elements."""
    found = set(sources)
    for node in nodes:
        inputs = read_inputs(node)
        if not (found.isdisjoint(inputs) and found.isdisjoint(captured(node))):
            found.update(value for value in node.outputs if not is_discrete(value))
    return found
