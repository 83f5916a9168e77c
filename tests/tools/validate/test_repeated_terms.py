"""Sums of equal terms raise no alarm, and sums of random terms keep their tight bound."""

import numpy as np
import pytest

import ortgrad
from ortgrad.opset.core.numerics import sum_roundoff
from ortgrad.opset.core.sums import roundoff_along, roundoff_of_products
from support.data import BF16, F32, floats, normal, sizes
from support.models import parse

SIDE = 384
SHAPE = (1, 2, SIDE, SIDE)


def pictures(level):
    random, blank = np.random.default_rng(0), np.full(SHAPE, level, F32)
    half = blank.copy()
    half[..., : SIDE // 2, :] = random.random(SIDE)
    return {
        "blank": blank,
        "nearly blank": blank * (1 + normal(SHAPE) / 10_000),
        "half blank": half,
        "stripes": blank * np.resize(floats(1, 1.7, 0.3), SIDE),
        "sparse": blank * (random.random(SHAPE) < 0.5),
    }


def running_sum(terms):
    """The least accurate correct kernel."""
    return np.cumsum(terms, -1, dtype=F32)[..., -1]


@pytest.mark.parametrize("kind", pictures(1))
def test_a_running_sum_stays_within_the_bound(kind):
    worst = 0
    for level in np.random.default_rng(1).random(12):
        terms = pictures(level)[kind].reshape(2, -1)
        exact = terms.sum(1, dtype=np.float64)
        error = np.abs(running_sum(terms) - exact) / exact
        assert (error <= roundoff_along(terms, 1)).all()
        worst = max(worst, error.max())
    assert worst > sum_roundoff(SIDE**2)  # Independent roundings would not explain it.


@pytest.mark.parametrize("kind", pictures(1))
def test_a_running_sum_of_products_stays_within_the_bound(kind):
    for level in np.random.default_rng(1).random(4):
        a = pictures(level)[kind].reshape(2, -1)
        exact = a.astype(np.float64) @ a.T.astype(np.float64)
        error = np.abs(running_sum(a[:, None] * a) - exact) / exact
        assert (error <= roundoff_of_products(a, a.T)).all()


def test_random_terms_keep_the_bound_of_independent_roundings():
    a, tight = normal((4, 100_000)), sum_roundoff(100_000)
    for terms in (a, np.maximum(a, 0), a + 5):
        assert (roundoff_along(terms, 1) < 1.1 * tight).all()
    for left, right in ((np.ones_like(a), a), (a.astype(BF16), a[::-1].astype(BF16))):
        assert (roundoff_of_products(left, right.T) < 1.1 * tight).all()


def test_a_blank_example_does_not_hide_a_term_missing_from_another():
    x = np.stack([np.full(10_000, 0.1, F32), np.abs(normal((10_000,)))])
    model = parse("(float[2, 10000] x) => (float[2, 1] y) {y = ReduceSum(x, axes)}", axes=sizes(1))
    y = running_sum(x)[:, None]
    assert ortgrad.validate(model, trace={"x": x, "y": y}).ok
    y[1] -= 1
    assert ortgrad.validate(model, trace={"x": x, "y": y}).nodes[0].verdict == "fail"


BODIES = [
    "y = GlobalAveragePool(a)",
    "y = ReduceMean(a, axes)",
    "t = Transpose<perm=[3, 2, 0, 1]>(a) y = ReduceSum(t, first)",
    "y = ReduceL1(a, axes)",
    "y = ReduceL2(a, axes)",
    "y = ReduceSumSquare(a, axes)",
    "y = InstanceNormalization(a, two, two)",
    "s = Mul(a, column) y = LayerNormalization<axis=1>(s, column)",
    "y, m, v = BatchNormalization<training_mode=1>(a, two, two, two, two)",
    "f = Flatten<axis=2>(a) y = Softmax(f)",
    "f = Flatten<axis=2>(a) y = CumSum(f, last)",
    "f = Flatten<axis=2>(a) y = Gemm<transB=1>(f, f)",
    "f = Flatten<axis=0>(a) t = Transpose(f) y = MatMul(f, t)",
]


@pytest.mark.host_only
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("kind", ["blank", "sparse"])
def test_no_alarm_on_a_picture_of_few_values(body, kind):
    constants = {
        "eye": np.eye(2, dtype=F32).reshape(2, 2, 1, 1),
        "axes": sizes(2, 3),
        "first": sizes(0, 1),
        "last": np.array(1),
        "two": floats(1, 2),
        "column": floats(1, 3).reshape(2, 1, 1),
    }
    text = f"(float{list(SHAPE)} x) => (float y) {{a = Conv(x, eye) {body}}}"
    model = parse(text, **{name: array for name, array in constants.items() if name in text})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    report = ortgrad.validate(model, {"x": pictures(0.1)[kind]})
    assert report.ok and report.checked == report.nodes
