"""Pool and PoolGrad, against the reference, ORT's standard operators and PyTorch."""

import math

import numpy as np
import pytest

from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.pool.operators import POOL
from support.data import BF16, F16, F32, TYPES, flat, ints, last, line, normal, wide_ranging
from support.nodes import Node

STEM = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}


def both_ways(x, attributes, make_dy=normal, **options):
    (y,) = Node("Pool", [x], attributes).check(**options)
    return y, Node("PoolGrad", [make_dy(y.shape, x.dtype), x], attributes).check(**options)[0]


def random_problem(seed):
    """Small integers make ties common."""
    draw = np.random.default_rng(seed)
    while True:
        rank = draw.integers(1, 4)
        kernel = draw.integers(1, 5, rank).tolist()
        auto_pad = str(draw.choice(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
        attributes = {
            "kind": ("max", "average")[seed % 2],
            "kernel_shape": kernel,
            "strides": draw.integers(1, 4, rank).tolist(),
            "dilations": draw.choice([1, 1, 1, 2, 3], rank).tolist(),
            "pads": draw.integers(kernel * 2).tolist() if auto_pad == "NOTSET" else None,
            "auto_pad": auto_pad,
        }
        for flag in ("ceil_mode", "count_include_pad", "channels_last"):
            attributes[flag] = int(draw.integers(2))
        spatial = draw.integers(1, (70, 22, 9)[rank - 1], rank)
        x = ints((2, int(draw.choice([1, 3, 8, 17, 70])), *spatial), TYPES[seed % 3])
        x = last(x) if attributes["channels_last"] else x
        try:
            POOL.infer(attributes, [ValueInfo.of_array(x)])
        except InputError:
            continue
        return x, attributes


@pytest.mark.parametrize("seed", range(48))
def test_random_problems(seed, backend):
    both_ways(*random_problem(seed))


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((1, 40, 61, 75), STEM),
        ((1, 300, 9, 70), {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ((1, 20, 90, 50), {"kernel_shape": [1, 2], "strides": [4, 5], "dilations": [1, 2]}),
        ((1, 9, 21, 20, 19), {"kernel_shape": [2] * 3, "strides": [2] * 3, "ceil_mode": 1}),
        ((1, 2, 40001), {"kernel_shape": [4], "pads": [1, 2]}),
        ((2, 20, 23, 23), {"kernel_shape": [23, 23]}),
    ],
)
def test_tensors_of_several_tasks(shape, attributes, kind, channels_last, backend):
    x = last(ints(shape, BF16)) if channels_last else ints(shape)
    both_ways(x, attributes | {"kind": kind, "channels_last": channels_last}, lowered=False)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    "window", [STEM, {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}]
)
def test_special_values_in_whole_vectors_of_channels(window, dtype, backend):
    choices = [np.nan, np.inf, -np.inf, -0.0, 0, 1, -1]
    x = np.random.default_rng(0).choice(choices, (1, 9, 11, 37), p=[0.02, 0.08, *[0.18] * 5])
    x[:, :4] = np.nan_to_num(x[:, :4], posinf=2, neginf=-2)
    both_ways(x.astype(dtype), window | {"channels_last": 1}, ints, lowered=False, exact=True)


def test_the_first_maximum_takes_the_gradient(backend):
    x = np.array([[[[0, 5], [5, 5]]], [[[-0.0, 0], [0, -1]]]], F32)
    _, dx = both_ways(x, {"kernel_shape": [2, 2]}, np.ones)
    assert flat(dx) == [0, 1, 0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_nan_is_the_maximum_and_minus_infinity_is_a_value(dtype, backend):
    x = line(1, np.nan, np.nan, -np.inf, -np.inf, -np.inf, 2, np.inf, 3, dtype=dtype)
    y, dx = both_ways(x, {"kernel_shape": [3], "strides": [3]}, np.ones, lowered=False)
    np.testing.assert_array_equal(flat(y), [np.nan, -np.inf, np.inf])
    assert flat(dx) == [0, 1, 0, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("kind", ["max", "average"])
def test_a_nan_in_dy_stays_in_its_window(kind, backend):
    x, dy = line(*range(40)), line(*[1] * 9, np.nan, *[1] * 10)
    (dx,) = Node("PoolGrad", [dy, x], {"kind": kind, "kernel_shape": [2], "strides": [2]}).check()
    assert np.flatnonzero(np.isnan(dx)).tolist() == ([19] if kind == "max" else [18, 19])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_gradient_is_not_summed_in_a_narrow_type(dtype, backend):
    x = np.zeros((1, 95, 95, 1), dtype)
    x[0, 47, 47] = 1
    attributes = {"kernel_shape": [48, 48], "channels_last": 1}
    (dx,) = Node("PoolGrad", [np.ones((1, 48, 48, 1), dtype), x], attributes).ours()
    assert dx[0, 47, 47, 0] == 2304 and np.count_nonzero(dx) == 1


def test_an_overhang_is_not_counted_as_padding():
    attributes = {"kind": "average", "kernel_shape": [3], "strides": [3], "pads": [1, 1]}
    attributes |= {"ceil_mode": 1, "count_include_pad": 1}
    y, dx = both_ways(line(1, 2, 3, 4, 5, 6), attributes, np.ones)
    assert flat(y) == pytest.approx([1, 4, 3]) and flat(dx) == pytest.approx([1 / 3] * 5 + [1 / 2])


@pytest.mark.parametrize("kind", ["max", "average"])
def test_empty_batch(kind):
    y, dx = both_ways(ints((0, 3, 5, 5)), STEM | {"kind": kind})
    assert (y.shape, dx.shape) == ((0, 3, 3, 3), (0, 3, 5, 5))


@pytest.mark.parametrize("kind", ["max", "average"])
def test_same_bits_for_every_thread_count(kind):
    inputs = [wide_ranging((2, 40, 40, 32), 8), ints((2, 80, 80, 32))]
    node = Node("PoolGrad", inputs, STEM | {"kind": kind, "channels_last": 1})
    assert len({node.ours(threads)[0].tobytes() for threads in (1, 2, 5)}) == 1


@pytest.mark.host_only
@pytest.mark.parametrize("kind", ["max", "average"])
def test_reference_agrees_with_pytorch(kind):
    torch = pytest.importorskip("torch")
    x = ints((2, 3, 8, 10), np.float64)
    given = torch.tensor(x, requires_grad=True)
    function = torch.nn.functional.max_pool2d if kind == "max" else torch.nn.functional.avg_pool2d
    y = function(given, 3, 2, 1, ceil_mode=True)
    dy = np.arange(math.prod(y.shape), dtype=np.float64).reshape(y.shape)
    y.backward(torch.tensor(dy))
    attributes = STEM | {"kind": kind, "ceil_mode": 1, "count_include_pad": 1}
    (ours,), (dx,) = (
        Node("Pool", [x], attributes).reference(),
        Node("PoolGrad", [dy, x], attributes).reference(),
    )
    np.testing.assert_allclose(ours, y.detach().numpy(), atol=1e-12)
    np.testing.assert_allclose(dx, given.grad.numpy(), atol=1e-12)
