"""Gives each use of an initializer its role, which is the one it plays where it meets the data."""

import dataclasses
import functools
import re
from collections.abc import Iterator

import onnx_ir as ir

from ortgrad.graphs.ir.control_flow.loops import why_no_gradient
from ortgrad.graphs.ir.editing import input_dependent, is_standard, operand, optional
from ortgrad.graphs.ir.weights.fixed import FixedTensors
from ortgrad.opset.core.numerics import is_float
from ortgrad.opset.core.table import (
    float_settings,
    has_trait,
    parameter_roles,
    read_inputs,
    record_of,
    subgraphs_of,
)
from ortgrad.opset.core.traits import Trait

IN_LOOP = "weights inside a loop"
UNKNOWN_ROLE = "inputs of"

# A single number is taken for a constant, unless it has the name of a module's parameter.
_SCALAR_PARAMETER = re.compile(r".+\.(alpha|beta|gamma|gate|weight|bias|logit_scale)(_?\d+)?")
_STATISTICS = ("mean", "variance")
_NO_SLOPE = Trait.STEPWISE | Trait.COMPARES | Trait.INSPECTS


@dataclasses.dataclass(frozen=True)
class Use:
    """Input `index` of `node` reads an initializer, or a cast or rearrangement of it.

    `role` is "constant", a role from the node's record, "bias", "scale" or "embedding". `reason`
    tells a user why a constant does not train, unless it is a setting that nobody would expect to.
    """

    node: ir.Node
    index: int
    role: str
    reason: str = ""


def find_uses(model: ir.Model) -> dict[ir.Value, list[Use]]:
    """Returns the uses of every float initializer of the main graph, both in the model's order."""
    uses: dict[ir.Value, list[Use]] = {
        value: []
        for value in model.graph.initializers.values()
        if value.const_value is not None and is_float(value.const_value.dtype.numpy())
    }
    origins, roles = {value: value for value in uses}, _Roles(model.graph)
    for node in model.graph.all_nodes():
        for index, value in enumerate(read_inputs(node)):
            if value is None or value not in origins:
                continue
            if index == 0 and is_transparent(node):
                origins.update(dict.fromkeys(node.outputs, origins[value]))
            else:
                uses[origins[value]].append(
                    Use(node, index, *roles.of(origins[value], node, index))
                )
    return _with_whole_layers(uses)


def is_transparent(node: ir.Node) -> bool:
    """Whether it hands on its first input, which then plays the role of what comes out."""
    cuts_or_repeats = has_trait(node, Trait.KEEPS_AXES) and record_of(node).data == 1
    return bool(node.inputs) and (
        cuts_or_repeats or has_trait(node, Trait.CASTS | Trait.REARRANGES)
    )


def _with_whole_layers(uses: dict[ir.Value, list[Use]]) -> dict[ir.Value, list[Use]]:
    """Fixes the bias of each fixed filter. A model with nothing but such layers trains them."""
    every = [use for each in uses.values() for use in each]
    fixed = {
        use.node: use.reason
        for use in every
        if use.reason
        and parameter_roles(use.node).get(use.index) == "weight"
        and use.reason != IN_LOOP
    }
    learns = any(use.role in ("weight", "embedding") for use in every)

    def settled(use: Use) -> Use:
        role = parameter_roles(use.node).get(use.index)
        if use.node in fixed and learns and role == "bias":
            return Use(use.node, use.index, "constant", fixed[use.node])
        if use.node in fixed and not learns and role == "weight":
            return Use(use.node, use.index, role)
        return use

    return {value: list(map(settled, each)) for value, each in uses.items()}


