"""The shape rules of the standard operators whose sizes need arithmetic.

A rule is given a node's attributes and what is known of its inputs, and returns the shape of each
output. It runs only if the rank of every data input is known. A size that it cannot tell is None.
It may raise any of `MALFORMED` for a node that ORT would refuse. An operator without a rule gets
ONNX's own inference, which only copies dynamic sizes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ortgrad.opset.conv.problem import SAME_MODES, count_windows
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.shapes import LONGEST_LIST, Dim, Shape, ValueInfo, broadcast
from ortgrad.opset.core.sizes import (
    Integer,
    as_extent,
    complexity,
    exact_quotient,
    is_nonnegative,
    minimum,
)
from ortgrad.opset.resize.nearest import scaled_dim

# An omitted input is None, and every size in the shape of another is an `Integer`.
Inputs = Sequence[Any]
Shapes = list[Shape | None]
ShapeRule = Callable[[Attributes, Inputs], Shapes]

# The analysis adds the number of the node's outputs to its attributes, under this name.
OUTPUT_COUNT = "output count"
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# Exporters write this number, or a larger one, for "to the end of the axis".
_FAR = 2**31 - 1


def listed(attributes: Attributes, name: str, inputs: Inputs, index: int) -> Any:
    """Returns a setting that older opsets give as an attribute, and newer ones as an input.

    It is empty if it was left out. An item that is not known is None, and so is the whole list if
    its length is not known.
    """
    given: ValueInfo | None = inputs[index] if index < len(inputs) else None
    if given is None:
        return tuple(attributes.get(name, ()))
    if given.values is not None:
        return given.values
    length = given.shape[0] if given.shape else None
    return (None,) * length if isinstance(length, int) and length <= LONGEST_LIST else None


def _replaced(shape: Shape, axes: Sequence[Any] | None, sizes: Callable[[int, Any], Dim]) -> Shapes:
    """Replaces each of `axes` by `sizes(its place in the list, its old size)`."""
    if axes is None or None in axes:
        return [(None,) * len(shape)]
    result = list(shape)
    for place, axis in enumerate(axes):
        result[axis] = sizes(place, shape[axis])
    return [tuple(result)]


def like_input(attributes: Attributes, inputs: Inputs) -> Shapes:
    return [inputs[0].shape]


def elementwise(attributes: Attributes, inputs: Inputs) -> Shapes:
    return [broadcast(each.shape for each in inputs if each)]


def matmul(attributes: Attributes, inputs: Inputs) -> Shapes:
    a, b = inputs[0].shape, inputs[1].shape
    leading, columns = broadcast([a[:-2], b[:-2]]), b[-1:] if len(b) > 1 else ()
    return [None if leading is None else (*leading, *a[-2:-1], *columns)]


def filled(attributes: Attributes, inputs: Inputs) -> Shapes:
    return [listed(attributes, "shape", inputs, 0)]


def expand(attributes: Attributes, inputs: Inputs) -> Shapes:
    return [broadcast([inputs[0].shape, listed(attributes, "shape", inputs, 1)])]


def arange(attributes: Attributes, inputs: Inputs) -> Shapes:
    start, limit, step = (each.values[0] if each.values else None for each in inputs)
    if not (isinstance(start, Integer) and isinstance(limit, Integer) and isinstance(step, int)):
        return [(None,)]
    return [(_steps(start, limit, step) if step > 0 else _steps(limit, start, -step),)]


def reshape(attributes: Attributes, inputs: Inputs) -> Shapes:
    x, target = inputs[0].shape, listed(attributes, "shape", inputs, 1)
    if target is None:
        return [None]
    count, result = math.prod(x), list(target)
    for axis, size in enumerate(target):
        if size is None or (isinstance(size, int) and size != 0):
            continue
        if attributes.get("allowzero"):
            result[axis] = size if is_nonnegative(size) else None
        elif size == 0 or (size,) == x[axis : axis + 1]:
            result[axis] = x[axis]
        # A size that turns out to be 0 copies the input's. If it divides the number of elements,
        # that can only happen to an empty tensor.
        elif not is_nonnegative(size) or exact_quotient(count, size) is None:
            result[axis] = None
    if -1 in result and None not in result:
        others = math.prod(size for size in result if size != -1)
        rest = exact_quotient(count, others)
        rounds = rest is None and isinstance(others, int) and not isinstance(count, int)
        result[result.index(-1)] = count // others if rounds else rest
    return [tuple(result)]


def flatten(attributes: Attributes, inputs: Inputs) -> Shapes:
    x, axis = inputs[0].shape, attributes.get("axis", 1)
    return [(math.prod(x[:axis]), math.prod(x[axis:])) if abs(axis) <= len(x) else None]


def squeeze(attributes: Attributes, inputs: Inputs) -> Shapes:
    """Drops the listed axes. As in ORT and unlike ONNX, an empty list means all of size 1."""
    x, axes = inputs[0].shape, listed(attributes, "axes", inputs, 1)
    if axes is None or not all(isinstance(each, int) for each in axes or x):
        return [(None,) * (len(x) - len(axes)) if axes else None]
    gone = {range(len(x))[axis] for axis in axes} or {i for i, size in enumerate(x) if size == 1}
    return [tuple(size for axis, size in enumerate(x) if axis not in gone)]


def concat(attributes: Attributes, inputs: Inputs) -> Shapes:
    """Adds up the sizes along `axis`, and keeps the simplest formula for each other axis.

    Those must agree in any run, as a U-Net's `H` and `2 * (H // 2)` must.
    """
    columns = list(zip(*(each.shape for each in inputs), strict=True))
    result = [min(sizes, key=complexity) for sizes in columns]
    result[attributes["axis"]] = sum(columns[attributes["axis"]])
    return [tuple(result)]


def split(attributes: Attributes, inputs: Inputs) -> Shapes:
    x, axis, count = inputs[0].shape, attributes.get("axis", 0), attributes[OUTPUT_COUNT]
    parts = listed(attributes, "split", inputs, 1)
    if parts == ():
        part = (x[axis] + count - 1) // count
        last = x[axis] - part * (count - 1) if "num_outputs" in attributes else part
        parts = [*[part] * (count - 1), last]
    return [(*x[:axis], size, *x[axis:][1:]) for size in parts or [None] * count]


def tile(attributes: Attributes, inputs: Inputs) -> Shapes:
    x = inputs[0].shape
    repeats = listed(attributes, "repeats", inputs, 1) or [None] * len(x)
    return [tuple(None if n is None else n * size for size, n in zip(x, repeats, strict=True))]


def pad(attributes: Attributes, inputs: Inputs) -> Shapes:
    x, pads = inputs[0].shape, listed(attributes, "pads", inputs, 1)
    axes = pads and listed(attributes, "axes", inputs, 3)
    axes = range(len(x)) if axes == () else axes

    def padded(place: int, size: Integer) -> Dim:
        begin, end = pads[place], pads[place + len(axes)]
        return None if begin is None or end is None else size + begin + end

    return _replaced(x, axes, padded)


def slice_settings(attributes: Attributes, inputs: Inputs) -> tuple[Any, ...]:
    """Returns the starts, ends, axes and steps. The axes are None if the lists are not known."""
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (listed(attributes, n, inputs, i) for i, n in enumerate(names, 1))
    if None in (starts, ends, axes, steps):
        return starts, ends, None, steps
    return starts, ends, axes or range(len(starts)), steps or (1,) * len(starts)


def sliced(attributes: Attributes, inputs: Inputs) -> Shapes:
    starts, ends, axes, steps = slice_settings(attributes, inputs)
    return _replaced(
        inputs[0].shape, axes, lambda i, size: _slice_length(size, starts[i], ends[i], steps[i])
    )


def slice_range(size: int, start: int, end: int, step: int) -> range | None:
    """Returns the positions that a Slice takes, or None where ORT and ONNX disagree."""
    if step > 0:
        return range(size)[start:end:step]
    # Python would take nothing from a start before the axis, but ONNX moves it onto the axis.
    return None if end >= _FAR else range(size)[max(start, -size) : end : step]


def _slice_length(size: Integer, start: Any, end: Any, step: Any) -> Dim:
    if start is None or end is None or not isinstance(step, int):
        return None
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        positions = slice_range(size, start, end, step)
        return None if positions is None else len(positions)
    if step < 0:
        whole = start == -1 and isinstance(end, int) and end <= -_FAR
        return _steps(0, as_extent(size), -step) if whole else None
    first, last = (_position(index, as_extent(size)) for index in (start, end))
    return None if first is None or last is None else _steps(first, last, step)


def _position(index: Integer, size: Integer) -> Integer | None:
    """Counts a negative index from the end, and clamps the result to the axis."""
    if isinstance(index, int) and abs(index) >= _FAR:
        return size if index > 0 else 0
    if is_nonnegative(index):
        return minimum(index, size)
    return as_extent(size - minimum(-index, size)) if is_nonnegative(-index - 1) else None


def _steps(start: Integer, end: Integer, step: int) -> Integer:
    return (end - minimum(start, end) + step - 1) // step


def depth_to_space(attributes: Attributes, inputs: Inputs) -> Shapes:
    (n, c, h, w), block = inputs[0].shape, attributes["blocksize"]
    return [(n, c // block**2, h * block, w * block)]


def space_to_depth(attributes: Attributes, inputs: Inputs) -> Shapes:
    (n, c, h, w), block = inputs[0].shape, attributes["blocksize"]
    return [(n, c * block**2, h // block, w // block)]


def resize(attributes: Attributes, inputs: Inputs) -> Shapes:
    """Applies the sizes or the scales. Before opset 11, the scales are the second input."""
    x = inputs[0].shape
    axes = attributes.get("axes") or range(len(x))
    scales = listed(attributes, "scales", inputs, 1 if len(inputs) < 3 else 2)
    sizes = listed(attributes, "sizes", inputs, 3)
    if sizes and attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        return _replaced(x, axes, lambda place, size: sizes[place])
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    plain = scales and not crops
    return _replaced(x, axes, lambda i, size: scaled_dim(size, scales[i]) if plain else None)


def _windows(attributes: Attributes, kernel: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Returns the reach, the stride and the two pads of each spatial axis."""
    rank = len(kernel)
    strides, gaps = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = attributes.get("pads") or [0] * 2 * rank
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True)]
    return list(zip(reaches, strides, pads[:rank], pads[rank:], strict=True))


