"""Which axes an operator mixes: along them, a result depends on other positions than its own.

A rule is given a node's attributes, what is known of its inputs, and the index of one input. It
returns the mixed axes of that input, which may count from the end. A rule need not name an axis
whose size the operator changes, because shape analysis shows that.
"""

from collections.abc import Callable, Collection

from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.standard.shape_rules import Inputs, listed, slice_settings

MixingRule = Callable[[Attributes, Inputs, int], Collection[int]]


def _from(first: int, inputs: Inputs, index: int) -> range:
    return range(len(inputs[index].shape))[first:]


def nothing(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    return ()


def all_but_batch(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """The rule of a layer that takes a batch of images, and weights."""
    return _from(1 if index == 0 else 0, inputs, index)


def all_but_shared_batch(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """The rule of an operator whose inputs all have the batch as their first axis."""
    return _from(1 if len({each.shape[0] for each in inputs}) == 1 else 0, inputs, index)


def one_axis(default: int) -> MixingRule:
    """Returns the rule of an operator that works along the attribute `axis` of its first input."""
    return lambda attributes, inputs, index: () if index else [attributes.get("axis", default)]


def gathered_elements(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """Mixes the data's `axis`, and any other on which data and indices cannot pair by position."""
    pairs = enumerate(zip(inputs[0].shape, inputs[1].shape, strict=True))
    axis = _from(0, inputs, 0)[attributes.get("axis", 0)]
    return [at for at, (data, indices) in pairs if (index == 0 if at == axis else data != indices)]


def quantized(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """Mixes the axes along which the scale can differ: `axis`, or all if it varies by block."""
    if index or len(inputs[1].shape) > 1:
        return _from(0, inputs, index)
    return [attributes.get("axis", 1)] if inputs[1].shape else ()


def trailing_axes(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    return _from(0 if index else attributes.get("axis", -1), inputs, index)


def matrices(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    return _from(0 if index else -2, inputs, index)


def matmul(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    return _from(-2 if index else -1, inputs, index)[:1]


def gemm(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    inner = [0 if attributes.get("transA") else 1, 1 if attributes.get("transB") else 0]
    return inner[index : index + 1]


def cumulative(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    axis = inputs[1].values
    return axis if index == 0 and axis and isinstance(axis[0], int) else _from(0, inputs, index)


def sliced(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """Mixes each axis whose step is not 1, since a backward slice can reverse a whole axis."""
    _, _, axes, steps = slice_settings(attributes, inputs)
    if index or axes is None or None in axes:
        return _from(0, inputs, index)
    return [axis for axis, step in zip(axes, steps, strict=True) if step != 1]


def padded(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """Mixes each axis that is padded at its start, since pads of opposite signs shift it."""
    pads, every = listed(attributes, "pads", inputs, 1), _from(0, inputs, index)
    axes = listed(attributes, "axes", inputs, 3)
    if index or pads is None or axes is None or None in axes:
        return every
    return [axis for axis, begin in zip(axes or every, pads, strict=False) if begin != 0]
