"""Draws the starting values of a new head."""

import math
from collections.abc import Sequence

import numpy as np

from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.numerics import Array

# The operands of a normalisation start so that it changes nothing.
NEUTRAL = {"scale": 1.0, "variance": 1.0, "shift": 0.0, "mean": 0.0}


class Initializer:
    """Gives the same values for the same seed and the same sequence of calls."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def weight(self, shape: Sequence[int], fan_in: int) -> Array:
        """Draws a layer's weight as PyTorch does."""
        require_memory(f"a head of shape {list(shape)}", 12 * math.prod(shape))  # Drawn in float64.
        bound = 1 / math.sqrt(max(fan_in, 1))
        return self._random.uniform(-bound, bound, shape).astype(np.float32)

    def bias(self, shape: Sequence[int]) -> Array:
        return np.zeros(shape, np.float32)
