"""Error bounds for the normalisations. All but that of LRN follow from batch norm's."""

import math

import numpy as np

from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array
from ortgrad.opset.standard.bounds import (
    LIBRARY_ERROR,
    Bound,
    Errors,
    Evaluation,
    add,
    by_corners,
    without,
)
from ortgrad.opset.standard.reference.normalization import lrn_divisor

_DEFAULT_EPSILON = 1e-5


def batch_norm_spread(node: Evaluation, errors: Errors) -> list[Array]:
    if not node.attributes.get("training_mode") or 0 not in errors or node.input(0).size == 0:
        return by_corners(node, errors)
    axis, x = -1 if node.attributes.get("channels_last") else 1, node.input(0)

    def rows(array: Array) -> Array:
        return np.moveaxis(np.broadcast_to(array, x.shape), axis, 0).reshape(x.shape[axis], -1)

    normal, mean, variance, inv_std = _spread(node, rows(x), rows(errors[0]))
    scaled = (normal * np.abs(node.input(1))[:, None]).reshape(np.moveaxis(x, axis, 0).shape)
    fresh = abs(1 - node.attributes.get("momentum", 0.9))
    from_x = [np.moveaxis(scaled, 0, axis), fresh * mean, fresh * variance, mean, inv_std]
    return add(from_x, by_corners(node, without(errors, 0)))


class GroupedNorm:
    """Bounds a normalisation of the trailing axes, as in layer norm, or of groups of channels."""

    def __init__(self, *, trailing: bool) -> None:
        self._trailing, self.bound = trailing, Bound(self.arithmetic, self.spread)

    def arithmetic(self, node: Evaluation) -> list[Array]:
        rows = self._rows(node, node.input(0))
        one, zero = np.ones(len(rows)), np.zeros(len(rows))
        attributes = {"epsilon": _epsilon(node), "training_mode": 1}
        inputs = [rows[None], one, zero, zero, one]
        normal, _, _, mean, inv_std = BATCH_NORM_MIXED.arithmetic_errors(attributes, inputs)
        y, *others = self._outputs(node, normal, mean, inv_std)
        bias = self._parameter_size(node, 2) if node.optional(2) is not None else 0
        return [y + 3 * UNIT_ROUNDOFF * (np.abs(node.outputs[0]) + bias), *others]

    def spread(self, node: Evaluation, errors: Errors) -> list[Array]:
        total = by_corners(node, without(errors, 0))
        if 0 not in errors:
            return total
        rows = self._rows(node, node.input(0)), self._rows(node, errors[0])
        normal, mean, _, inv_std = _spread(node, *rows)
        return add(total, self._outputs(node, normal, mean, inv_std))

    def _rows(self, node: Evaluation, array: Array) -> Array:
        shape = node.input(0).shape
        if self._trailing:
            groups = math.prod(shape[: node.attributes.get("axis", -1)])
        else:
            groups = shape[0] * node.attributes.get("num_groups", shape[1])
        return np.broadcast_to(array, shape).reshape(groups, -1)

    def _parameter_size(self, node: Evaluation, index: int) -> Array:
        """Returns the size of the scale or the bias, in a shape that broadcasts to X."""
        values, shape = np.abs(node.input(index)), node.input(0).shape
        if self._trailing:
            return values
        return np.repeat(values, shape[1] // values.size).reshape(-1, *[1] * (len(shape) - 2))

    def _outputs(self, node: Evaluation, normal: Array, mean: Array, inv_std: Array) -> list[Array]:
        y = normal.reshape(node.input(0).shape) * self._parameter_size(node, 1)
        pairs = zip((mean, inv_std), node.outputs[1:], strict=False)
        return [y, *(np.resize(error, output.shape) for error, output in pairs)]


def lrn_error(node: Evaluation) -> list[Array]:
    """Bounds LRN. ORT and Caffe slide their sum along the channels, so it keeps earlier errors.

    Each step adds one square and takes one away. That rounds two partial sums, which are no larger
    than those of two neighbouring windows together, and each square's products.
    """
    call = node.call
    divisor, beta = lrn_divisor(call, np.square(call.x)), abs(call.attributes["beta"])
    sizes = np.abs(divisor - call.attributes["bias"]) + abs(call.attributes["bias"])
    whole_windows = (call.attributes["size"] + 3) * np.maximum(sizes, sizes[:, :1])
    error = UNIT_ROUNDOFF * (whole_windows + 5 * sizes.cumsum(1))
    power = LIBRARY_ERROR * (1 + beta * np.abs(np.log(divisor))) + 2 * UNIT_ROUNDOFF
    return [np.abs(node.outputs[0]) * (power + _power_change(divisor, error, beta))]


def lrn_spread(node: Evaluation, errors: Errors) -> list[Array]:
    call = node.call
    size, beta = np.abs(call.x), call.attributes["beta"]
    divisor, most = (lrn_divisor(call, np.square(each)) for each in (size, size + errors[0]))
    change = _power_change(divisor, np.abs(most - divisor), abs(beta))
    return [(errors[0] + (size + errors[0]) * change) / divisor**beta]


def _power_change(base: Array, error: Array, exponent: float) -> Array:
    """Bounds the relative change of a power of either sign, if its base may be off by `error`."""
    return np.asarray(np.maximum(1 - error / base, 0) ** -exponent - 1)


def _epsilon(node: Evaluation) -> float:
    return float(node.attributes.get("epsilon", _DEFAULT_EPSILON))


def _spread(node: Evaluation, rows: Array, error: Array) -> tuple[Array, Array, Array, Array]:
    """Returns first-order errors of the normalised values, mean, variance and inverse deviation."""
    rows = np.asarray(rows, np.float64)
    deviation = np.abs(rows - rows.mean(1, keepdims=True))
    inv_std = 1 / np.sqrt(rows.var(1) + _epsilon(node))
    mean, variance = error.mean(1), (2 * deviation * error + error**2).mean(1)
    inv_std_error = inv_std**3 * variance / 2
    normal = (error + mean[:, None]) * inv_std[:, None] + deviation * inv_std_error[:, None]
    return normal, mean, variance, inv_std_error
