"""The table of rules, by domain and operator."""

import onnx_ir as ir

from ortgrad.graphs.gradient.rule import Rule
from ortgrad.graphs.gradient.rules import (
    activations,
    arithmetic,
    convolution,
    indexing,
    losses,
    matrices,
    movement,
    normalization,
    reductions,
    resampling,
)
from ortgrad.graphs.mapping.apply import RULES as MAPPED
from ortgrad.opset.errors import InputError
from ortgrad.opset.operator import DOMAIN
from ortgrad.opset.table import OPERATORS

_FAMILIES = (
    activations,
    arithmetic,
    convolution,
    indexing,
    losses,
    matrices,
    movement,
    normalization,
    reductions,
    resampling,
)

RULES: dict[tuple[str, str], Rule] = {
    (DOMAIN if op_type in OPERATORS else "", op_type): rule
    for family in _FAMILIES
    for op_type, rule in family.RULES.items()
}
_BUILT_IN = dict(RULES)


def has_users_rule(node: ir.Node) -> bool:
    key = node.domain, node.op_type
    return RULES.get(key) is not _BUILT_IN.get(key)


def rule_for(node: ir.Node) -> Rule:
    if rule := RULES.get((node.domain, node.op_type)):
        return rule
    if node.domain == "" and node.op_type in MAPPED:
        raise InputError("it has no gradient, as it is left to ONNX Runtime; `convert` says why")
    operator = f"{node.domain}.{node.op_type}".lstrip(".")
    raise InputError(
        f"a gradient must pass through it, but {operator} has no rule; "
        "ortgrad.register_gradient adds one"
    )
