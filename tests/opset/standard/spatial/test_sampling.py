"""GridSample, AffineGrid and DeformConv have a verdict and a gradient in every form."""

import itertools

import numpy as np
import pytest

from support.forms import floats, form, run_by_name, verdict
from support.models import parse

pytestmark = pytest.mark.host_only

IMAGE, VOLUME = (2, 3, 4, 5), (2, 2, 3, 1, 4)
PADDINGS = ("zeros", "border", "reflection")


def sample(mode, padding, corners, x, g, opset=20):
    options = f'mode="{mode}", padding_mode="{padding}", align_corners={corners}'
    return form(f"y = GridSample<{options}>(x, g)", opset, x=x, g=g)


FORMS = [
    *(
        sample(*each, IMAGE, (2, 3, 6, 2))
        for each in itertools.product(("nearest", "linear", "cubic"), PADDINGS, (0, 1))
    ),
    *(sample("linear", each, int(each != "zeros"), VOLUME, (2, 2, 3, 2, 3)) for each in PADDINGS),
    sample("nearest", "zeros", 0, VOLUME, (2, 2, 3, 2, 3)),
    sample("bicubic", "zeros", 0, IMAGE, (2, 3, 6, 2), 16),
    form("y = GridSample(x, g)", 20, dtype=np.float64, x=IMAGE, g=(2, 3, 6, 2)),
    *(
        form(f"y = AffineGrid<align_corners={corners}>(t, n)", t=theta, n=size)
        for corners in (0, 1)
        for theta, size in (((2, 2, 3), [2, 3, 4, 7]), ((2, 3, 4), [2, 1, 3, 2, 5]))
    ),
    form("y = DeformConv(x, w, o)", 19, x=IMAGE, w=(2, 3, 2, 3), o=(2, 12, 3, 3)),
    form(
        "y = DeformConv<group=2, offset_group=3, strides=[2, 1], dilations=[1, 2],"
        " pads=[1, 0, 2, 1]>(x, w, o, b, m)",
        x=(2, 6, 4, 5),
        w=(4, 3, 3, 2),
        o=(2, 36, 3, 4),
        b=(4,),
        m=(2, 18, 3, 4),
    ),
]


@pytest.mark.parametrize("each", FORMS)
def test_gradient(each):
    each.check_gradient(dynamic=True)


@pytest.mark.parametrize("each", FORMS)
def test_verdict(each):
    each.check_verdict()


def test_a_nearest_sample_may_read_either_cell_only_at_a_tie():
    model = parse(
        '(float[1, 1, 1, 2] x, float[1, 1, 2, 2] g) => (y) { y = GridSample<mode="nearest">(x, g) }'
    )
    feeds = {"x": floats(3, 7).reshape(1, 1, 1, 2), "g": floats(0, 0, 0.01, 0).reshape(1, 1, 2, 2)}
    results = ((3, 7), (7, 7), (5, 7), (3, 3))
    found = [verdict(model, feeds | {"y": floats(*y).reshape(1, 1, 1, 2)}) for y in results]
    assert found == ["pass", "pass", "fail", "fail"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_error_of_an_unrecorded_grid_is_allowed_for(mode):
    text = f"""(float[1, 1, 96, 96] x, float[1, 2, 3] t) => (y) {{
        g = AffineGrid(t, n)  y = GridSample<mode="{mode}">(x, g) }}"""
    model, random = parse(text, n=np.array([1, 1, 48, 48])), np.random.default_rng(0)
    x = random.standard_normal((1, 1, 96, 96), np.float32)
    for t in (random.standard_normal((1, 2, 3), np.float32), np.eye(2, 3, dtype=np.float32)[None]):
        trace = {"x": x, "t": t} | run_by_name(model, {"x": x, "t": t})
        assert verdict(model, trace) == "pass"
        trace["y"][0, 0, 24, 24] += 0.02
        assert verdict(model, trace) == "fail"
