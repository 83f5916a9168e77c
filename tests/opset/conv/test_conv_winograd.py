"""math="fast", where Winograd's algorithm applies."""

import numpy as np
import pytest

from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.tools.compare import relative_error
from support.data import BF16, F32, TYPES, ints, last, normal, wide_ranging
from support.nodes import Node, conv_nodes
from support.winograd import PROMISE, is_a_direct_sum, passes

pytestmark = pytest.mark.host_only

# X, W and attributes.
PROBLEMS = {
    "seven_by_seven": ((12, 136, 7, 7), (72, 136, 3, 3), {"pads": (1,) * 4}),
    "odd_channels": ((3, 45, 24, 18), (43, 45, 3, 3), {"pads": (1,) * 4}),
    "line_of_5": ((3, 72, 149), (80, 72, 5), {"pads": (2, 2)}),
    "volume": ((2, 32, 8, 16, 16), (32, 32, 3, 3, 3), {"pads": (1,) * 6}),
    "half_stride": ((2, 16, 41, 24), (16, 16, 3, 3), {"strides": (2, 1)}),
}
DIRECTIONS = pytest.mark.parametrize("direction", range(3), ids=["fprop", "dgrad", "wgrad"])


def nodes_of(name, make_data=normal, make_filter=normal, **extra):
    x_shape, w_shape, attributes = PROBLEMS[name]
    x, w = make_data(x_shape, F32), make_filter(w_shape, F32)
    if extra.get("channels_last"):
        x, w = last(x), last(w)
    return conv_nodes(x, w, make_dy=make_data, **({"math": "fast"} | attributes | extra))


def drawn_nodes(seed, dtype=F32):
    """The three fused forms of a small problem, with every attribute drawn."""
    random = np.random.default_rng(seed)
    rank, group = 1 + seed % 3, int(random.choice([1, 1, 2]))
    axes = [(3, 1)] * 3 + [(3, 2), (4, 2), (5, 1), (7, 1), (1, 1)]
    kernel, strides = np.array([axes[random.integers(7 + (i > 0))] for i in range(rank)]).T
    if rank == 3:
        kernel = np.where(kernel > 4, 3, kernel)
    order = random.permutation(rank)
    kernel, strides = kernel[order].tolist(), strides[order].tolist()
    sizes = [int(taps + random.integers((150, 20, 7)[rank - 1])) for taps in kernel]
    inputs, outputs = random.choice([8, 16, 21, 32, 48, 70, 80][: 9 - rank - group], 2).tolist()
    attributes = {
        "strides": strides,
        "pads": random.choice([0, 1, 1, 2, 2, 9][: 8 - rank], 2 * rank).tolist(),
        "group": group,
        "mode": str(random.choice(["cross_correlation", "convolution"])),
        "channels_last": int(random.random() < 0.7),
        "filter_channels_last": int(random.integers(2)),
    }
    x = normal((2, group * inputs, *sizes), dtype)
    w = normal((group * outputs, inputs, *kernel))
    x = last(x) if attributes["channels_last"] else x
    w = last(w) if attributes["filter_channels_last"] else w
    forward = Node("FusedConvFprop", [x, w], attributes)
    y = normal(
        forward.operator.infer(attributes, [*map(ValueInfo.of_array, (x, w))])[0].shape, dtype
    )
    fused = attributes | ({"lowest": -5.0, "highest": 40.0} if random.integers(2) else {})
    wanted = random.integers(2, size=2)

    def epilogue(channels, addend):
        return [normal((group * channels,)) if wanted[0] else None, addend if wanted[1] else None]

    return (
        Node("FusedConvFprop", [x, w, *epilogue(outputs, y)], fused),
        Node("FusedConvDgrad", [y, w, np.array(x.shape), *epilogue(inputs, x)], fused),
        Node("FusedConvWgrad", [y, x], attributes | {"kernel_shape": kernel}),
    )


@pytest.mark.parametrize("case", range(24))
def test_any_plan_keeps_the_promise_and_the_bound(case, backend, draw_plans):
    seed = 1000 * sum(backend.encode()) + case  # Each instruction set adds cases of its own.
    draw_plans(seed)
    dtype = (F32, *TYPES)[case % 4]
    for node in drawn_nodes(seed, dtype):
        got = node.check(lowered=False)[0]
        if got.dtype == F32:
            assert relative_error(got, node.reference()[0]) < PROMISE, node.op_type


@pytest.mark.parametrize("rank", range(3))
def test_a_seed_makes_most_small_problems_tiled(rank, draw_plans):
    """The others have so much padding that some windows or taps read hardly anything."""
    tiled = []
    for seed in range(rank, 18, 3):
        draw_plans(seed)
        tiled.append([not is_a_direct_sum(node, node.ours()[0]) for node in drawn_nodes(seed)])
    assert (np.mean(tiled, axis=0) > 0.5).all()


