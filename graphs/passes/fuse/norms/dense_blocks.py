"""Takes the copies out of a block whose every layer normalises a Concat of all the earlier results.

Gathering:  Split(a)ᵢ + Split(b)ᵢ, for each part i of b → Split(a[…, :n] + b)ᵢ
Gradients:  Split(BatchNormGrad(…) + r) → BatchNormGrad(…, R=r, split=m)
Parts:      BatchNorm(Concat(a, b)) → BatchNorm(a, X1=b)

The gradient of such a norm reads the first channels of the block's longest Concat, so the shorter
ones need not exist. All of this is for channels-last tensors.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    discard,
    has_one_use,
    is_standard,
    is_used,
    operand,
    operands,
    optional,
    set_attributes,
    set_input,
)
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.ir.provenance import add_origins
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.fused_forms import add_output, fused_form, make_fused, port_of
from ortgrad.graphs.passes.steps import is_step
from ortgrad.opset.batch_norm.fused import FUSED_BATCH_NORM, FUSED_BATCH_NORM_GRAD
from ortgrad.opset.batch_norm.parts import LATER_PARTS, MOST_PARTS
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import NARROW_TYPES
from ortgrad.opset.core.operator import Operator
from ortgrad.opset.core.shapes import ValueInfo

_R = port_of(FUSED_BATCH_NORM_GRAD, "R")
_X1 = port_of(FUSED_BATCH_NORM, LATER_PARTS[0])
# The kernels take rows of at least two of the widest vectors at full speed.
_LEAST_CHANNELS = 32

_Parts = tuple[ir.Value, ...]


class SplitSumGathering(Pass):
    """Matches a Split whose parts are each added to the first parts of an earlier one."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._seen: set[ir.Node] = set()

    def matches(self, node: ir.Node) -> bool:
        if not along_channels(self.editor, node, "Split"):
            return False
        self._seen.add(node)
        return all(has_one_use(v) and is_step(v.consumers()[0], "Add") for v in node.outputs)

    def rewrite(self, node: ir.Node) -> None:
        editor, own = self.editor, operand(node, 0)
        sums = [value.consumers()[0] for value in node.outputs]
        others = [
            operand(add, add.inputs[0] is v) for add, v in zip(sums, node.outputs, strict=True)
        ]
        earlier = others[0].producer()
        if earlier is None or earlier is node or earlier not in self._seen:
            raise Declined("the other terms are no parts of an earlier Split")
        first = list(earlier.outputs[: len(others)]) == others and all(map(has_one_use, others))
        decline_if(not first, "the other terms are not that Split's first parts")
        alike = all(map(editor.same_shape, others, node.outputs))
        types = {value.dtype for value in (*others, own, *(add.outputs[0] for add in sums))}
        decline_if(not alike or len(types) > 1, "the types or shapes may differ")
        decline_if(not _is_norm(own.producer(), FUSED_BATCH_NORM_GRAD), "no norm can add them")
        sizes = _channels(editor, earlier.outputs)

        count, head = len(others), operand(earlier, 0)
        if rest := earlier.outputs[count:]:
            head, *parts = self._split(earlier, head, [sum(sizes[:count]), *sizes[count:]])
            for new, old in zip(parts, rest, strict=True):
                editor.take_over(new, old)
        editor.known[head] = editor.known[own]
        total = editor.builder(node, *sums).step("Add", head, own, dtype=own.dtype)
        for new, add in zip(self._split(node, total, sizes[:count]), sums, strict=True):
            editor.take_over(new, add.outputs[0])
            discard(add)

    def _split(self, anchor: ir.Node, value: ir.Value, sizes: list[int]) -> list[ir.Value]:
        op = self.editor.builder(anchor)
        parts = op.several(len(sizes), "Split", value, sizes, axis=-1)
        self._seen.update(filter(None, [parts[0].producer()]))
        return parts


