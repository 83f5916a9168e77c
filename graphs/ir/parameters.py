"""Tells trainable parameters from constants and running statistics, by the role that they play.

Everything here works on standard nodes and on ours, in the main graph.
"""

import dataclasses
import enum
import re

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import discard, fed_inputs
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.numerics import is_float
from ortgrad.opset.core.table import has_trait, parameter_roles, read_inputs, record_of
from ortgrad.opset.core.traits import Trait


class Kind(enum.Enum):
    """An initializer of several kinds counts as the first of them."""

    PARAMETER = "parameter"
    STATISTIC = "running statistic"
    CONSTANT = "constant"


_KINDS = {"mean": Kind.STATISTIC, "variance": Kind.STATISTIC, "constant": Kind.CONSTANT}
_FOLDED_CONSTANT = re.compile(r"val_\d+")  # What PyTorch's dynamo exporter names them.


@dataclasses.dataclass(frozen=True)
class _Use:
    node: ir.Node
    index: int
    role: str

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.role, Kind.PARAMETER)


def classify(model: ir.Model) -> dict[ir.Value, Kind]:
    """The kind of every float initializer, in the model's order."""
    return {value: _first_kind(uses) for value, uses in _uses(model).items()}


def trainable(model: ir.Model) -> list[ir.Value]:
    return [value for value, kind in classify(model).items() if kind is Kind.PARAMETER]


def origin(value: ir.Value) -> ir.Value | None:
    """The initializer of which a value is only a cast, a copy or a rearrangement."""
    while (node := value.producer()) is not None and _is_transparent(node) and node.inputs[0]:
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
    for value, uses in _uses(model).items():
        kind = _first_kind(uses)
        if len(uses) < 2 or kind is Kind.CONSTANT:
            continue
        groups: dict[object, list[_Use]] = {}
        uniform = _is_uniform(value)
        for use in uses:
            groups.setdefault(_group(use, uniform), []).append(use)
        keeper = next(group for group in groups.values() if _first_kind(group) is kind)
        for group in groups.values():
            if group is not keeper:
                originals[_give_copy(value, group, names)] = value.name or ""
    return originals


def _first_kind(uses: list[_Use]) -> Kind:
    kinds = {use.kind for use in uses}
    return next((kind for kind in Kind if kind in kinds), Kind.CONSTANT)


def _is_transparent(node: ir.Node) -> bool:
    """Whether it hands on its first input, which then plays the role of what comes out."""
    cuts_or_repeats = has_trait(node, Trait.KEEPS_AXES) and record_of(node).data == 1
    return bool(node.inputs) and (
        cuts_or_repeats or has_trait(node, Trait.CASTS | Trait.REARRANGES)
    )


def _is_uniform(value: ir.Value) -> bool:
    assert value.const_value is not None
    flat = tensor_array(value.const_value).ravel()
    return bool((flat == flat[:1]).all())


def _uses(model: ir.Model) -> dict[ir.Value, list[_Use]]:
    uses: dict[ir.Value, list[_Use]] = {
        value: []
        for value in model.graph.initializers.values()
        if value.const_value is not None and is_float(value.const_value.dtype.numpy())
    }
    origins, computed = {value: value for value in uses}, _computed_weights(model)
    settings = _computed_settings(model)
    for node in model.graph:
        for index, value in enumerate(read_inputs(node)):
            if value is None or value not in origins:
                continue
            if index == 0 and _is_transparent(node):
                origins.update(dict.fromkeys(node.outputs, origins[value]))
            elif index == 0 and _centres(node) and node.outputs[0] in computed:
                uses[origins[value]].append(_Use(node, index, "weight"))
            elif settings.issuperset(node.outputs) and not parameter_roles(node):
                uses[origins[value]].append(_Use(node, index, "constant"))
            else:
                uses[origins[value]].append(_Use(node, index, _role(node, index, origins[value])))
    return uses


def _computed_weights(model: ir.Model) -> set[ir.Value | None]:
    """The values on the way from an initializer to a layer that standardises its weight first."""
    fed: set[ir.Value | None] = set(fed_inputs(model.graph))
    for node in model.graph:
        if not fed.isdisjoint(node.inputs):
            fed.update(node.outputs)
    found: set[ir.Value | None] = set()
    for node in reversed(model.graph):
        roles = parameter_roles(node)
        found |= {v for index, v in enumerate(node.inputs) if roles.get(index) == "weight"} - fed
        passes = has_trait(node, Trait.SCALES) or _centres(node) or _is_transparent(node)
        if passes and not found.isdisjoint(node.outputs):
            found.update(node.inputs[:1])
    return found


def _computed_settings(model: ir.Model) -> set[ir.Value]:
    """The values that end up only in settings, such as the scales of a Resize."""
    found: set[ir.Value] = set()

    def is_setting(node: ir.Node, index: int) -> bool:
        data = 1 if has_trait(node, Trait.RESIZES) else record_of(node).data
        return (data is not None and index >= data) or found.issuperset(node.outputs)

    for node in reversed(model.graph):
        for value in node.outputs:
            uses = () if value.is_graph_output() else value.uses()
            if uses and all(is_setting(*use) for use in uses):
                found.add(value)
    return found


def _centres(node: ir.Node) -> bool:
    return node.op_type == "Sub" or has_trait(node, Trait.NORMALIZES)


def _role(node: ir.Node, index: int, initializer: ir.Value) -> str:
    assert initializer.const_value is not None
    rank, size = len(initializer.const_value.shape), initializer.const_value.size
    if rank == 0 or size == 0 or _stands_for_no_affine(node, initializer):
        return "constant"
    if roles := parameter_roles(node):
        return roles.get(index, "constant")
    if node.op_type == "Add" and (size > 1 or _follows_product(node)):
        is_mask = np.isinf(tensor_array(initializer.const_value)).any()
        return "constant" if is_mask else "bias"
    if size > 1 and (node.op_type == "Mul" or (node.op_type, index) == ("Div", 0)):
        return "scale"
    is_table = node.op_type == "Concat" or (node.op_type, index) == ("Gather", 0)
    return "embedding" if is_table and rank > 1 else "constant"


def _follows_product(node: ir.Node) -> bool:
    return any(value and has_trait(value.producer(), Trait.CONTRACTS) for value in node.inputs)


def _stands_for_no_affine(node: ir.Node, initializer: ir.Value) -> bool:
    """ONNX demands a scale and a bias even of a layer that has none, so exporters make them up."""
    made_up = _FOLDED_CONSTANT.fullmatch(initializer.name or "") is not None
    return has_trait(node, Trait.NORMALIZES) and made_up and _is_uniform(initializer)


def _group(use: _Use, uniform: bool) -> object:
    """Nodes that share a weight are one layer, applied several times."""
    if not uniform:
        return use.role if use.kind is Kind.STATISTIC else None
    if use.kind is Kind.CONSTANT:
        return use.role
    weight = use.node.inputs[1] if use.index > 1 else None
    shared = weight and origin(weight)
    return use.role, shared if shared is not None and not _is_uniform(shared) else use.node


def _give_copy(initializer: ir.Value, uses: list[_Use], names: Names) -> str:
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


def _reroute(use: _Use, copy: ir.Value, names: Names) -> ir.Value | None:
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
