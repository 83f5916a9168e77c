"""RoiAlign, MaxRoiPool and NonMaxSuppression, also for boxes that lie at a tie."""

import itertools

import numpy as np
import pytest

import ortgrad
from support.forms import floats, form, run_by_name, verdict
from support.models import declare, parse

pytestmark = pytest.mark.host_only

IMAGE = (2, 3, 7, 9)
# Large, small, partly outside, wholly outside, and turned inside out.
BOXES = np.float32(
    [
        [0.3, 1.1, 17.2, 12.9],
        [4.2, 4.4, 5.1, 5.7],
        [-6.3, 7.7, 8.1, 21.3],
        [40, 40, 50, 50],
        [9.3, 8.1, 3.2, 2.3],
    ]
)
PICTURES = np.array([1, 0, 1, 0, 0])


def align(options, opset=21):
    options += ", spatial_scale=0.5, output_height=2, output_width=3"
    return form(f"y = RoiAlign<{options}>(x, r, b)", opset, {"r": BOXES}, x=IMAGE, b=PICTURES)


FORMS = [
    *(
        align(f'mode="{mode}", sampling_ratio={ratio}, coordinate_transformation_mode="{how}"')
        for mode, ratio, how in itertools.product(
            ("avg", "max"), (0, 2), ("half_pixel", "output_half_pixel")
        )
    ),
    align("sampling_ratio=0", 10),
    form(
        "y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, r)",
        fed={"r": np.column_stack([PICTURES, BOXES]).astype(np.float32)},
        x=IMAGE,
    ),
    # In float32, the last of these bins ends one cell after the box.
    form(
        "y = MaxRoiPool<pooled_shape=[1, 7]>(x, r)", x=(1, 9, 1, 60), r=floats(0, 0, 0, 56, 0)[None]
    ),
]


@pytest.mark.parametrize("each", FORMS)
def test_gradient(each):
    each.check_gradient(dynamic=True)


@pytest.mark.parametrize("each", FORMS)
def test_verdict(each):
    each.check_verdict()


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_no_boxes_give_a_gradient_of_zero(mode):
    text = f"""(float[1, 2, 3, 3] x, float[n, 4] r, int64[n] b) => (y) {{
        y = RoiAlign<mode="{mode}">(x, r, b) }}"""
    session = ortgrad.InferenceSession(ortgrad.gradient(parse(text), ["x"]), threads=1)
    feeds = {"x": np.ones((1, 2, 3, 3), np.float32), "r": BOXES[:0], "b": PICTURES[:0]}
    _, dx = session.run(None, feeds | {"y_grad": np.ones((0, 2, 1, 1), np.float32)})
    assert dx.shape == (1, 2, 3, 3) and not dx.any()


def test_the_number_of_samples_may_differ_only_at_a_tie():
    x = np.random.default_rng(0).standard_normal((1, 1, 6, 6), np.float32)

    def judged(end, ratio):
        model, other = (
            parse(
                f"(float[1, 1, 6, 6] x) => (y) {{ y = RoiAlign<sampling_ratio={each}>(x, r, b) }}",
                r=floats(1.1, 1.1, end, end)[None],
                b=np.array([0]),
            )
            for each in (0, ratio)
        )
        return verdict(model, {"x": x} | run_by_name(other, {"x": x}))

    assert [judged(3.1, ratio) for ratio in (2, 3, 4)] == ["pass", "pass", "fail"]
    assert [judged(3.2, ratio) for ratio in (2, 3)] == ["fail", "pass"]


def suppression(boxes, scores, *, centres=0, most=9, body="t = Identity(s)"):
    feeds = {"b": np.float32(boxes), "s": np.float32(scores)}
    text = (
        f"() => (y) {{ {body} y = NonMaxSuppression<center_point_box={centres}>(b, t, n, o, l) }}"
    )
    model = parse(text, n=np.array([most]), o=floats(0.5), l=floats(0.25))
    model.graph.input.extend(declare(*each) for each in feeds.items())
    return model, feeds


@pytest.mark.parametrize(("centres", "most"), [(0, 4), (1, 99)])
def test_suppression_agrees_with_ort_and_any_other_selection_fails(centres, most):
    random = np.random.default_rng(0)
    boxes, scores = random.uniform(1, 3, (2, 30, 4)), random.uniform(0, 1, (2, 3, 30))
    model, feeds = suppression(boxes, scores, centres=centres, most=most)
    y = run_by_name(model, feeds)["y"]
    assert len(y) >= 24 and verdict(model, feeds | {"y": y}) == "pass"
    swapped, repeated = y[[1, 0, *range(2, len(y))]], y[[0, *range(len(y))]]
    for wrong in (y[1:], y[:-1], y[::-1], swapped, repeated, y + np.array([0, 0, 1])):
        assert verdict(model, feeds | {"y": wrong}) == "fail"


UNIT, HALF, FAR = [0, 0, 1, 1], [0, 0, 1, 0.5], [5, 5, 6, 6]


@pytest.mark.parametrize(
    ("boxes", "scores", "right", "wrong"),
    [
        ([UNIT, UNIT, FAR], [0.9, 0.9, 0.5], [[0, 2], [1, 2]], [[0, 1, 2], [2, 0], [0]]),
        ([UNIT, HALF, FAR], [0.9, 0.8, 0.5], [[0, 2], [0, 1, 2]], [[1, 2], [0, 2, 1], [0, 1]]),
        ([UNIT, FAR], [0.9, 0.25], [[0], [0, 1]], [[1], []]),
        ([UNIT, [0, 0, 1, 0.501]], [0.9, 0.8], [[0]], [[0, 1]]),
    ],
)
def test_a_tie_of_scores_or_an_overlap_at_the_threshold_is_no_fault(boxes, scores, right, wrong):
    model, feeds = suppression([boxes], [[scores]])
    for expected, selections in (("pass", right), ("fail", wrong)):
        for chosen in selections:
            y = np.array([[0, 0, box] for box in chosen], np.int64).reshape(-1, 3)
            assert verdict(model, feeds | {"y": y}) == expected, chosen


def test_unrecorded_scores_tie_within_their_error():
    model, feeds = suppression(
        [[UNIT, UNIT, UNIT]], [[[1, 1 - 2**-23, 0.99]]], body="t = Sigmoid(s)"
    )
    found = [verdict(model, feeds | {"y": np.array([[0, 0, box]])}) for box in range(3)]
    assert found == ["pass", "pass", "fail"]
