"""Works out the class weights that make every class of the data count the same."""

from collections.abc import Sequence

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.labels import sums_to_one
from ortgrad.tools.data.source import Source


def balanced_weights(
    source: Source, names: Sequence[str] | None, classes: int, ignore_index: int
) -> list[float]:
    """Returns for each class the mean count of the classes over its own, or 1 if it is absent.

    Masks are counted by the pixel. A label that is out of range is left for the trainer to refuse.
    """
    counts: Array = np.zeros(classes)
    for chunk in source.targets.chunks():
        if chunk.dtype.kind == "U":
            counts += [np.count_nonzero(chunk == name) for name in names or ()]
        elif source.masks is None and (shares := _shares(chunk, classes)) is not None:
            counts += shares
        else:
            labels = np.rint(chunk.astype(np.float32)).astype(np.int64)
            known = (labels >= 0) & (labels < classes) & (labels != ignore_index)
            counts += np.bincount(labels[known], minlength=classes)
    mean = counts.sum() / max(np.count_nonzero(counts), 1)
    return [float(mean / count) if count else 1.0 for count in counts]


def _shares(targets: Array, classes: int) -> Array | None:
    """Returns the sum for each class of targets that are one-hot or probabilities, or else None."""
    for axis in (1, -1) if targets.ndim > 1 else ():
        if targets.shape[axis] == classes and sums_to_one(targets, axis):
            by_class = np.moveaxis(targets, axis, 0).reshape(classes, -1)
            return np.asarray(by_class.sum(1, np.float64))
    return None
