"""The filters that Resize and GridSample interpolate with, as functions of a distance in cells."""

import numpy as np

from ortgrad.opset.core.numerics import Array


def triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def cubic(distance: Array, a: float) -> Array:
    """Returns the weights of Keys' cubic convolution, whose slope at a distance of one is `a`."""
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))