@pytest.mark.parametrize("name", ["seven_by_seven", "line_of_5", "volume"])
def test_tiles_are_chosen_where_they_pay_whatever_the_thread_count(name):
    for node in nodes_of(name, channels_last=1):
        got = node.ours(1)[0]
        assert relative_error(got, node.reference()[0]) < PROMISE, node.op_type
        assert not is_a_direct_sum(node, got), node.op_type
        assert all(np.array_equal(got, node.ours(threads)[0]) for threads in (2, 5))


def test_strict_stays_exact(draw_plans):
    draw_plans(0)
    for node in nodes_of("odd_channels", ints, ints, math="strict"):
        node.check(exact=True, lowered=False)


@pytest.mark.parametrize("split_k", [0, 1, 10**9])
def test_a_long_3d_reduction(split_k):
    x, dy = (np.maximum(normal((2, 16, 32, 32, 32), seed=seed), -0.1) for seed in (0, 1))
    attributes = {"kernel_shape": (3,) * 3, "pads": (1,) * 6, "split_k": split_k}
    node = Node("ConvWgrad", [dy - dy.mean(), x], attributes)
    assert relative_error(node.ours()[0], node.reference()[0]) < PROMISE


def test_split_k_decides_how_the_sum_is_cut():
    results = [nodes_of("odd_channels", split_k=count)[2].ours()[0] for count in (1, 3)]
    assert not np.array_equal(*results)


def test_very_many_channels():
    x, w = np.maximum(normal((12, 4096, 7, 7)), 0), normal((32, 4096, 3, 3))
    node = Node("ConvFprop", [x, w], {"pads": (1,) * 4})
    assert relative_error(node.ours()[0], node.reference()[0]) < PROMISE


def test_data_built_to_cancel():
    x, w = normal((2, 64, 28, 28)) + F32.type(1000), normal((64, 64, 3, 3))
    w -= w.mean((2, 3), keepdims=True)
    node = Node("ConvFprop", [x, w])
    sizes = Node("ConvFprop", [np.abs(x), np.abs(w)]).reference()[0]
    assert np.linalg.norm(node.ours()[0] - node.reference()[0]) < PROMISE * np.linalg.norm(sizes)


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
@pytest.mark.parametrize("name", PROBLEMS)
def test_hard_data_raises_no_false_alarm(name, data, draw_plans):
    if name == "half_stride":  # Too small to be tiled otherwise.
        draw_plans(len(data))
    for node in nodes_of(name, *HARD_DATA[data]):
        node.check(lowered=False)


@DIRECTIONS
def test_the_bound_refuses_a_stray_nan_and_a_lost_one(direction):
    node = nodes_of("odd_channels")[direction]
    node.inputs[0] = node.inputs[0].copy()
    node.inputs[0][1, 5, 0, 0] = np.nan
    got = node.ours()[0]
    assert passes(node, got) and not passes(node, np.nan_to_num(got))
    got[0, 0, 0, 0] = np.nan
    assert not passes(node, got)


@pytest.mark.parametrize("channels", [16, 512])
@pytest.mark.parametrize("rounded", [0, 1], ids=["data", "filter"])
@pytest.mark.parametrize("direction", range(2), ids=["fprop", "dgrad"])
def test_the_bound_refuses_a_factor_that_was_rounded_to_bf16(direction, rounded, channels):
    x, w = np.maximum(normal((1, channels, 14, 14)), 0), normal((channels, channels, 3, 3))
    node = conv_nodes(x, w, make_dy=normal, math="fast", pads=(1,) * 4)[direction]
    inputs = list(node.inputs)
    inputs[rounded] = inputs[rounded].astype(BF16).astype(F32)
    assert not passes(node, Node(node.op_type, inputs, node.attributes).ours()[0])


@pytest.mark.parametrize("direction", [0, 2], ids=["fprop", "wgrad"])
def test_the_bound_allows_a_running_sum_of_equal_terms(direction):
    """A blank picture rounds the same way at every step, so the error grows with their number."""
    shapes = [((1, 4096, 3, 3), (1, 4096, 3, 3)), None, ((1, 1, 192, 192), (1, 1, 1, 1))][direction]
    x, w = (np.full(shape, value, F32) for shape, value in zip(shapes, (0.1, 1), strict=True))
    node = conv_nodes(x, w)[direction]
    assert passes(node, np.cumsum(x, dtype=F32)[-1].reshape(1, 1, 1, 1))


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
def test_where_no_tile_applies_fast_is_exact_and_its_bound_is_strict(
    w_shape, attributes, draw_plans
):
    draw_plans(0)
    x, w = ints((4, 16, 24, 24)), ints(w_shape)
    for node in conv_nodes(x, w, make_dy=ints, math="fast", **attributes):
        node.check(exact=True, lowered=False)
        fast, strict = (
            node.operator.arithmetic_errors(node.attributes | {"math": math}, node.inputs)[0]
            for math in ("fast", "strict")
        )
        assert np.array_equal(fast, strict)
