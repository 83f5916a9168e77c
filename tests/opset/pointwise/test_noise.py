"""Noise has the same bits everywhere, and looks random."""

import numpy as np
import pytest

from support.data import sizes
from support.nodes import Node

COUNT = 1 << 17
# Of a statistic with unit variance. Chance exceeds it once in 1.7 million.
DEVIATIONS = 5


def noise(seed=1, step=0, stream=0, shape=(COUNT,)):
    return Node("Noise", [sizes(seed, step), sizes(*shape)], {"stream": stream})


def correlation(first, second):
    return abs(np.corrcoef(first, second)[0, 1]) * np.sqrt(first.size)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 23456)], ids=str)
def test_kernel_reference_and_lowering_agree(backend, shape):
    noise(-(2**62) - 3, 2**40 + 1, 2**33 + 7, shape).check(exact=True)


@pytest.mark.host_only
def test_values_are_uniform_and_neighbours_unrelated():
    (values,) = noise().ours()
    assert values.min() >= 0 and values.max() < 1
    bits = (values * 2**24).astype(np.int64)
    for cells in (bits >> 16, bits & 255, (bits[::2] >> 20) * 16 + (bits[1::2] >> 20)):
        counts = np.bincount(cells, minlength=256)
        chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        assert abs(chi_squared - 255) < DEVIATIONS * np.sqrt(2 * 255)
    for lag in (1, 2, 16, 256, 65536):
        assert correlation(values[lag:], values[:-lag]) < DEVIATIONS


@pytest.mark.host_only
@pytest.mark.parametrize("change", [1, 2**32])
@pytest.mark.parametrize("part", ["seed", "step", "stream"])
def test_every_word_of_the_key_gives_unrelated_values(part, change):
    key = {"seed": 0, "step": 0, "stream": 0}
    (first,), (second,) = noise(**key).ours(), noise(**key | {part: change}).ours()
    assert correlation(first, second) < DEVIATIONS