def conv(attributes: Attributes, inputs: Inputs) -> Shapes:
    x, w = inputs[0].shape, inputs[1].shape
    windows = _windows(attributes, attributes.get("kernel_shape") or w[2:])
    sizes = [
        count_windows(size, reach, stride, pads, attributes.get("auto_pad", ""), False)
        for size, (reach, stride, *pads) in zip(x[2:], windows, strict=True)
    ]
    return [(x[0], w[0], *sizes)]


def conv_transpose(attributes: Attributes, inputs: Inputs) -> Shapes:
    x, w = inputs[0].shape, inputs[1].shape
    windows = _windows(attributes, attributes.get("kernel_shape") or w[2:])
    extras = attributes.get("output_padding") or [0] * len(windows)
    sizes = []
    for size, (reach, stride, begin, end), extra in zip(x[2:], windows, extras, strict=True):
        if attributes.get("auto_pad") in SAME_MODES:  # Runtimes disagree on a wider stride.
            sizes.append(size * stride if is_nonnegative(reach + extra - stride) else None)
        else:
            sizes.append((size - 1) * stride + reach + extra - begin - end)
    sizes = attributes.get("output_shape", sizes)[-len(sizes) :]
    return [(x[0], w[1] * attributes.get("group", 1), *sizes)]


