"""GridSample, AffineGrid and DeformConv have a verdict and a gradient in every form."""

import itertools

import numpy as np
import pytest

import ortgrad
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


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "body",
    [
        'g = AffineGrid(t, n) y = GridSample<mode="cubic">(x, g)',
        "y = DeformConv(x, w, o)",
        "y = RoiAlign<output_height=4, output_width=4>(x, r, b)",
        "y = LRN<size=3>(x)",
        'y = Resize<mode="cubic">(x, , s)',
    ],
)
def test_how_far_ort_spreads_a_nan_is_no_fault(body, bad):
    constants = {
        "t": np.eye(2, 3, dtype=np.float32)[None],
        "n": np.array([1, 1, 9, 9]),
        "w": np.ones((1, 6, 1, 1), np.float32),
        "o": np.zeros((1, 2, 9, 9), np.float32),
        "r": floats(0, 0, 8, 8)[None],
        "b": np.array([0]),
        "s": floats(1, 1, 3, 3),
    }
    model = parse(f"(float[1, 6, 9, 9] x) => (y) {{ {body} }}", **constants)
    x = np.random.default_rng(0).standard_normal((1, 6, 9, 9), np.float32)
    x[0, 2, 4, 4] = x[0, 2, 0, 0] = bad
    trace = {"x": x} | run_by_name(model, {"x": x})
    assert verdict(model, trace) == "pass"
    trace["y"][0, 0, -2, 1] += 0.01
    assert verdict(model, trace) == "fail"


def test_a_spatial_transformer_for_one_example_trains_on_several():
    text = """(float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) {
        f = Flatten(x)  d = Gemm(f, w, c)  t = Reshape(d, k)
        g = AffineGrid(t, n)  y = GridSample(x, g) }"""
    start = {"w": np.full((16, 6), 1e-3, np.float32), "c": floats(0.9, 0, 0.1, 0, 0.9, 0.1)}
    model = parse(text, **start, k=np.array([1, 2, 3]), n=np.array([1, 1, 4, 4]))
    x = np.random.default_rng(0).standard_normal((3, 1, 4, 4), np.float32)
    trainer = ortgrad.Trainer(model, loss="mse", optimizer=ortgrad.AdamW(1e-3), threads=1)
    singly = [run_by_name(model, {"x": each[None]})["y"][0] for each in x]
    np.testing.assert_allclose(trainer.evaluate(x)[0], singly, atol=1e-5)
    assert trainer.step(x, x) > trainer.step(x, x)
