"""Attention selection: Softmax(alpha · Q·Kᵀ + bias + mask) · V → FusedAttention(Q, K, V, ...).

The nodes of its gradient become one FusedAttentionGrad at the same time, so no tensor of the
scores' size is left. Both take over the nodes that only move the heads, on either side.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.graphs.ir.editing import is_standard, operands
from ortgrad.graphs.ir.editor import Editor, EditorBuilder
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.select.attention_parts import (
    Addend,
    AttentionParts,
    ScoreGradient,
    Scores,
)
from ortgrad.graphs.passes.select.rows import reduced_axes
from ortgrad.graphs.passes.select.selection import require_no_codes
from ortgrad.graphs.passes.select.views import Matrices, Tracer, is_join, is_writable
from ortgrad.opset.core.builder import is_spellable
from ortgrad.opset.core.errors import Declined, InputError, decline_if
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.operator import Operator
from ortgrad.opset.core.shapes import Shape, ValueInfo, element_count
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.rows.attention import FUSED_ATTENTION, FUSED_ATTENTION_GRAD, WIDEST_HEAD_ON_GPU
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.kernels import require_float32

# Fewer queries do not repay the copying of the keys and values.
_FEWEST_QUERIES = 8
# The scales of the two directions are the same constants, multiplied in another order.
_SAME_SCALE = 1e-12
_OTHER_FORMULA = "its gradient is another formula"


class AttentionSelection(Pass):
    def __init__(self, editor: Editor, *, gpu: bool) -> None:
        super().__init__(editor)
        self._gpu = gpu
        self._tracer = Tracer(editor, casts=True)
        self._places = Places(editor.graph)

    def matches(self, node: ir.Node) -> bool:
        return is_standard(node, "Softmax") and node.outputs[0] not in self.editor.on_host

    def rewrite(self, node: ir.Node) -> None:
        shape = self.editor.shape(node.outputs[0]) or ()
        decline_if(len(shape) < 3, "it has no batch of matrices")
        along_rows = Node.of(node, self.editor.opset)["axis"] in (-1, len(shape) - 1)
        decline_if(not along_rows, "its rows are not the last axis")
        decline_if(isinstance(shape[-2], int) and shape[-2] < _FEWEST_QUERIES, "it has few queries")
        require_float32(node.outputs)
        parts = AttentionParts(self.editor, self._tracer, node)
        for each in (*parts.nodes, *(product.nodes[0] for product in parts.products)):
            require_no_codes(each)
        calls = _Attention(self.editor, self._tracer, parts, shape).calls()
        for call in calls if self._gpu else ():
            self._require_tensor_cores(call, parts)
        for call in calls:
            self._add(call)

    def _require_tensor_cores(self, call: "_Call", parts: AttentionParts) -> None:
        """Without them, a GPU would spend longer on the repeated products than on stored scores.

        They round both factors, so the graph must have done so too.
        """
        dtype, gradient = call.data_type(), parts.gradient
        decline_if(dtype == FLOAT32, "its data is float32")
        for product in (*parts.products, *(gradient.products if gradient else ())):
            for factor in map(self._tracer.start, operands(product.nodes[0])):
                rounded = any(at.value.dtype == dtype for at in self._tracer.backwards(factor))
                decline_if(not rounded, "its weights or their gradient stay in float32")
        for at in call.data.values():
            width = at.shape[at.view.axes[-1]]
            fits = isinstance(width, int) and width <= WIDEST_HEAD_ON_GPU
            decline_if(not fits, "its heads may be too wide for the registers")

    def _add(self, call: "_Call") -> None:
        """Adds the node in front of the first one that it replaces."""
        first = min(call.replaced(), key=self._places.__getitem__)
        sources = filter(None, (at.value.producer() for at in call.data.values()))
        ready = all(self._places[source] <= self._places[first] for source in sources)
        decline_if(not ready, "a result is needed before all the operands are there")
        op = self.editor.builder(first, *call.replaced(), *call.nodes)
        results = call.emit(op)
        self._places.update(dict.fromkeys(op.nodes, self._places[first]))
        for old, new in results.items():
            self.editor.replace(old, new)


class _Call:
    """A node that is to be added: its operands, and the values that its results replace."""

    def __init__(self, editor: Editor, operator: Operator, attention: "_Attention") -> None:
        self._editor, self._operator, self._attention = editor, operator, attention
        self.data: dict[str, Matrices] = dict(attention.data)
        self.attributes: dict[str, Any] = dict(attention.attributes)
        self.results: dict[str, Matrices] = {}
        self.dbias: ir.Node | None = None
        self.nodes: list[ir.Node] = []  # Those whose work it does.

    def replaced(self) -> list[ir.Node]:
        return [
            *filter(None, (at.value.producer() for at in self.results.values())),
            *filter(None, [self.dbias]),
        ]

    def finish(self, nodes: Sequence[ir.Node]) -> "_Call":
        """Declines unless the operator accepts it."""
        for port, at in self.data.items():
            self.attributes |= at.view.attributes(port)
        moved = (node for at in (*self.data.values(), *self.results.values()) for node in at.nodes)
        self.nodes += [*nodes, *moved]
        known = {port: ValueInfo(FLOAT32, at.shape) for port, at in self.data.items()}
        known |= self._attention.known()
        try:
            inputs = [known.get(port.name) for port in self._operator.inputs]
            outputs = self._operator.infer(self.attributes, inputs)
        except InputError as error:
            raise Declined(str(error)) from error
        for made, output in zip(self._operator.outputs, outputs, strict=True):
            wanted = self.results[made.name].shape if made.name in self.results else output.shape
            fits = self._attention.with_keys(wanted) == self._attention.with_keys(output.shape)
            decline_if(not fits, "an operand may be broadcast")
        return self

    def emit(self, op: EditorBuilder) -> dict[ir.Node, ir.Value]:
        """Returns the new value for each node that is replaced."""
        dtype, operator = self.data_type(), self._operator
        shared: dict[tuple[ir.Value, Shape], ir.Value] = {}
        inputs = self._attention.others(op)
        for port, at in self.data.items():
            if (at.value, at.shape) not in shared:
                shared[at.value, at.shape] = op.cast(at.read(op), dtype)
            inputs[port] = shared[at.value, at.shape]
        ordered = [inputs.get(port.name) for port in operator.inputs]
        outputs = op.ours(operator, ordered, self.attributes, len(operator.outputs))
        named = dict(zip((port.name for port in operator.outputs), outputs, strict=True))
        values = [at.written(op, named[port]) for port, at in self.results.items()]
        if self.dbias:
            values.append(op.reshape(named["dBias"], op.sizes(self.dbias.outputs[0])))
        return dict(zip(self.replaced(), values, strict=True))

    def data_type(self) -> ir.DataType:
        """The type is narrow only if that rounds nothing that the graph did not round."""
        dtype, *others = {at.value.dtype for at in self.data.values()}
        rounds = all(
            any(node.outputs[0].dtype == dtype for node in at.nodes) for at in self.results.values()
        )
        return dtype if dtype and rounds and not others else FLOAT32


class _Attention:
    """Turns the parts into calls. It changes nothing in the graph, and may decline."""

    def __init__(self, editor: Editor, tracer: Tracer, parts: AttentionParts, shape: Shape) -> None:
        self._editor, self._tracer, self._parts, self._shape = editor, tracer, parts, shape
        scores, gradient = parts.scores, parts.gradient
        q, k = tracer.source(scores.left), tracer.source(scores.right)
        forward = [each for each in parts.products if not each.transposed]
        self._dv = [each for each in parts.products if each.transposed]
        decline_if(len(forward) > 1 or len(self._dv) > 1, "its weights meet several matrices")
        decline_if(any(each.scale != 1 for each in parts.products), "its weights are scaled")
        decline_if(bool(self._dv) and not gradient, "only its values have a gradient")
        self._forward = forward[0] if forward else None
        values = self._forward.right if self._forward else gradient and gradient.dw.right
        if not values:
            raise Declined("its weights meet no values")
        self.data = {"Q": q, "K": k, "V": tracer.source(values, scales=False)}
        keys, tokens = scores.shape[-1], self._editor.shape(values.value) or ()
        decline_if(
            keys != shape[-1] and keys != tokens[values.view.axes[-2]], "its mask may add keys"
        )
        self._alpha = scores.scale * q.scale * k.scale
        self._addends = self._named_addends(scores)
        mask = self._addends.get("mask")
        self.attributes = {
            "alpha": self._alpha,
            "gain": parts.gain,
            "zero_nan": int(parts.is_nan is not None),
            "mask_repeats": int(mask is not None and len(mask.after) > len(shape)),
        }

    def calls(self) -> list[_Call]:
        gradient = self._parts.gradient
        calls = [self._gradient_call(gradient)] if gradient else []
        if self._forward:
            y = self._tracer.destination(self._forward.result, scales=False)
            calls.append(call := _Call(self._editor, FUSED_ATTENTION, self))
            call.results["Y"], call.attributes["y_axes"] = y, y.result_axes
            call.finish([*self._parts.nodes, *self._forward.nodes])
        return calls

    def with_keys(self, shape: Shape | None) -> Shape:
        """Spells the number of keys in one way. A mask cannot add any, since each needs a value."""
        masked, keys = self._shape[-1], self._parts.scores.shape[-1]
        return tuple(keys if size == masked else size for size in shape or ())

    def known(self) -> dict[str, ValueInfo]:
        """Describes the inputs that `others` gives."""
        known = {
            port: ValueInfo(FLOAT32, self._addend_shape(each))
            for port, each in self._addends.items()
        }
        if kept := self._parts.kept:
            decline_if(self._editor.shape(kept) != self._shape, "its dropout may broadcast")
        return known

    def others(self, op: EditorBuilder) -> dict[str, ir.Value]:
        """Returns the inputs besides the data."""
        inputs = {"kept": self._parts.kept} if self._parts.kept else {}
        for port, addend in self._addends.items():
            value, shape = addend.value, self._addend_shape(addend)
            if addend.fill:
                value = op.cast(value if addend.keeps else op("Not", value))
                inputs["fill"] = op.reshape(addend.fill, ())
            inputs[port] = _with_shape(op, value, shape)
        return inputs

    def _named_addends(self, scores: Scores) -> dict[str, Addend]:
        """Only a mask may select, or meet the scores with their first axis cut in two."""
        named, shape = dict[str, Addend](), scores.shape
        for addend in scores.addends:
            decline_if("mask" in named, "an addend follows its mask")
            decline_if(self._editor.shape(addend.value) is None, "the rank of an addend is unknown")
            if plain := addend.before == shape and len(addend.after) == len(shape):
                shape = addend.after
            else:
                cut = addend.before == addend.after and addend.after[2:] == shape[1:]
                first, period, *_ = own = _padded(self._editor, addend)
                repeats = cut and first == 1 and isinstance(period, int) and is_spellable(own)
                decline_if(not repeats, "an addend meets the scores in another shape")
            named["bias" if plain and not named and not addend.fill else "mask"] = addend
        decline_if(shape != self._shape, "its scores are rearranged")
        return named

    def _addend_shape(self, addend: Addend) -> Shape:
        return _padded(self._editor, addend)[-len(self._shape) :]

    def _gradient_call(self, gradient: ScoreGradient) -> _Call:
        tracer, call = self._tracer, _Call(self._editor, FUSED_ATTENTION_GRAD, self)
        dy = tracer.source(gradient.dw.left, scales=False)
        whole = tuple(dy.shape[axis] for axis in dy.view.axes)[:-1] == self._shape[:-1]
        decline_if(not whole, "dY may be broadcast")
        call.data["dY"] = dy
        values = tracer.source(gradient.dw.right, scales=False)
        decline_if(gradient.dw.scale != 1 or not values.is_at(self.data["V"]), _OTHER_FORMULA)

        starts: dict[str, Matrices] = {}
        scales: dict[str, float] = {}  # What each result must gain on its way.
        products = [("dK" if each.transposed else "dQ", each) for each in gradient.products]
        for port, product in [*products, *(("dV", each) for each in self._dv)]:
            right = tracer.source(product.right, scales=port != "dV")
            wanted = call.data[{"dQ": "K", "dK": "Q", "dV": "dY"}[port]]
            decline_if(port in starts or not right.is_at(wanted), _OTHER_FORMULA)
            starts[port] = product.result
            scales[port] = 1 if port == "dV" else self._alpha / (product.scale * right.scale)
        ends = self._stacked(starts) or {
            port: tracer.destination(at) for port, at in starts.items()
        }
        for port, at in ends.items():
            decline_if(
                not math.isclose(at.scale, scales[port], rel_tol=_SAME_SCALE), _OTHER_FORMULA
            )
        for port in ("dQ", "dK", "dV"):
            axes = ends[port].result_axes if port in ends else range(len(self._shape))
            call.attributes[f"{port.lower()}_axes"] = list(axes)
        call.results = dict(ends)
        if "dQ" in ends and (picks := ends["dQ"].view.picks):
            (axis,) = picks
            call.attributes["stack"] = [
                axis,
                *(ends[port].view.picks[axis] for port in ("dQ", "dK", "dV")),
            ]
            call.results = {"dQ": ends["dQ"]}
            call.nodes += [node for at in ends.values() for node in at.nodes]
        call.dbias = gradient.dbias and self._checked_dbias(gradient.dbias)
        decline_if(not call.replaced(), _OTHER_FORMULA)
        nodes = [node for each in (*gradient.products, *self._dv) for node in each.nodes]
        return call.finish([*gradient.nodes, *nodes, *(() if self._forward else self._parts.nodes)])

    def _stacked(self, starts: Mapping[str, Matrices]) -> dict[str, Matrices] | None:
        """Returns the three gradients in the latest value of which they are the only slices."""
        paths = {
            port: {at.value: at for at in self._tracer.forwards(start)}
            for port, start in starts.items()
        }
        reached = {value for path in paths.values() for value in path}
        for value in reversed(paths["dQ"]) if len(paths) == 3 else ():
            ends = {port: path[value] for port, path in paths.items() if value in path}
            joins = (node for at in ends.values() for node in at.nodes if is_join(node))
            data = (operands(node)[: 1 if node.op_type == "Pad" else None] for node in joins)
            alone = all(map(reached.issuperset, data))
            views = [at.view for at in ends.values()]
            picks = sorted(pick for view in views for pick in view.picks.items())
            axis = picks[0][0] if picks else 0
            if (
                alone
                and not has_trait(value.producer(), Trait.RESHAPES)
                and picks == [(axis, index) for index in range(3)]
                and all(is_writable(at) and at.shape[axis] == 3 for at in ends.values())
                and len({at.shape for at in ends.values()}) == 1
                and all(len(view.picks) == 1 for view in views)
            ):
                return ends
        return None

    def _checked_dbias(self, total: ir.Node) -> ir.Node:
        decline_if("bias" not in self._addends, "its mask has a gradient")
        shape, result = (
            self._addend_shape(self._addends["bias"]),
            self._editor.shape(total.outputs[0]),
        )
        axes = reduced_axes(self._editor, total) or ()
        summed = tuple(1 if axis in axes else size for axis, size in enumerate(self._shape))
        fits = result is not None and (result == shape or is_spellable(result))
        decline_if(summed != shape or not fits or element_count(shape) is None, _OTHER_FORMULA)
        return total


def _with_shape(op: EditorBuilder, value: ir.Value, shape: Shape) -> ir.Value:
    """Adds or removes leading axes of size 1."""
    missing = len(shape) - op.rank(value)
    if is_spellable(shape) or not missing:
        return op.reshape(value, shape)
    return op("Unsqueeze", value, list(range(missing)))


def _padded(editor: Editor, addend: Addend) -> Shape:
    shape = editor.shape(addend.value) or ()
    return (1,) * (len(addend.after) - len(shape)) + shape
