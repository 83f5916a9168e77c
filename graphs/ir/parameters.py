"""Tells trainable parameters from constants and running statistics, and parts merged ones.

Everything here works on standard nodes and on ours, and on the main graph's initializers.
"""

import enum

import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import discard
from ortgrad.graphs.ir.weights.contents import is_uniform
from ortgrad.graphs.ir.weights.roles import Use, find_uses, is_transparent
from ortgrad.opset.core.builder import Names


class Kind(enum.Enum):
    """An initializer of several kinds counts as the first of them."""

    PARAMETER = "parameter"
    STATISTIC = "running statistic"
    CONSTANT = "constant"


_KINDS = {"mean": Kind.STATISTIC, "variance": Kind.STATISTIC, "constant": Kind.CONSTANT}


def classify(model: ir.Model) -> dict[ir.Value, Kind]:
    """The kind of every float initializer, in the model's order."""
    return {value: _first_kind(uses) for value, uses in find_uses(model).items()}


def trainable(model: ir.Model) -> list[ir.Value]:
    return [value for value, kind in classify(model).items() if kind is Kind.PARAMETER]


def constant_reasons(model: ir.Model) -> dict[ir.Value, str]:
    """Says why each float initializer is a constant, unless it is a mere setting or is unused."""
    reasons = {
        value: next((use.reason for use in uses if use.reason), "")
        for value, uses in find_uses(model).items()
        if _first_kind(uses) is Kind.CONSTANT
    }
    return {value: reason for value, reason in reasons.items() if reason}


def origin(value: ir.Value) -> ir.Value | None:
    """The initializer of which a value is only a cast, a copy or a rearrangement."""
    while (node := value.producer()) is not None and is_transparent(node) and node.inputs[0]:
        value = node.inputs[0]
    return value if value.is_initializer() else None


def untie(model: ir.Model) -> dict[str, str]:
    """Part the initializers that an exporter merged because their values were equal.

    If all a tensor's elements are equal, as in fresh scales and biases, each layer and role gets
    its own copy. Any other tensor is shared on purpose, like a weight that is divided by its own
    norm, and only running statistics leave it.
    Returns the name of each copy's original, by the copy's name.
    """
    names, originals = Names(model), {}
    for value, uses in find_uses(model).items():
        kind = _first_kind(uses)
        if len(uses) < 2 or kind is Kind.CONSTANT:
            continue
        groups: dict[object, list[Use]] = {}
        uniform = _is_uniform(value)
        for use in uses:
            groups.setdefault(_group(use, uniform), []).append(use)
        keeper = next(group for group in groups.values() if _first_kind(group) is kind)
        for group in groups.values():
            if group is not keeper:
                originals[_give_copy(value, group, names)] = value.name or ""
    return originals


def _first_kind(uses: list[Use]) -> Kind:
    kinds = {_kind(use) for use in uses}
    return next((kind for kind in Kind if kind in kinds), Kind.CONSTANT)


def _kind(use: Use) -> Kind:
    return _KINDS.get(use.role, Kind.PARAMETER)


def _is_uniform(value: ir.Value) -> bool:
    assert value.const_value is not None
    return is_uniform(tensor_array(value.const_value))


def _group(use: Use, uniform: bool) -> object:
    """Nodes that share a weight are one layer, applied several times."""
    if not uniform:
        return use.role if _kind(use) is Kind.STATISTIC else None
    if _kind(use) is Kind.CONSTANT:
        return use.role
    weight = use.node.inputs[1] if use.index > 1 else None
    shared = weight and origin(weight)
    return use.role, shared if shared is not None and not _is_uniform(shared) else use.node


def _give_copy(initializer: ir.Value, uses: list[Use], names: Names) -> str:
    """The nodes between the initializer and its uses are copied too, unless they serve no other."""
    graph, tensor = initializer.graph, initializer.const_value
    assert graph is not None and tensor is not None
    name = names.fresh(f"{initializer.name}.{uses[0].role}")
    copy = ir.val(name, const_value=ir.Tensor(tensor_array(tensor).copy(), tensor.dtype, name=name))
    aliases = [_reroute(use, copy, names) for use in uses]
    if (alias := aliases[0]) is not None and not alias.is_graph_output() and _only_use(alias, copy):
        _take_name(copy, alias)
    graph.register_initializer(copy)
    return copy.name or ""


def _reroute(use: Use, copy: ir.Value, names: Names) -> ir.Value | None:
    """Returns the output of the Identity that now reads the copy, if there is one."""
    node, index = use.node, use.index
    while (value := node.inputs[index]) is not None and (step := value.producer()) is not None:
        if sum(len(output.uses()) + output.is_graph_output() for output in step.outputs) > 1:
            outputs = [
                ir.Value(name=names.fresh(each.name or "copy"), type=each.type, shape=each.shape)
                for each in step.outputs
            ]
            name = names.fresh(step.name or step.op_type)
            twin = ir.node(step.op_type, step.inputs, step.attributes, outputs=outputs, name=name)
            step.prepend(twin)
            node.replace_input_with(index, outputs[step.outputs.index(value)])
            step = twin
        node, index = step, 0
    node.replace_input_with(index, copy)
    return node.outputs[0] if node.op_type == "Identity" else None


def _only_use(alias: ir.Value, copy: ir.Value) -> bool:
    return [use.node for use in copy.uses()] == [alias.producer()]


def _take_name(copy: ir.Value, alias: ir.Value) -> None:
    """PyTorch's legacy exporter keeps a merged tensor's name on an Identity."""
    alias.replace_all_uses_with(copy)
    discard(alias.producer())
    copy.name = alias.name