class NormGradientFusion(Pass):
    """Matches the gradient of a batch norm, and lets it do the Add and the Split after it."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._places = Places(editor.graph)

    def matches(self, node: ir.Node) -> bool:
        if fused_form(node) is not FUSED_BATCH_NORM_GRAD or not has_one_use(node.outputs[0]):
            return False
        (user,) = node.outputs[0].consumers()
        return is_step(user, "Add") or self._halves(node, user)

    def rewrite(self, node: ir.Node) -> None:
        if is_step(user := node.outputs[0].consumers()[0], "Add"):
            self._add(node, user)
        if has_one_use(node.outputs[0]) and self._halves(
            node, user := node.outputs[0].consumers()[0]
        ):
            make_fused(node)
            set_attributes(node, split=_channels(self.editor, user.outputs)[1])
            self.editor.take_over(
                add_output(self.editor, node, "dX1", ValueInfo()), user.outputs[1]
            )
            self.editor.absorb(node, user)

    def _add(self, node: ir.Node, add: ir.Node) -> None:
        editor, dx = self.editor, node.outputs[0]
        other = operand(add, add.inputs[0] is dx)
        source = other.producer()
        waits = source is not None and self._places[source] >= self._places[node]
        decline_if(waits or optional(node, _R) is not None, "the other term comes too late")
        fits = editor.same_shape(dx, other) and dx.dtype == other.dtype == add.outputs[0].dtype
        decline_if(not fits, "the types or shapes may differ")
        decline_if(editor.strict and dx.dtype in NARROW_TYPES, "strict math keeps both roundings")
        make_fused(node)
        set_input(node, _R, other)
        editor.absorb(node, add)

    def _halves(self, node: ir.Node, user: ir.Node) -> bool:
        splits = along_channels(self.editor, user, "Split") and len(user.outputs) == 2
        fits = splits and _is_norm(node, FUSED_BATCH_NORM_GRAD) and all(map(is_used, user.outputs))
        return fits and _are_wide(self.editor, user.outputs)


class ConcatNormFusion(Pass):
    """Matches the Concats that norms read, and those that extend one of these."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._places = Places(editor.graph)
        self._leaves: dict[ir.Value, _Parts] = {}
        for node in editor.graph:
            if along_channels(editor, node, "Concat"):
                first, *others = operands(node)
                users = node.outputs[0].consumers()
                if first in self._leaves or any(_is_norm(v, FUSED_BATCH_NORM) for v in users):
                    self._leaves[node.outputs[0]] = (*self._leaves.get(first, [first]), *others)
        # For each first part, these are the Concats that start with it, the longest first.
        self._blocks: dict[ir.Value, list[ir.Value]] = {}
        for value in sorted(self._leaves, key=lambda each: -len(self._leaves[each])):
            self._blocks.setdefault(self._leaves[value][0], []).append(value)
        self._kept: set[ir.Value] = set()

    def matches(self, node: ir.Node) -> bool:
        return bool(node.outputs) and node.outputs[0] in self._leaves

    def rewrite(self, node: ir.Node) -> None:
        joined = node.outputs[0]
        parts = self._parts(joined)
        if list(parts) != operands(node):
            old = operand(node, 0).producer()
            node.resize_inputs(len(parts))
            for index, part in enumerate(parts):
                node.replace_input_with(index, part)
            discard(old)
        self._kept.add(joined)
        decline_if(len(parts) > MOST_PARTS, "it has too many parts")
        decline_if(not _are_wide(self.editor, parts), "a part has too few channels")
        norms, wider = [], {}
        for user, index in joined.uses():
            if index == 0 and _is_norm(user, FUSED_BATCH_NORM):
                norms.append(user)
            elif index == 1 and _is_norm(user, FUSED_BATCH_NORM_GRAD):
                wider[user] = self._longer(joined, user)
            else:
                decline_if(index != 0 or not self.matches(user), f"{user.name!r} needs it whole")

        self._kept.remove(joined)
        for gradient, longer in wider.items():
            make_fused(gradient)
            set_attributes(gradient, x_is_wider=1)
            gradient.replace_input_with(1, longer)
        for norm in norms:
            make_fused(norm)
            add_origins(norm, [node])
            for port, part in (*enumerate(parts[1:], _X1), (0, parts[0])):
                set_input(norm, port, part)
        discard(node)

    def _parts(self, joined: ir.Value) -> _Parts:
        """Returns the fewest tensors that make up the Concat. The first may be a shorter one."""
        leaves = self._leaves[joined]
        for other in self._blocks[leaves[0]]:
            start = self._leaves[other]
            if other in self._kept and start == leaves[: len(start)]:
                return (other, *leaves[len(start) :])
        return leaves

    def _longer(self, joined: ir.Value, user: ir.Node) -> ir.Value:
        """Returns the longest later Concat that starts with this one, and is ready for `user`."""
        leaves, places = self._leaves[joined], self._places
        for other in self._blocks[leaves[0]]:
            extends = self._leaves[other][: len(leaves)] == leaves
            if extends and places.of(joined) < places.of(other) < places.get(user, 0):
                return other
        raise Declined("a gradient needs it")


def along_channels(editor: Editor, node: ir.Node | None, op_type: str) -> bool:
    """Whether the node is a Concat or a Split along the last of several axes."""
    if node is None or not is_standard(node, op_type):
        return False
    rank = len(editor.shape(node.outputs[0]) or ())
    return rank > 1 and node.attributes.get_int("axis", 0) in (-1, rank - 1)


def _is_norm(node: ir.Node | None, operator: Operator) -> bool:
    fits = node is not None and fused_form(node) is operator
    return fits and node is not None and bool(node.attributes.get_int("channels_last"))


def _channels(editor: Editor, values: Sequence[ir.Value]) -> list[int]:
    sizes = [(editor.shape(value) or (None,))[-1] for value in values]
    counts = [size for size in sizes if isinstance(size, int)]
    decline_if(counts != sizes, "its parts are not fixed numbers of channels")
    return counts


def _are_wide(editor: Editor, values: Sequence[ir.Value]) -> bool:
    sizes = ((editor.shape(value) or (None,))[-1] for value in values)
    return all(isinstance(size, int) and size >= _LEAST_CHANNELS for size in sizes)