def pool(attributes: Attributes, inputs: Inputs) -> Shapes:
    """Counts windows as ORT does. Before opset 22, ONNX counts one that starts in the padding."""
    x, windows = inputs[0].shape, _windows(attributes, attributes["kernel_shape"])
    auto_pad, ceil_mode = attributes.get("auto_pad", ""), bool(attributes.get("ceil_mode"))
    sizes: list[Dim] = [
        count_windows(size, reach, stride, pads, auto_pad, ceil_mode) or 1
        for size, (reach, stride, *pads) in zip(x[2:], windows, strict=True)
    ]
    if auto_pad in SAME_MODES and max(attributes.get("dilations") or [1]) > 1:
        sizes = [None] * len(sizes)  # ORT departs from ONNX there.
    return [(*x[:2], *sizes)] * 2


def may_overhang(attributes: Attributes) -> bool:
    """Whether a pool can find one window on a short axis where its size's formula gives none."""
    auto_pad, ceil_mode = attributes.get("auto_pad", ""), bool(attributes.get("ceil_mode"))
    try:
        windows = _windows(attributes, attributes["kernel_shape"])
        return any(
            not is_nonnegative(count_windows(1, reach, stride, pads, auto_pad, ceil_mode) - 1)
            for reach, stride, *pads in windows
            if stride > 1
        )
    except MALFORMED:
        return False