class _Roles:
    def __init__(self, graph: ir.Graph) -> None:
        self._data = input_dependent(graph)
        self._fixed = FixedTensors(list(graph.all_nodes()), self._data)
        self._in_loops = set(_looped_nodes(graph))
        self._ends = functools.cache(self._find_ends)

    def of(self, initializer: ir.Value, node: ir.Node, index: int) -> tuple[str, str]:
        """Returns the role of a use, and the reason if that is "constant"."""
        tensor = initializer.const_value
        assert tensor is not None
        computed = self._data.isdisjoint(node.outputs)
        is_number = tensor.size == 1 and not _SCALAR_PARAMETER.fullmatch(initializer.name or "")
        if tensor.size == 0 or (is_number and not (tensor.shape.rank() and _takes_number(node))):
            return "constant", ""
        reason = ""
        if index and has_trait(node, Trait.NORMALIZES) and computed:
            reason = self._fixed.reason(initializer, node, index, _role_at(node, index))
        for end, port in () if reason else self._ends(node, index):
            role = _role_at(end, port)
            if end in self._in_loops:
                reason = IN_LOOP
            elif role in _STATISTICS and not computed:
                return role, ""
            elif role in (*_STATISTICS, "constant"):
                reason = reason or self._why_constant(initializer, end, port)
            elif not (reason := self._fixed.reason(initializer, end, port, role)):
                return role, ""
        return "constant", reason

    def _why_constant(self, initializer: ir.Value, node: ir.Node, index: int) -> str:
        if _is_setting(node, index):
            return ""
        if not has_trait(node, Trait.ELEMENTWISE):
            return f"{UNKNOWN_ROLE} {node.op_type}"
        return self._fixed.reason(initializer, node, index, "bias") or f"operands of {node.op_type}"

    def _find_ends(self, node: ir.Node, index: int) -> list[tuple[ir.Node, int]]:
        """Follows an input through nodes that compute on constants, to where they stop.

        So a table that is resized, or a weight that is standardised, has the role of the result.
        """
        if not self._data.isdisjoint(node.outputs) or not _has_slope(node, index):
            return [(node, index)]
        ends = [(node, index)] if any(value.is_graph_output() for value in node.outputs) else []
        for value in node.outputs:
            for user, port in value.uses():
                ends += self._ends(user, port) if port < len(read_inputs(user)) else []
        return list(dict.fromkeys(ends))


def _role_at(node: ir.Node, index: int) -> str:
    if roles := parameter_roles(node):
        return roles.get(index, "constant")
    if is_standard(node, "Add") or is_standard(node, "Sum"):
        return "bias"
    if has_trait(node, Trait.SCALES) and index != record_of(node).pole:
        return "scale"
    rank = len(operand(node, index).shape or ())
    # A token is joined to the others, looked up in a table, or put in a masked one's place.
    is_table = has_trait(node, Trait.MOVES_DATA) and not _is_setting(node, index) and rank > 1
    is_token = is_standard(node, "Where") and index > 0
    return "embedding" if (is_table and not is_transparent(node)) or is_token else "constant"


def _is_setting(node: ir.Node, index: int) -> bool:
    data = record_of(node).data
    is_extra = index > 0 and is_transparent(node)
    return (
        is_extra
        or (data is not None and index >= data)
        or (index > 0 and optional(node, index) in float_settings(node))
    )


def _has_slope(node: ir.Node, index: int) -> bool:
    """Whether any value of the input is safe to train. A variance under a root is not."""
    if _is_setting(node, index) or index == record_of(node).pole:
        return False
    if is_transparent(node) or parameter_roles(node) or record_of(node).loss:
        return True
    if has_trait(node, _NO_SLOPE) or is_standard(node, "Sqrt") or is_standard(node, "Pow"):
        return False
    return has_trait(node, Trait.ELEMENTWISE | Trait.MOVES_DATA | Trait.RESIZES | Trait.NORMALIZES)


def _takes_number(node: ir.Node) -> bool:
    """Whether an operand of one element is a layer's own, as the bias of a single unit is."""
    producers = (value.producer() for value in node.inputs if value is not None)
    is_bias = is_standard(node, "Add") and any(
        has_trait(each, Trait.CONTRACTS) for each in producers
    )
    return is_bias or bool(parameter_roles(node))


def _looped_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yields the nodes in the bodies of those loops through which no gradient passes."""
    for node in graph.all_nodes():
        for body in subgraphs_of(node):
            if not has_trait(node, Trait.BRANCHES) and (
                not has_trait(node, Trait.REPEATS) or why_no_gradient(node)
            ):
                yield from body.all_nodes()
