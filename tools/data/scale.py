"""Finds the scale of a data set's values, and refuses data that is on another one."""

import numpy as np

from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.pictures import FULL_RANGE, PictureFormat
from ortgrad.tools.data.rows import Rows
from ortgrad.tools.data.source import Source

_OVERSHOOT = 0.25  # Resampling and noise may carry values this far beyond black and white.
_SAMPLE = 32
# Pictures from 0 to 255 beside pictures from 0 to 1 differ by more than this, even if they are
# dark, and two samples of one population differ by much less.
_ANOTHER_SCALE = 30


def white_of(low: float, high: float) -> int | None:
    """Returns the value of white in pictures with this span: 1, 255, or None if it is neither."""
    if low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return 1
    fits_bytes = low >= -_OVERSHOOT * high and _ANOTHER_SCALE <= high <= 255 * (1 + _OVERSHOOT)
    return 255 if fits_bytes else None


def require_same_scale(training: Source, held_out: Source, form: PictureFormat | None) -> None:
    """Refuses held-out data whose values are far larger or smaller than the training data's."""
    for name, rows in training.inputs.items():
        pair = rows, held_out.inputs[name]
        scaled_alike = form is not None and all(each.dtype in FULL_RANGE for each in pair)
        if scaled_alike or (form is None and all(each.dtype.kind in "biu" for each in pair)):
            continue
        ours, theirs = (_sample(each, form) for each in pair)
        small, large = sorted((np.abs(ours), np.abs(theirs)), key=lambda each: each.max())
        # Both measures must differ, so that neither an outlier nor a blank example decides.
        if all(0 < _ANOTHER_SCALE * of(small) < of(large) for of in (np.max, np.mean)):
            spans = [f"from {each.min():.3g} to {each.max():.3g}" for each in (theirs, ours)]
            cause = f"its values run {spans[0]}, but the training data's run {spans[1]}"
            raise InputError(f"{cause}; put both on one scale")


def _sample(rows: Rows, form: PictureFormat | None) -> Array:
    """Returns some examples from all over the data, with the values that the model is given."""
    sample = rows.read(np.arange(0, len(rows), -(-len(rows) // _SAMPLE)))
    return sample.astype(np.float32) if form is None else form.values(sample)
