"""Turns the targets of a data set into those that a loss takes."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ortgrad.graphs.training.run.targets import SUM_TOLERANCE, TensorInfo
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array, is_float
from ortgrad.tools.data.masks import VOID, covers, nearest
from ortgrad.tools.data.pictures import PictureFormat, Size, resized
from ortgrad.tools.data.rows import Rows, is_small
from ortgrad.tools.data.source import Source
from ortgrad.tools.text import some


def class_names(source: Source) -> list[str] | None:
    """Returns the name of each class number, if the data names its classes."""
    if source.class_names is not None or source.targets.dtype.kind != "U":
        return source.class_names
    return sorted({name for each in source.targets.chunks() for name in each.ravel().tolist()})


def targets_for_loss(
    source: Source,
    names: Sequence[str] | None,
    form: PictureFormat | None,
    wanted: TensorInfo,
    ignore_index: int,
    output_size: Size | None,
) -> Rows:
    """Returns the targets as the loss takes them.

    Class names become numbers, masks get the size of the model's output, and axes of size 1 are
    added or removed to reach the loss's rank.
    """
    targets = source.targets
    if source.masks is not None:
        targets = _masks(targets, wanted, ignore_index, output_size)
    elif targets.dtype.kind == "U":
        labels_pixels = output_size is not None and output_size != (1, 1) and targets.ndim == 1
        has = "the data has one class for each picture; it needs folders of images and masks"
        require(not labels_pixels, f"the model gives a class to each pixel, but {has}")
        numbers = {name: number for number, name in enumerate(names or ())}
        targets = targets.map(functools.partial(_numbered, numbers))
        if (
            is_float(wanted.dtype)
            and targets.ndim == 1
            and (wanted.shape or ())[1:] == (len(numbers),)
        ):
            targets = targets.map(lambda labels: labels[:, None] == np.arange(len(numbers)))
    elif source.class_names is not None and names is not None:
        require(source.class_names == list(names), "its class names are not the training data's")
    if source.masks is None and form is not None and output_size is not None:
        own_size = next(iter(source.inputs.values())).shape[1:3]
        if own_size != output_size and covers(output_size, form.size):
            targets = _resized_maps(targets, own_size, output_size, is_float(wanted.dtype))
    targets = _fitted(targets, wanted)
    small = source.masks is None and is_small(math.prod(targets.shape) * targets.dtype.itemsize)
    return Rows.of(targets.whole()) if small else targets


def map_size(output_shape: Sequence[int]) -> Size:
    """Returns the height and width of an output that is a map, wherever its classes are."""
    return max(itertools.pairwise(output_shape[1:]), key=math.prod)


def _resized_maps(targets: Rows, own: Sequence[int], size: Size, interpolate: bool) -> Rows:
    """Resizes targets that have their pictures' size, and returns any others as they are."""
    axes = (axis for axis in (1, 2) if targets.shape[axis : axis + 2] == tuple(own))
    axis = next(axes, None)
    if axis is None:
        return targets
    if not (interpolate and is_float(targets.dtype)):
        return targets.map(lambda maps: nearest(maps, size, axis))

    def smoothly(maps: Array) -> Array:
        planes = np.moveaxis(maps.astype(np.float32), (axis, axis + 1), (0, 1))
        result = resized(planes.reshape(*own, -1), size).reshape(*size, *planes.shape[2:])
        return np.moveaxis(result, (0, 1), (axis, axis + 1))

    return targets.map(smoothly)


def _numbered(numbers: dict[str, int], labels: Array) -> Array:
    found, places = np.unique(labels, return_inverse=True)
    strangers = some([repr(name) for name in found.tolist() if name not in numbers], 3)
    require(not strangers, f"the training data has no class named {strangers}")
    return np.array([numbers[name] for name in found.tolist()])[places].reshape(labels.shape)


def _masks(masks: Rows, wanted: TensorInfo, ignore_index: int, output_size: Size | None) -> Rows:
    """Returns a folder's masks as labels, or as a plane of 0 and 1 for each output channel."""
    own, shape = masks.shape[1:], wanted.shape or ()
    size = output_size or own
    sizes = "{}x{} for pictures of {}x{}".format(*size, *own)
    require(covers(size, own), f"masks cannot be laid over the model's output, which is {sizes}")
    last = len(shape) == 4 and _channels_last(shape, size)
    channels = 1 if len(shape) < 4 else shape[3 if last else 1]

    def convert(labels: Array) -> Array:
        labels = nearest(labels, size, 1)
        if not is_float(wanted.dtype):
            return np.where(labels == VOID, np.int64(ignore_index), labels)
        void = "its masks mark pixels as void, and this loss cannot leave them out"
        require(labels.min() > VOID, f"{void}; use --loss cross_entropy with --classes")
        classes = np.arange(channels) if isinstance(channels, int) and channels > 1 else [1]
        has = f"the model's output has only {len(classes)} channel(s); use --classes"
        require(labels.max() <= classes[-1], f"its masks have class {labels.max()}, but {has}")
        planes = labels[..., None] == classes
        return np.asarray(planes if last else np.moveaxis(planes, 3, 1), np.uint8)

    return masks.map(convert)


def _channels_last(shape: Sequence[object], size: Sequence[int]) -> bool:
    """Returns whether a target with four axes can only be [N, H, W, C]."""
    pairs = zip(shape[2:], size, strict=True)
    return not isinstance(shape[1], int) or any(isinstance(a, int) and a != b for a, b in pairs)


def _fitted(targets: Rows, wanted: TensorInfo) -> Rows:
    """Brings targets to the loss's rank, and to integers if it takes labels."""
    rank = len(wanted.shape or ())
    while targets.ndim > rank and 1 in targets.shape[1:]:
        targets = targets.map(functools.partial(np.squeeze, axis=targets.shape.index(1, 1)))
    if not is_float(wanted.dtype) and targets.ndim == rank + 1:
        return _with_class_axis(targets)
    while targets.ndim < rank:
        targets = targets.map(functools.partial(np.expand_dims, axis=1))
    return targets if is_float(wanted.dtype) or not is_float(targets.dtype) else targets.map(_whole)


def _with_class_axis(targets: Rows) -> Rows:
    """Turns one-hot targets into labels. Probabilities stay as they are, as soft labels."""
    for axis in (1, -1):
        if all(
            sums_to_one(each, axis) and np.isin(each, (0, 1)).all() for each in targets.chunks()
        ):
            return _argmax(targets, axis)
    soft = targets.ndim > 2 or all(sums_to_one(each, 1) for each in targets.chunks())
    kinds = "numbers of classes, one-hot rows, or rows of probabilities that add up to 1"
    advice = "for several labels each, use --loss binary_cross_entropy"
    require(soft, f"labels of shape {list(targets.shape)} must be {kinds}; {advice}")
    return targets


def _argmax(targets: Rows, axis: int) -> Rows:
    return targets.map(lambda one_hot: np.asarray(one_hot.argmax(axis)))


def sums_to_one(targets: Array, axis: int) -> bool:
    return bool((np.abs(targets.sum(axis, np.float64) - 1) <= SUM_TOLERANCE).all())


def _whole(labels: Array) -> Array:
    whole = (labels == np.rint(labels)).all() and float(np.abs(labels).max()) < 2.0**53
    require(bool(whole), "labels must be whole numbers; for other targets, choose a --loss")
    return labels.astype(np.int64)
