"""Row selection: layer norm and softmax of the last axis, and their gradients → one kernel each.

A gradient is standard ONNX, so it is found by its formula, as is a layer norm before opset 17.
All sums run along the last axis:

    n · scale + bias                           → LayerNorm(x, scale, bias)
    (dy - Σ dy·y) · y                          → RowSoftmaxGrad(dy, y)
    (g - mean(g) - n · mean(g·n)) / s          → LayerNormGrad(dy, x, scale)
      with g = dy·scale, n = d / s, d = x - mean(x) and s = √(mean(d·d) + epsilon)

The sums of dy·n and of dy over all the other axes become further outputs of LayerNormGrad, and
a residual that is added to its result becomes a further input.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    constant,
    has_one_use,
    is_standard,
    is_used,
    operand,
    operands,
    optional,
)
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.select.selection import require_no_codes
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.table import attributes_of
from ortgrad.opset.rows.operators import LAYER_NORM, LAYER_NORM_GRAD, ROW_SOFTMAX, ROW_SOFTMAX_GRAD
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.kernels import if_accepted, require_float32

# The kernels put the elements of one row in a vector's lanes, which a shorter row would not fill.
_SHORTEST_ROW = 16
_OTHER_FORMULA = "it is another formula"


class RowSelection(Pass):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._places = Places(editor.graph)
        self._parts: list[ir.Node] = []  # The nodes of the formula that is being matched.

    def matches(self, node: ir.Node) -> bool:
        if node.domain != "" or node.outputs[0] in self.editor.on_host:
            return False
        match node.op_type:
            case "LayerNormalization" | "Softmax":
                return True
            case "Mul":
                return _subtracts(operand(node, 0), "ReduceSum")
            case "Add":
                return _scaled_quotient(node) is not None
            case "Div":
                return _subtracts(operand(node, 0), "Mul")
        return False

    def rewrite(self, node: ir.Node) -> None:
        shape, self._parts = self.editor.shape(node.outputs[0]), []
        if not shape:
            raise Declined("its rank is unknown")
        require_no_codes(node)
        require_float32([node.outputs[0], *operands(node)])
        decline_if(isinstance(shape[-1], int) and shape[-1] < _SHORTEST_ROW, "its rows are short")
        if node.op_type == "Mul":
            self._softmax_gradient(node)
        elif node.op_type == "Add":
            self._spelled_layer_norm(node)
        elif node.op_type == "Div":
            self._layer_norm_gradient(node, len(shape))
        else:
            self._forward(node, len(shape))

    def _forward(self, node: ir.Node, rank: int) -> None:
        view, (x, *parameters) = Node.of(node, self.editor.opset), operands(node)
        decline_if(view["axis"] not in (-1, rank - 1), "its rows are not the last axis")
        decline_if(any(map(is_used, node.outputs[1:])), "its other outputs are used")
        self._require_rows(x, parameters)
        operator = LAYER_NORM if parameters else ROW_SOFTMAX
        attributes = {"epsilon": view["epsilon"]} if parameters else {}
        y = if_accepted(self.editor.builder(node), operator, [x, *parameters], attributes)
        self._replace(node, y, node)

    def _spelled_layer_norm(self, node: ir.Node) -> None:
        scaled = _scaled_quotient(node)
        assert scaled is not None
        bias = next((value for value in operands(node) if value is not scaled), scaled)
        normal, scale = sorted(self._split(scaled, "Mul"), key=_is_quotient, reverse=True)
        x, _, epsilon = self._normalized(normal)
        decline_if(not self.editor.same_shape(x, node.outputs[0]), "it may broadcast")
        self._require_rows(x, [scale, bias])
        parts = {node, *self._parts}
        decline_if(
            not all(parts.issuperset(each.successors()) for each in self._parts),
            "a part has other uses",
        )
        op = self.editor.builder(node, *self._parts)
        self._replace(
            node, if_accepted(op, LAYER_NORM, [x, scale, bias], {"epsilon": epsilon}), node
        )

    def _normalized(self, normal: ir.Value) -> tuple[ir.Value, ir.Value, float]:
        """Returns x, s and epsilon, if the value is n."""
        deviation, std = self._split(normal, "Div")
        variance, floor = self._split(self._split(std, "Sqrt")[0], "Add")
        squares = self._reduced(variance, "ReduceMean")
        if is_standard(squares.producer(), "Pow"):
            base, exponent = self._split(squares, "Pow")
            decline_if(base is not deviation or self.editor.number(exponent) != 2, _OTHER_FORMULA)
        else:
            decline_if(self._split(squares, "Mul") != [deviation] * 2, _OTHER_FORMULA)
        x, epsilon = self._centered(deviation), self.editor.number(floor)
        if epsilon is None or not 0 <= epsilon < 1:
            raise Declined("its epsilon is no small constant")
        return x, std, epsilon

    def _softmax_gradient(self, node: ir.Node) -> None:
        difference, y = operands(node)
        dy, dot = self._split(difference, "Sub")
        decline_if(self._split(self._reduced(dot, "ReduceSum"), "Mul") != [dy, y], _OTHER_FORMULA)
        decline_if(not self.editor.same_shape(dy, y), "an operand may be broadcast")
        op = self.editor.builder(node, *self._parts)
        self._replace(node, op.ours(ROW_SOFTMAX_GRAD, [dy, y], {})[0], node)

    def _layer_norm_gradient(self, node: ir.Node, rank: int) -> None:
        rest, std = operands(node)
        centered, along = self._split(rest, "Sub")
        scaled = self._centered(centered)
        dy, scale = self._split(scaled, "Mul")
        normal, projection = self._split(along, "Mul")
        products = self._split(self._reduced(projection, "ReduceMean"), "Mul")
        x, divisor, epsilon = self._normalized(normal)
        decline_if(products != [scaled, normal] or divisor is not std, _OTHER_FORMULA)
        decline_if(not self.editor.same_shape(x, dy, node.outputs[0]), "it may broadcast")
        self._require_rows(x, [scale])

        terms = [user for user in normal.consumers() if is_standard(user, "Mul")]
        terms = [user for user in terms if operands(user) == [dy, normal]]
        ready = max(self._places.of(value) for value in (dy, x, scale))
        sums = {
            user: port
            for port, value in [*((1, term.outputs[0]) for term in terms), (2, dy)]
            for user in value.consumers()
            if self._axes(user, "ReduceSum", 0) == list(range(rank - 1))
            and self._places[user] > ready
        }
        first = min([node, *sums], key=self._places.__getitem__)
        last, residual = self._residual(node, first)
        op = self.editor.builder(first, node, last, *sums, *terms, *self._parts)
        results = op.ours(
            LAYER_NORM_GRAD, [dy, x, scale, residual], {"epsilon": epsilon}, outputs=3
        )
        for old, port in ({last: 0} | sums).items():
            self._replace(old, results[port], first)

    def _residual(self, node: ir.Node, first: ir.Node) -> tuple[ir.Node, ir.Value | None]:
        """Returns the Add after a node and its other operand, if that is there before `first`."""
        y = node.outputs[0]
        for user in y.consumers() if has_one_use(y) else ():
            for other in operands(user) if is_standard(user, "Add") else ():
                ready = self._places.of(other) < self._places[first]
                if other is not y and ready and self.editor.same_shape(y, other):
                    return user, other
        return node, None

    def _replace(self, node: ir.Node, value: ir.Value, neighbour: ir.Node) -> None:
        """Replaces a node by a result of a new one, which stands in front of `neighbour`."""
        producer = value.producer()
        assert producer is not None
        self._places[producer] = self._places[neighbour]
        self.editor.replace(node, value)

    def _require_rows(self, x: ir.Value, parameters: list[ir.Value]) -> None:
        row = (self.editor.shape(x) or ())[-1:]
        fits = all(self.editor.shape(value) == row for value in parameters)
        decline_if(not fits, "a parameter may not have the shape of a row")

    def _split(self, value: ir.Value, op_type: str) -> list[ir.Value]:
        """Returns the operands of the node that made the value, which must be of this type."""
        node = value.producer()
        if node is None or not is_standard(node, op_type):
            raise Declined(_OTHER_FORMULA)
        self._parts.append(node)
        return operands(node)

    def _reduced(self, value: ir.Value, op_type: str) -> ir.Value:
        """Returns the tensor whose last axis was reduced to the value."""
        x = self._split(value, op_type)[0]
        last = len(self.editor.shape(x) or ()) - 1
        decline_if(self._axes(self._parts[-1], op_type, 1) != [last], "it sums along other axes")
        return x

    def _centered(self, value: ir.Value) -> ir.Value:
        """Returns x, if the value is x - mean(x)."""
        x, mean = self._split(value, "Sub")
        decline_if(self._reduced(mean, "ReduceMean") is not x, _OTHER_FORMULA)
        return x

    def _axes(self, node: ir.Node, op_type: str, keepdims: int) -> list[int] | None:
        """Returns the axes of a reduction, if it is of this kind and names some."""
        if not is_standard(node, op_type) or attributes_of(node).get("keepdims", 1) != keepdims:
            return None
        return reduced_axes(self.editor, node)


def reduced_axes(editor: Editor, node: ir.Node) -> list[int] | None:
    """Returns the axes of a reduction, if it names some."""
    given, rank = constant(optional(node, 1)), len(editor.shape(operand(node, 0)) or ())
    axes = attributes_of(node).get("axes") if given is None else given.ravel().tolist()
    return sorted(axis + rank * (axis < 0) for axis in axes) if axes else None


def _subtracts(value: ir.Value, op_type: str) -> bool:
    node = value.producer()
    return bool(
        node and is_standard(node, "Sub") and is_standard(operand(node, 1).producer(), op_type)
    )


def _is_quotient(value: ir.Value) -> bool:
    node = value.producer()
    return bool(node and is_standard(node, "Div") and _subtracts(operand(node, 0), "ReduceMean"))


def _scaled_quotient(add: ir.Node) -> ir.Value | None:
    """Returns the operand of a sum that could be n · scale."""
    for value in operands(add):
        node = value.producer()
        if node and is_standard(node, "Mul") and any(map(_is_quotient, operands(node))):
            return value
    return None
