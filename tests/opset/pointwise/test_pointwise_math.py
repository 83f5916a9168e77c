"""The CPU's elementary functions keep their stated accuracy over the whole of float32."""

import functools

import numpy as np
import pytest

from support.data import F32
from support.programs import operation

pytestmark = pytest.mark.host_only

ULPS = {"Exp": 1.5, "Log": 1, "Tanh": 3, "Sigmoid": 3, "Erf": 1.5, "Sqrt": 0.5, "Pow": 1}


@functools.cache
def arguments():
    """Bit patterns from end to end, and more of the numbers where the functions bend."""
    random = np.random.default_rng(0)
    patterns = np.arange(0, 2**32, 65521).astype(np.uint32).view(F32)
    ranges = [random.uniform(-reach, reach, 20_000) for reach in (1.5, 5, 110)]
    return np.concatenate([patterns, *ranges, [np.inf, -np.inf, -0.0, 1]], dtype=F32)


def worst_ulps(node):
    (got,), (expected,) = node.ours(), node.reference()
    with np.errstate(all="ignore"):
        rounded = expected.astype(F32)
    finite, numbers = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(rounded[numbers]))
    _, exponent = np.frexp(np.maximum(np.abs(expected[finite]), 2.0**-126))
    return np.ldexp(np.abs(got[finite] - expected[finite]), 24 - exponent).max()


@pytest.mark.parametrize("name", [name for name in ULPS if name != "Pow"])
def test_functions_of_one_argument(backend, name):
    assert worst_ulps(operation(name, arguments())) <= ULPS[name]


@pytest.mark.parametrize("name", ["Floor", "Ceil", "Round"])
def test_rounding_is_exact(backend, name):
    ties = np.arange(-9, 9, dtype=F32) / 2
    assert worst_ulps(operation(name, np.concatenate([arguments(), ties]))) == 0


def test_powers_that_span_the_range(backend):
    x, random = arguments(), np.random.default_rng(1)
    with np.errstate(all="ignore"):
        y = (random.uniform(-160, 135, x.size) / np.log2(np.abs(x))).astype(F32)
        cases = (y, np.rint(y), random.permutation(x))
    for exponents in cases:
        assert worst_ulps(operation("Pow", x, exponents)) <= ULPS["Pow"]


def test_whole_powers_of_whole_numbers_are_exact(backend):
    bases, exponents = np.arange(-15, 16, dtype=F32), np.arange(7, dtype=F32)[:, None]
    assert worst_ulps(operation("Pow", bases, exponents)) == 0
