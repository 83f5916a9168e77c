"""Turns data into what a trainer takes: numbered classes, and batches that fit the model."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.numerics import Array, is_float
from ortgrad.tools.text import some
from ortgrad.tools.train.pictures import PictureFormat
from ortgrad.tools.train.sources import Source


@dataclasses.dataclass(frozen=True)
class Examples:
    """Holds a set of examples, as the chosen `rows` of input and target arrays.

    If there is a `form`, the only input holds pictures as [N, H, W, C].
    """

    inputs: Mapping[str, Array]
    targets: Array
    rows: Array
    form: PictureFormat | None

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, chosen: Array, inputs: Sequence[TensorInfo]) -> tuple[dict[str, Array], Array]:
        rows, feeds = self.rows[chosen], {}
        for info in inputs:
            array = self.inputs[info.name][rows]
            array = array if self.form is None else self.form.batch(array)
            feeds[info.name] = array.astype(info.dtype, order="C", copy=False)
        return feeds, self.targets[rows]

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """Splits the examples into a training and a validation set, stratified by class.

        The second set has the given share of each class, to within one example.
        """
        order = np.random.default_rng(seed).permutation(self.rows)
        if self.targets.size == len(self.targets):
            order = order[np.argsort(self.targets.ravel()[order], kind="stable")]
        held = np.diff(np.floor(np.arange(len(order) + 1) * share + 1e-9)) > 0
        first, second = (np.sort(order[part]) for part in (~held, held))
        return dataclasses.replace(self, rows=first), dataclasses.replace(self, rows=second)

    def checksum(self) -> int:
        checksum = 0
        for array in (*self.inputs.values(), self.targets, self.rows):
            dense = array.transpose(np.argsort(array.strides, kind="stable")[::-1])
            checksum = zlib.crc32(dense.ravel().view(np.uint8).data, checksum)
        return checksum


def class_names(source: Source) -> list[str] | None:
    if source.class_names is not None or source.targets.dtype.kind != "U":
        return source.class_names
    return sorted(set(source.targets.ravel().tolist()))


def numbered_targets(source: Source, names: Sequence[str] | None, wanted: TensorInfo) -> Array:
    """Returns the targets as the loss takes them.

    Class names become numbers, and axes of size 1 are added or removed to reach the loss's rank.
    """
    targets, rank = source.targets, len(wanted.shape or ())
    with blame(str(source.path)):
        if targets.dtype.kind == "U":
            targets = _numbered(targets, names or ())
        elif source.class_names is not None and names is not None:
            require(source.class_names == names, "its class names are not the training data's")
        while targets.ndim > rank and 1 in targets.shape[1:]:
            targets = targets.squeeze(targets.shape.index(1, 1))
        while targets.ndim < rank:
            targets = np.expand_dims(targets, 1)
        return targets if is_float(wanted.dtype) else _labels(targets, rank)


def _numbered(labels: Array, names: Sequence[str]) -> Array:
    numbers = {name: number for number, name in enumerate(names)}
    found, places = np.unique(labels, return_inverse=True)
    strangers = some([repr(name) for name in found.tolist() if name not in numbers], 3)
    require(not strangers, f"the training data has no class named {strangers}")
    return np.array([numbers[name] for name in found.tolist()])[places].reshape(labels.shape)


def _labels(targets: Array, rank: int) -> Array:
    """Converts one-hot rows, or floats that are whole numbers, to integer labels."""
    if targets.ndim == 2 and rank == 1:
        one_hot = np.isin(targets, (0, 1)).all() and (targets.sum(1) == 1).all()
        has = f"they have shape {list(targets.shape)}"
        require(bool(one_hot), f"labels must be numbers of classes or one-hot rows, but {has}")
        return np.asarray(targets.argmax(1))
    if not is_float(targets.dtype):
        return targets
    whole = (targets == np.rint(targets)).all() and float(np.abs(targets).max()) < 2.0**53
    require(bool(whole), "labels must be whole numbers; for other targets, choose a --loss")
    return targets.astype(np.int64)
