"""Batch, instance, group and layer normalisation, and their kin."""

from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing, norm_bounds, shape_rules
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.reference import normalization

_FIRST_OPSET_WITH_GROUP_SCALES_BY_CHANNEL = 21
_END = 2**63 - 1


def _trailing_axes(op: Builder, node: Node) -> list[int]:
    rank, axis = op.rank(node.x), node["axis"]
    decline_if(not -rank <= axis < rank, "its axis is out of range")
    return list(range(axis % rank, rank))


def _moments(op: Builder, x: ir.Value, axes: list[int]) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Returns the mean, the deviations from it, and the variance."""
    mean = op("ReduceMean", x, axes)
    deviation = x - mean
    return mean, deviation, op("ReduceMean", deviation * deviation, axes)


def _inverse_deviation(op: Builder, node: Node, variance: ir.Value) -> ir.Value:
    return op("Reciprocal", op("Sqrt", variance + node["epsilon"]))


def _standardized(op: Builder, node: Node, x: ir.Value, axes: list[int]) -> ir.Value:
    _, deviation, variance = _moments(op, x, axes)
    return deviation * _inverse_deviation(op, node, variance)


def _layer_norm(op: Builder, node: Node) -> list[ir.Value]:
    mean, deviation, variance = _moments(op, node.x, _trailing_axes(op, node))
    inv_std = _inverse_deviation(op, node, variance)
    y = deviation * inv_std * node.input(1)
    return [y + bias if (bias := node.optional(2)) else y, mean, inv_std][: len(node.outputs)]


def _batch_norm(op: Builder, node: Node) -> list[ir.Value]:
    """Serves the forms that conversion leaves. Before opset 9, parameters may vary by cell too."""
    rank, shape = op.rank(node.x), op.shape(node.input(3))
    following = range(min(1 + op.rank(node.input(1)), rank), rank)
    scale, bias, mean, variance = (
        op("Unsqueeze", each, [axis - 1 for axis in following]) if following else each
        for each in node.operands()[1:]
    )
    old = node.opset < normalization.FIRST_OPSET_WITH_TRAINING_MODE
    if not (any(each.name for each in node.outputs[1:]) if old else node["training_mode"]):
        return [(node.x - mean) * (_inverse_deviation(op, node, variance) * scale) + bias]
    mean, deviation, variance = _moments(op, node.x, [0, *following])
    inv_std, kept = _inverse_deviation(op, node, variance), node["momentum"]
    mean, variance, saved = (op("Reshape", each, shape) for each in (mean, variance, inv_std))
    running = [node.input(at) * kept + new * (1 - kept) for at, new in ((3, mean), (4, variance))]
    return [deviation * (inv_std * scale) + bias, *running, mean, saved][: len(node.outputs)]


def _lrn(op: Builder, node: Node) -> ir.Value:
    size, rank = node["size"], op.rank(node.x)
    decline_if(size < 1 or rank < 2, "it has no window of channels")
    pads = [0] * 2 * rank
    pads[1], pads[rank + 1] = (size - 1) // 2, size // 2
    squares = op("Pad", node.x * node.x, pads)
    shifted = (op("Slice", squares, [at], [at + 1 - size or _END], [1]) for at in range(size))
    divisor = op("Sum", *shifted) * (node["alpha"] / size) + node["bias"]
    return node.x * op("Pow", divisor, -node["beta"])


def _rms_norm(op: Builder, node: Node) -> ir.Value:
    square = op("ReduceMean", node.x * node.x, _trailing_axes(op, node))
    return node.x * _inverse_deviation(op, node, square) * node.input(1)


def _mean_variance_norm(op: Builder, node: Node) -> ir.Value:
    """Standardizes X. ONNX adds its fixed epsilon to the deviation, and not to the variance."""
    axes = list(node["axes"])
    deviation = node.x - op("ReduceMean", node.x, axes)
    return deviation / (op("Sqrt", op("ReduceMean", deviation * deviation, axes)) + 1e-9)


def _instance_norm(op: Builder, node: Node) -> ir.Value:
    shape, parameters = op.sizes(node.x), node.operands()[1:]
    fits = shape[2:] and all(op.sizes(value) == shape[1:2] for value in parameters)
    decline_if(not fits or shape[1] == 0, "its parameters may not fit")
    scale, bias = (op.reshape(value, (shape[1], *[1] * len(shape[2:]))) for value in parameters)
    return _standardized(op, node, node.x, list(range(2, len(shape)))) * scale + bias


def _group_norm(op: Builder, node: Node) -> ir.Value:
    """Standardizes each group of channels. Before opset 21, the parameters are by group too."""
    shape, groups = op.sizes(node.x), node["num_groups"]
    if not shape[1:] or not isinstance(shape[1], int) or not 0 < groups <= shape[1]:
        raise Declined("its channels are not fixed, or fewer than its groups")
    members = shape[1] // groups
    width = members if node.opset >= _FIRST_OPSET_WITH_GROUP_SCALES_BY_CHANNEL else 1
    fits = all(op.sizes(value) == (groups * width,) for value in node.operands()[1:])
    decline_if(not fits or shape[1] % groups != 0, "its parameters may not fit")
    cut = op.concat(
        op.shape(node.x, [0]), [groups, members], op.shape(node.x, range(2, len(shape)))
    )
    x, column = op("Reshape", node.x, cut, allowzero=1), (groups, width, *[1] * len(shape[2:]))
    scale, bias = (op.reshape(value, column) for value in node.operands()[1:])
    y = _standardized(op, node, x, list(range(2, len(shape) + 1))) * scale + bias
    return op.reshape_like(y, node.x)


def _lp_norm(op: Builder, node: Node) -> ir.Value:
    decline_if(node["p"] not in (1, 2), "p is neither 1 nor 2")
    norm = op("ReduceL1" if node["p"] == 1 else "ReduceL2", node.x, [node["axis"]])
    return node.x / op("Where", op("Equal", norm, 0.0), 1.0, norm)


class _Standardized:
    """X with zero mean and unit variance along some axes, and the way back through that.

    The closed form needs two reductions, where the decomposition's gradient would need three.
    """

    def __init__(self, op: GradientBuilder, node: Node, x: ir.Value, axes: Sequence[int]) -> None:
        self._op, self._axes = op, list(axes)
        deviation = x - self._mean(x)
        variance = self._mean(deviation * deviation)
        self._std = op("Sqrt", variance + node.attributes.get("epsilon", 1e-05))
        self.value = deviation / self._std

    def backward(self, dvalue: ir.Value) -> ir.Value:
        along = self.value * self._mean(dvalue * self.value)
        return (dvalue - self._mean(dvalue) - along) / self._std

    def through_statistics(self, dmean: ir.Value | None, dinv_std: ir.Value | None) -> ir.Value:
        """Returns the gradient of X from those of its mean and its inverse deviation."""
        op, total = self._op, dmean or self._op.value(0.0)
        if dinv_std is not None:
            total = total - self.value * (dinv_std / (self._std * self._std))
        return total / op.count(self.value, self._axes)

    def _mean(self, value: ir.Value) -> ir.Value:
        return self._op("ReduceMean", value, self._axes)


def _by_channel(
    op: GradientBuilder, node: Node, x: ir.Value, dy: ir.Value, rank: int
) -> list[ir.Value]:
    """Returns the gradients of a norm whose statistics, scale and bias differ along axis 1."""
    normal, others = _Standardized(op, node, x, range(2, rank)), [0, *range(2, rank)]
    dx = normal.backward(dy * op("Unsqueeze", node.input(1), others))
    return [dx, *(op.sum(each, others, keepdims=0) for each in (dy * normal.value, dy))]


def _instance_norm_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return _by_channel(op, node, node.x, dy, op.rank(node.x))


def _group_norm_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    groups = node.attributes["num_groups"]
    if node.opset < _FIRST_OPSET_WITH_GROUP_SCALES_BY_CHANNEL:
        x, dy = (op("Reshape", each, [0, groups, -1]) for each in (node.x, dy))
        dx, *others = _by_channel(op, node, x, dy, 3)
        return [op.reshape_like(dx, node.x), *others]
    shape = op.concat([0, groups], op.shape(node.x, [1]) / groups, [-1])
    x, dy = (op("Reshape", each, shape) for each in (node.x, dy))
    normal = _Standardized(op, node, x, [2, 3])
    dx = normal.backward(dy * op("Reshape", node.input(1), [groups, -1, 1]))
    sums = [op.sum(each, [0, 3], keepdims=0) for each in (dy * normal.value, dy)]
    return [op.reshape_like(dx, node.x), *(op("Reshape", each, [-1]) for each in sums)]


def _layer_norm_gradient(
    op: GradientBuilder,
    node: Node,
    dy: ir.Value | None,
    dmean: ir.Value | None = None,
    dinv_std: ir.Value | None = None,
) -> Gradients:
    dy = dy or op.expand_like(0.0, node.x)
    axis, scale, bias = node.attributes.get("axis", -1), node.input(1), node.optional(2)
    axes = range(axis, 0 if axis < 0 else op.rank(node.x))
    normal = _Standardized(op, node, node.x, axes)
    dscale = op.sum_to(dy * normal.value, scale)
    dx = normal.backward(dy * scale)
    if dmean or dinv_std:
        dx = dx + normal.through_statistics(dmean, dinv_std)
    return [dx, dscale, bias and op.sum_to(dy, bias)]


# A normalisation of each group of channels in each example.
_by_groups = kind(
    Trait.NORMALIZES,
    parameters={1: "scale", 2: "shift"},
    mixes=mixing.all_but_batch,
    reference=normalization.group_norm,
    bound=norm_bounds.GroupedNorm(trailing=False).bound,
)

RECORDS = (
    Record(
        "LRN",
        Trait.SPREADS_NAN,
        shape_rule=shape_rules.like_input,
        mixes=mixing.all_but_batch,
        decomposition=_lrn,
        reference=normalization.lrn,
        bound=Bound(norm_bounds.lrn_error, norm_bounds.lrn_spread),
        example={"size": 3, "alpha": 0.5},
    ),
    Record(
        "BatchNormalization",
        Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift", 3: "mean", 4: "variance"},
        mixes=mixing.all_but_batch,
        decomposition=_batch_norm,
        reference=normalization.batch_norm,
    ),
    _by_groups(
        "GroupNormalization",
        decomposition=_group_norm,
        gradient=_group_norm_gradient,
        example={"num_groups": 2},
    ),
    _by_groups(
        "InstanceNormalization", decomposition=_instance_norm, gradient=_instance_norm_gradient
    ),
    Record(
        "LayerNormalization",
        Trait.FAST_IN_ORT | Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift"},
        mixes=mixing.trailing_axes,
        decomposition=_layer_norm,
        gradient=_layer_norm_gradient,
        reference=normalization.layer_norm,
        bound=norm_bounds.GroupedNorm(trailing=True).bound,
    ),
    Record(
        "RMSNormalization",
        Trait.FAST_IN_ORT | Trait.NORMALIZES,
        parameters={1: "scale"},
        mixes=mixing.trailing_axes,
        decomposition=_rms_norm,
        reference=normalization.rms_norm,
    ),
    Record(
        "LpNormalization",
        Trait.NORMALIZES,
        mixes=mixing.one_axis(-1),
        decomposition=_lp_norm,
        reference=normalization.lp_norm,
    ),
    Record(
        "MeanVarianceNormalization",
        Trait.NORMALIZES,
        decomposition=_mean_variance_norm,
        reference=normalization.mean_variance_norm,
        example={"axes": [0, 2, 3]},  # ONNX's checker cannot expand it without them.
    ),
)
