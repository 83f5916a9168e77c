"""LinearInterp and LinearInterpGrad, against the reference and ORT's Resize."""

import numpy as np
import pytest

from ortgrad.opset.resize.nearest_index import COORDINATE_MODES
from ortgrad.tools.compare import compare
from support.data import BF16, TYPES, flat, floats, ints, line, normal, sizes
from support.models import parse, run_stock
from support.nodes import Node


def both_ways(x, scales=None, shape=None, mode="half_pixel", **options):
    attributes = {"coordinate_transformation_mode": mode}
    (y,) = Node("LinearInterp", [x, scales, shape], attributes).check(**options)
    dy = normal(y.shape, x.dtype, seed=1)
    gradient = Node("LinearInterpGrad", [dy, sizes(*x.shape), scales], attributes)
    return y, dy, gradient.check(**options)[0]


@pytest.mark.parametrize("mode", COORDINATE_MODES)
@pytest.mark.parametrize(
    ("shape", "scales", "wanted"),
    [
        ((2, 3, 7, 50), floats(1, 1, 2, 1.7), None),
        ((2, 9, 5, 3), floats(1, 0.6, 1.1, 1), None),
        ((1, 2, 4, 5), floats(1, 1, 1.1, 1.1), None),
        ((2, 2, 5, 6, 30), None, sizes(2, 2, 1, 13, 17)),
    ],
)
def test_forward_is_orts_resize_and_the_gradient_its_adjoint(shape, scales, wanted, mode):
    x = normal(shape)
    y, dy, dx = both_ways(x, scales, wanted, mode)
    model = parse(
        f"""(float{list(shape)} x) => (float{list(y.shape)} y) {{
            y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(
                x, , {"scales" if wanted is None else ", wanted"})
        }}""",
        **({"scales": scales} if wanted is None else {"wanted": wanted}),
    )
    node = Node("LinearInterp", [x, scales, wanted], {"coordinate_transformation_mode": mode})
    expected = node.reference()
    (bound,) = node.operator.bounds(node.attributes, node.inputs, expected)
    comparison = compare(run_stock(model, {"x": x})[0], expected[0], bound)
    assert comparison.ok, comparison.detail
    assert np.vdot(y.astype(float), dy) == pytest.approx(np.vdot(x.astype(float), dx), abs=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_random_axes(seed, backend):
    draw = np.random.default_rng(seed)
    rank = seed % 5 + 1
    longest = (300, 40, 20, 10, 6)[rank - 1]
    shape = draw.integers(1, longest, rank)
    wanted = np.where(draw.integers(2, size=rank), shape, draw.integers(1, 2 * longest, rank))
    mode = str(draw.choice(list(COORDINATE_MODES)))
    both_ways(normal(tuple(shape), TYPES[seed % 3]), None, wanted, mode)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((2, 30, 21, 37), (2, 30, 42, 74)),
        ((2, 21, 37, 83), (2, 42, 55, 83)),
        ((1, 5, 6, 7, 16), (1, 10, 12, 14, 16)),
        ((2, 70001), (3, 70001)),
        ((40000,), (90001,)),
        ((2, 3), (700, 900)),
    ],
)
def test_tensors_of_several_tasks(shape, wanted, backend):
    both_ways(normal(shape, BF16), None, sizes(*wanted), lowered=False)


def test_known_values():
    y, _, _ = both_ways(line(0, 4, 12), floats(1, 1, 2))
    assert flat(y) == [0, 1, 3, 6, 10, 12]
    (dx,) = Node("LinearInterpGrad", [line(4, 8, 0, 0, 0, 16), sizes(1, 1, 3)]).check()
    assert flat(dx) == [10, 2, 16]


def test_an_output_on_an_input_reads_nothing_else(backend):
    node = Node(
        "LinearInterp",
        [line(1, np.inf, 3, np.nan), None, sizes(1, 1, 7)],
        {"coordinate_transformation_mode": "align_corners"},
    )
    expected = [1, np.inf, np.inf, np.inf, 3, np.nan, np.nan]
    np.testing.assert_array_equal(flat(node.check()[0]), expected)


def test_empty_tensors():
    y, _, _ = both_ways(ints((0, 3)), floats(1, 2))
    assert y.shape == (0, 6)
    _, _, dx = both_ways(ints((2, 3)), floats(1, 0.1))
    assert flat(dx) == [0] * 6
