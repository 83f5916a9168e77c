"""Finds the scale of a data set's values, and refuses data that is on another one."""

import numpy as np

from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.pictures import PictureFormat
from ortgrad.tools.data.rows import Rows
from ortgrad.tools.data.source import Source

_OVERSHOOT = 0.25  # Resampling and noise may carry values this far beyond black and white.
_FEW, _SAMPLE = 4, 32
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
    """Refuses held-out data that was not scaled or normalised as the training data was."""
    for name, rows in training.inputs.items():
        other = held_out.inputs[name]
        if rows.dtype == other.dtype and rows.dtype.kind in "biu":
            continue
        ours, theirs = _sample(rows, form), _sample(other, form)
        # The median is taken, so that neither an outlier nor a blank example decides.
        small, large = sorted(float(np.median(np.abs(each).max(1))) for each in (ours, theirs))
        signs = [set((each.min(1) < -_OVERSHOOT).tolist()) for each in (ours, theirs)]
        centred_alike = form is None or len(theirs) < _FEW or not signs[0].isdisjoint(signs[1])
        if 0 < _ANOTHER_SCALE * small < large or not centred_alike:
            spans = [f"from {each.min():.3g} to {each.max():.3g}" for each in (theirs, ours)]
            cause = f"its values run {spans[0]}, but the training data's run {spans[1]}"
            raise InputError(f"{cause}; put both on one scale")


def _sample(rows: Rows, form: PictureFormat | None) -> Array:
    """Returns the values that the model is given for some examples, with a row for each."""
    sample = rows.read(np.arange(0, len(rows), -(-len(rows) // _SAMPLE)))
    values = sample.astype(np.float32) if form is None else form.values(sample)
    return values.reshape(len(values), -1)
