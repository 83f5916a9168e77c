"""math="fast" on problems large enough for Winograd's algorithm."""

import numpy as np
import pytest

from ortgrad.tools.compare import compare, relative_error
from support.data import BF16, F16, F32, ints, last, normal, wide_ranging
from support.nodes import Node, conv_nodes

pytestmark = pytest.mark.host_only

# X, W and attributes. Between them, they use every scheme and every way of sharing a factor.
PROBLEMS = {
    "two_by_two": ((96, 128, 2, 2), (64, 128, 3, 3), {"pads": (1,) * 4}),
    "three_by_five": ((20, 40, 3, 5), (72, 40, 3, 3), {"pads": (1,) * 4}),
    "seven_by_seven": ((12, 136, 7, 7), (72, 136, 3, 3), {"pads": (1,) * 4}),
    "odd_channels": ((3, 37, 24, 18), (43, 37, 3, 3), {"pads": (1,) * 4}),
    "unpadded": ((3, 32, 21, 30), (24, 32, 3, 3), {}),
    "overpadded": ((2, 32, 15, 17), (40, 32, 3, 3), {"pads": (4, 0, 2, 5)}),
    "flipped": ((2, 32, 19, 20), (32, 32, 3, 5), {"pads": (1, 0, 2, 3), "mode": "convolution"}),
    "groups": ((2, 72, 20, 21), (96, 24, 3, 3), {"auto_pad": "SAME_LOWER", "group": 3}),
    "column": ((2, 64, 27, 9), (64, 64, 7, 1), {"pads": (3, 0, 3, 1)}),
    "seven_taps": ((6, 32, 14, 22), (32, 32, 7, 7), {"pads": (3,) * 4}),
    "line_of_3": ((3, 96, 150), (64, 96, 3), {"pads": (1, 1)}),
    "line_of_5": ((3, 72, 149), (80, 72, 5), {"pads": (2, 2)}),
    "volume": ((2, 24, 8, 9, 12), (32, 24, 3, 3, 3), {"pads": (1,) * 6, "mode": "convolution"}),
    "slab": ((2, 32, 9, 3, 12), (32, 32, 3, 1, 5), {"pads": (1, 0, 2) * 2}),
    "stride": ((12, 128, 28, 16), (128, 128, 3, 3), {"pads": (1,) * 4, "strides": (2, 2)}),
    "half_stride": ((3, 64, 25, 24), (64, 64, 3, 3), {"strides": (2, 1), "mode": "convolution"}),
}
DIRECTIONS = pytest.mark.parametrize("direction", range(3), ids=["fprop", "dgrad", "wgrad"])


def nodes_of(name, make_data=normal, make_filter=normal, dtype=F32, **extra):
    x_shape, w_shape, attributes = PROBLEMS[name]
    x, w = make_data(x_shape, dtype), make_filter(w_shape, F32)
    if extra.get("channels_last"):
        x, w = last(x), last(w)
    return conv_nodes(x, w, make_dy=make_data, **({"math": "fast"} | attributes | extra))


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_problem_keeps_the_promise_and_is_not_a_direct_sum(name, channels_last):
    strict = nodes_of(name, channels_last=channels_last, math="strict")
    differs = []
    for node, direct in zip(nodes_of(name, channels_last=channels_last), strict, strict=True):
        got = node.ours()[0]
        assert relative_error(got, node.reference()[0]) < 5e-6, node.op_type
        differs.append(not np.array_equal(got, direct.ours()[0]))
    assert any(differs)


@pytest.mark.parametrize(("dtype", "channels_last"), [(BF16, 1), (F16, 0)])
@pytest.mark.parametrize("name", ["odd_channels", "volume", "half_stride"])
def test_narrow_data_with_master_weights(name, dtype, channels_last):
    for node in nodes_of(name, dtype=dtype, channels_last=channels_last):
        node.check(lowered=False)


@pytest.mark.parametrize(("channels_last", "dtype"), [(1, F32), (1, BF16), (0, F32)])
def test_the_epilogue_and_a_filter_in_the_other_layout(channels_last, dtype):
    x, dy, w = (
        normal((3, 37, 17, 18), dtype),
        normal((3, 43, 17, 18), dtype),
        normal((43, 37, 3, 3)),
    )
    x, dy, w = (last(x), last(dy), w) if channels_last else (x, dy, last(w))
    layout = {"channels_last": channels_last, "filter_channels_last": 1 - channels_last}
    layout |= {"pads": (1,) * 4}
    clamped = layout | {"lowest": 0.0, "highest": 20.0}
    Node("FusedConvFprop", [x, w, normal((43,)), dy], clamped).check(lowered=False)
    Node("FusedConvDgrad", [dy, w, np.array(x.shape), normal((37,)), x], clamped).check(
        lowered=False
    )
    Node("FusedConvWgrad", [dy, x], layout | {"kernel_shape": (3, 3)}).check(lowered=False)


@pytest.mark.parametrize("name", ["seven_by_seven", "odd_channels", "volume"])
def test_the_thread_count_changes_no_bit(name):
    for node in nodes_of(name, channels_last=1):
        assert len({node.ours(threads)[0].tobytes() for threads in (1, 2, 5)}) == 1


def test_strict_stays_exact():
    for node in nodes_of("odd_channels", ints, ints, math="strict"):
        node.check(exact=True, lowered=False)


