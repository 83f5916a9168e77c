"""Reduce: every pattern of axes, long sums, NaN and empty tensors."""

import itertools

import numpy as np
import pytest

from support.data import BF16, F32, ints, normal, wide_ranging
from support.programs import program_of, reduction

KINDS = ("sum", "mean", "max")


@pytest.mark.parametrize(
    "shape", [(3, 5, 2, 7), (2, 37, 7, 7), (21000, 3), (2, 3, 4500), (130, 33, 17)], ids=str
)
def test_sums_and_maxima_over_any_axes_are_exact_on_integers(backend, shape):
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(F32)
    for count in range(1, len(shape) + 1):
        for axes in itertools.combinations(range(len(shape)), count):
            for kind in ("sum", "max"):
                node = reduction(x, axes=axes, kind=kind, keepdims=count % 2)
                np.testing.assert_array_equal(node.ours(), node.reference())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "where",
    [{}, {"axes": [-1, 0], "keepdims": 0}, {"shape": [5, 1]}, {"shape": []}, {"shape": [4, 5, 6]}],
    ids=str,
)
def test_a_program_is_reduced_as_its_lowering_is(kind, where):
    def product(build, x, y):
        return [build("Mul", build("Exp", x), y)]

    tensors = normal((4, 5, 6), BF16), normal((5, 1))
    node = reduction(*tensors, program=program_of(product, 2, [BF16]), kind=kind, **where)
    assert node.check()[0].dtype == BF16


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_a_value_that_is_broadcast_is_counted_each_time(backend, axes):
    program = program_of(lambda _, x, shaper: [x], 2)
    reduction(ints((3, 1)), ints((5000,)), program=program, axes=axes).check(exact=True)


@pytest.mark.parametrize(
    ("shape", "axes"), [((3 << 20,), [0]), ((1 << 20, 3), [0]), ((900, 2), [0])]
)
def test_a_long_sum_does_not_drift(backend, shape, axes):
    (total,) = reduction(np.full(shape, 0.1, F32), axes=axes).ours()
    # No value passes through more than 32 + 16 + 16 float32 additions.
    np.testing.assert_allclose(total, shape[0] * np.float64(F32.type(0.1)), rtol=64 * 2.0**-24)


@pytest.mark.host_only
@pytest.mark.parametrize("axes", [[0], [1], [0, 2], [0, 1, 2]])
def test_the_thread_count_changes_no_bit(backend, axes):
    node = reduction(wide_ranging((150, 9, 301), 10), axes=axes)
    assert len({node.ours(threads)[0].tobytes() for threads in (1, 2, 5)}) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_reaches_only_its_own_result(backend, kind, axis):
    x = normal((700, 11))
    x[0, 0] = x[300, 5] = x[-1, -1] = np.nan
    assert np.isnan(reduction(x, axes=[axis], kind=kind).check()[0]).sum() == 3


@pytest.mark.parametrize(("kind", "value"), [("sum", 0), ("mean", np.nan), ("max", -np.inf)])
def test_empty_tensors(kind, value):
    (result,) = reduction(ints((0, 3)), axes=[0], kind=kind).check()
    np.testing.assert_array_equal(result, np.full((1, 3), value))
    assert reduction(ints((0, 3)), axes=[1], kind=kind).check()[0].shape == (0, 1)


def test_a_boolean_maximum_tells_whether_any_is_true():
    program = program_of(lambda build, x: [build("IsInf", x)], 1, [np.bool_])
    x = np.array([[1, np.inf], [2, 3]], F32)
    (result,) = reduction(x, program=program, kind="max", axes=[1], keepdims=0).check()
    assert result.tolist() == [True, False]
