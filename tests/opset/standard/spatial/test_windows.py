"""Convolutions, pools and norms that stay with ORT, and operators that move patches."""

import numpy as np
import pytest

from support.forms import floats, form, run_by_name, verdict
from support.models import parse

pytestmark = pytest.mark.host_only

IMAGE = (2, 4, 5, 6)
WINDOW = "kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]"
POSITIVE = {"v": floats(0.5, 1, 2, 3)}
BY_CHANNEL = dict.fromkeys("scm", (4,))

FORMS = [
    form("y = Conv(x, w)", x=(2, 2, 3, 2, 3, 2), w=(3, 2, 2, 1, 2, 2)),
    form(
        "y = Conv<group=2, strides=[2, 1, 1, 3], dilations=[1, 2, 1, 1],"
        " pads=[1, 0, 0, 2, 0, 1, 0, 0]>(x, w, b)",
        x=(2, 4, 4, 3, 2, 4),
        w=(6, 2, 2, 2, 1, 3),
        b=(6,),
    ),
    *(
        form(f"y = {layer}(x, w, b)", x=x, w=w, b=(2,))
        for side in ('auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"')
        for layer, x, w in (
            (f"Conv<{side}, strides=[2, 1, 1, 1]>", (1, 2, 4, 3, 2, 2), (2, 2, 3, 2, 1, 1)),
            (f"ConvTranspose<{side}, strides=[3, 1]>", (2, 3, 4, 3), (3, 2, 2, 2)),
        )
    ),
    form(
        "y = ConvTranspose<strides=[2, 2], output_shape=[8, 7], group=2>(x, w)",
        x=(2, 4, 4, 3),
        w=(4, 3, 3, 2),
    ),
    form(
        "y = ConvTranspose<strides=[2, 1, 1, 1], output_padding=[1, 0, 0, 0],"
        " pads=[1, 0, 0, 1, 0, 1, 0, 0]>(x, w)",
        x=(1, 2, 3, 3, 2, 2),
        w=(2, 3, 2, 2, 1, 2),
    ),
    *(form(f"y = LpPool<p={p}, {WINDOW}>(x)", x=IMAGE) for p in (1, 2, 3)),
    form("y = LpPool<kernel_shape=[2], strides=[3], dilations=[2], ceil_mode=1>(x)", x=(2, 2, 7)),
    form('y = LpPool<kernel_shape=[2, 2, 3], auto_pad="SAME_LOWER">(x)', x=(1, 2, 3, 2, 4)),
    *(form(f"y = GlobalLpPool<p={p}>(x)", x=(2, 2, 9, 9)) for p in (1, 2, 3)),
    form(f"y, i = MaxPool<{WINDOW}, storage_order=1>(x)", x=IMAGE),
    form(f"y = MaxPool<{WINDOW}>(x)", dtype=np.float64, x=IMAGE),
    # These windows overlap, so some indices repeat.
    form(f"p, i = MaxPool<{WINDOW}>(x) y = MaxUnpool<{WINDOW}>(p, i)", x=(2, 2, 5, 6)),
    form(
        "p, i = MaxPool<kernel_shape=[2], strides=[2]>(x) n = Shape(x)"
        " y = MaxUnpool<kernel_shape=[2], strides=[2]>(p, i, n)",
        x=(2, 2, 7),
    ),
    form("y = Col2Im(x, n, k)", x=(2, 12, 6), n=[3, 5], k=[2, 3]),
    form(
        "y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]>(x, n, k)",
        x=(2, 8, 9),
        n=[4, 4],
        k=[2, 2],
    ),
    # ORT's is wrong with dilations on three axes.
    form(
        "y = Col2Im<strides=[2, 1, 1], pads=[1, 0, 0, 2, 1, 0]>(x, n, k)",
        x=(2, 8, 24),
        n=[4, 4, 2],
        k=[2, 2, 1],
    ),
    form("y = CenterCropPad(x, n)", x=(4, 5, 2), n=[7, 2, 3]),
    form("y = CenterCropPad<axes=[-1, 0]>(x, n)", x=(4, 5, 2), n=[6, 1]),
    form("y = LRN<size=5>(x)", 9, x=(2, 7, 3, 2)),
    form("y = LRN<size=3, alpha=2.0, beta=0.6, bias=0.5>(x)", x=(2, 2, 3, 2)),
    form("y, m, i = LayerNormalization<axis=2>(x, s, b)", x=IMAGE, s=(5, 6), b=(5, 6)),
    form("n, m, i = LayerNormalization(x, s) y = Mul(m, i)", x=IMAGE, s=(6,)),
    form("y = RMSNormalization<axis=-2>(x, s)", 23, x=IMAGE, s=(5, 6)),
    *(form(f"y = LpNormalization<p={p}, axis=1>(x)", x=IMAGE) for p in (1, 2)),
    form("y = BatchNormalization(x, s, c, m, v)", x=(2, 4, 2, 1, 2, 3), **BY_CHANNEL, **POSITIVE),
    form(
        "y = BatchNormalization(x, s, c, m, v)", x=(5,), **dict.fromkeys("scm", (1,)), v=floats(2)
    ),
    form(
        "e = Exp(v) y, a, b = BatchNormalization<training_mode=1>(x, s, c, m, e)",
        dtype=np.float64,
        x=IMAGE,
        v=(4,),
        **BY_CHANNEL,
    ),
]


@pytest.mark.parametrize("each", FORMS)
def test_gradient(each):
    each.check_gradient(dynamic=True)


@pytest.mark.parametrize("each", FORMS)
def test_verdict(each):
    each.check_verdict()


@pytest.mark.parametrize(
    "each",
    [
        form("y = Conv<pads=[1, 1, 1, 1]>(x, w, b)", 7, x=IMAGE, w=(3, 4, 3, 3), b=(3,)),
        form("y = BatchNormalization(x, s, c, m, v)", 7, x=IMAGE, **BY_CHANNEL, **POSITIVE),
        form(
            "y = BatchNormalization<spatial=0>(x, s, c, m, v)",
            7,
            x=(2, 4, 3),
            **dict.fromkeys("scm", (4, 3)),
            v=np.ones((4, 3), np.float32),
        ),
    ],
)
def test_an_opset_too_old_to_convert_has_a_verdict(each):
    each.check_verdict()


def test_any_index_of_a_tied_maximum_is_right():
    model = parse("(float[1, 1, 4] x) => (y, i) { y, i = MaxPool<kernel_shape=[3]>(x) }")
    trace = {"x": floats(5, 1, 5, 2)[None, None], "y": floats(5, 5)[None, None]}
    found = [
        verdict(model, trace | {"i": np.array([[i]])}) for i in ([0, 2], [2, 2], [1, 2], [0, 0])
    ]
    assert found == ["pass", "pass", "fail", "fail"]


def test_lrn_allows_for_a_sum_that_slides_past_a_large_channel():
    x = np.random.default_rng(0).uniform(1, 2, (1, 16, 4, 4)).astype(np.float32)
    x[:, 1] *= 100
    model = parse("(float[1, 16, 4, 4] x) => (y) { y = LRN<size=3, alpha=1.0>(x) }")
    trace = {"x": x} | run_by_name(model, {"x": x})
    assert verdict(model, trace) == "pass"
    trace["y"][0, 8, 0, 0] *= 1.02
    assert verdict(model, trace) == "fail"