@pytest.mark.parametrize("split_k", [0, 1, 3, 10**9])
def test_a_long_3d_reduction(split_k):
    x, dy = (np.maximum(normal((2, 16, 32, 32, 32), seed=seed), -0.1) for seed in (0, 1))
    attributes = {"kernel_shape": (3,) * 3, "pads": (1,) * 6, "split_k": split_k}
    node = Node("ConvWgrad", [dy - dy.mean(), x], attributes)
    assert relative_error(node.ours()[0], node.reference()[0]) < 5e-6


def test_split_k_decides_how_the_sum_is_cut():
    results = [nodes_of("odd_channels", split_k=count)[2].ours()[0] for count in (1, 3)]
    assert not np.array_equal(*results)


def test_very_many_channels():
    x, w = np.maximum(normal((12, 4096, 7, 7)), 0), normal((32, 4096, 3, 3))
    node = Node("ConvFprop", [x, w], {"pads": (1,) * 4})
    assert relative_error(node.ours()[0], node.reference()[0]) < 5e-6


def test_data_built_to_cancel():
    x, w = normal((2, 64, 28, 28)) + F32.type(1000), normal((64, 64, 3, 3))
    w -= w.mean((2, 3), keepdims=True)
    node = Node("ConvFprop", [x, w])
    sizes = Node("ConvFprop", [np.abs(x), np.abs(w)]).reference()[0]
    assert np.linalg.norm(node.ours()[0] - node.reference()[0]) < 5e-6 * np.linalg.norm(sizes)


def sparse(shape, dtype):
    return normal(shape, dtype) * (normal(shape, seed=1) > 2.8)


def one_tap(shape, dtype):
    w = np.zeros(shape, dtype)
    w.reshape(*shape[:2], -1)[..., 0] = normal(shape[:2])
    return w


def signs_alike_in_every_channel(shape, dtype):
    """Nothing cancels in a sum, and equal terms round alike."""
    signs = np.sign(normal((shape[0], 1, *shape[2:]), dtype))
    return np.ascontiguousarray(np.broadcast_to(signs * F32.type(0.7), shape))


def checkered(shape, dtype):
    return (1.1 - 2.2 * (np.indices(shape)[2:].sum(0) % 2)).astype(dtype)


HARD_DATA = {
    "sparse": (sparse, normal),
    "one_tap": (lambda shape, dtype: wide_ranging(shape, 30), one_tap),
    "ones": (np.ones, np.ones),
    "alike": (signs_alike_in_every_channel,) * 2,
    "checkered": (checkered, signs_alike_in_every_channel),
}


@pytest.mark.parametrize("data", HARD_DATA)
@pytest.mark.parametrize("name", ["seven_by_seven", "overpadded", "line_of_5", "slab", "stride"])
def test_hard_data_raises_no_false_alarm(name, data):
    for node in nodes_of(name, *HARD_DATA[data]):
        node.check(lowered=False)


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["odd_channels", "half_stride"])
def test_a_special_value_stays_near_its_place(name, special):
    for node in nodes_of(name):
        clean = node.ours()[0]
        node.inputs[0] = node.inputs[0].copy()
        node.inputs[0][1, 5, 0, -1] = special
        got = node.check(lowered=False)[0]
        spoiled = np.zeros(got.shape, bool)
        spoiled[5 if node.op_type == "ConvWgrad" else np.s_[1, :, :14, -14:]] = True
        assert not np.isfinite(got).all()
        assert np.array_equal(got[~spoiled], clean[~spoiled])


def passes(node, got):
    expected = node.operator.reference(node.attributes, node.inputs)
    return compare(
        got, expected[0], node.operator.bounds(node.attributes, node.inputs, expected)[0]
    ).ok


@DIRECTIONS
def test_the_bound_refuses_a_stray_nan_and_a_lost_one(direction):
    node = nodes_of("odd_channels")[direction]
    node.inputs[0] = node.inputs[0].copy()
    node.inputs[0][1, 5, 0, 0] = np.nan
    got = node.ours()[0]
    assert passes(node, got) and not passes(node, np.nan_to_num(got))
    got[0, 0, 0, 0] = np.nan
    assert not passes(node, got)


def test_the_bound_notices_one_image_of_128_missing():
    x, dy = normal((128, 16, 14, 14)), normal((128, 16, 12, 12))
    whole = Node("ConvWgrad", [dy, x], {"kernel_shape": (3, 3)})
    assert passes(whole, whole.ours()[0])
    assert not passes(whole, Node("ConvWgrad", [dy[1:], x[1:]], whole.attributes).ours()[0])


@pytest.mark.parametrize(
    ("w_shape", "attributes"),
    [
        ((16, 16, 1, 1), {}),
        ((16, 16, 4, 4), {}),
        ((16, 4, 3, 3), {"group": 4}),
        ((16, 16, 3, 3), {"dilations": (2, 1)}),
        ((16, 16, 3, 3), {"strides": (1, 3)}),
    ],
)
def test_where_no_tile_applies_fast_is_exact_and_its_bound_is_strict(w_shape, attributes):
    x, w = ints((4, 16, 24, 24)), ints(w_shape)
    for node in conv_nodes(x, w, make_dy=ints, math="fast", **attributes):
        node.check(exact=True, lowered=False)
        fast, strict = (
            node.operator.arithmetic_errors(node.attributes | {"math": math}, node.inputs)[0]
            for math in ("fast", "strict")
        )
        assert np.array_equal(fast, strict)
