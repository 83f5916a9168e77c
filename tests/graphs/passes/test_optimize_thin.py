"""Thin convolutions behind a Concat or an upsampling, in all three directions."""

import numpy as np
import pytest

import ortgrad
from ortgrad.graphs.ir.network import Network
from support.data import floats, ints, sizes
from support.optimized import assert_unchanged, counts

pytestmark = pytest.mark.host_only

REPEATS = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
COPIES = {"Concat", "NearestInterp", "NearestInterpGrad", "Split"}


def decoder(factors, kernel, *, filters=2, resize=REPEATS, dynamic=True, by_sizes=False, **conv):
    """A step of a U-Net's way up, and feeds of small integers."""
    inputs = {}
    net, low = Network("decoder"), [3, 2, 4][: len(factors)]
    high = [int(size * factor) for size, factor in zip(low, factors, strict=True)]
    feeds = {"low": ints((2, 3, *low)), "skip": ints((2, 3, *high))}
    for name, array in feeds.items():
        free = [f"{name}{axis}" for axis in range(array.ndim)] if dynamic else array.shape
        inputs[name] = net.input(name, [free[0], 3, *free[2:]])
    lists = [None, net.constant("sizes", sizes(2, 3, *high))]
    lists = lists if by_sizes else [net.constant("scales", floats(1, 1, *factors))]
    joined = net(
        "Concat", net("Resize", inputs["low"], None, *lists, **resize), inputs["skip"], axis=1
    )
    w = net.constant("w", ints((filters, 6 // conv.get("group", 1), *kernel)))
    y = net("Conv", joined, w, net.constant("b", ints((filters,))), **conv)
    return net.finish(y=net("Relu", y)), feeds


def copies_left(model, feeds):
    """Of the data, forward and backward. The filter is tried both constant and fed."""
    (y,) = ortgrad.InferenceSession(model).run(None, feeds)
    both = ortgrad.gradient(model, ["low", "skip", "w_1", "b_1"])
    feeds = feeds | {"y_grad": ints(y.shape, seed=1)}
    assert_unchanged(both, feeds, tolerance=1e-5)
    w = next(tensor for tensor in both.graph.initializer if tensor.name == "w_1")
    both.graph.input.add(name=w.name).type.CopyFrom(both.graph.output[3].type)
    after = assert_unchanged(both, feeds | {w.name: ints(tuple(w.dims), seed=2)}, tolerance=1e-5)
    nodes = [node for node in after.graph if node.outputs[0].name != "w_1_grad"]
    return {node.op_type for node in nodes if node.outputs[0].dtype.is_floating_point()} & COPIES


@pytest.mark.parametrize(
    ("factors", "kernel", "options"),
    [
        ([2, 2], [3, 3], {"pads": [1] * 4}),
        ([2, 2], [3, 3], {"pads": [1] * 4, "dynamic": False, "by_sizes": True}),
        ([2, 4], [2, 5], {"pads": [1, 0, 0, 3], "resize": {}}),
        ([2], [4], {}),
        ([1, 2, 2], [3, 1, 3], {"pads": [2, 0, 1, 0, 0, 1]}),
    ],
)
def test_neither_the_upsampled_tensor_nor_the_joined_one_is_made(factors, kernel, options):
    assert copies_left(*decoder(factors, kernel, **options)) == set()


@pytest.mark.parametrize(
    ("factors", "options"),
    [
        ([1.5, 2], {}),
        ([2, 2], {"resize": REPEATS | {"nearest_mode": "ceil"}}),
        ([2, 2], {"resize": {"coordinate_transformation_mode": "align_corners"}}),
        ([2, 2], {"strides": [2, 1]}),
        ([2, 2], {"dilations": [2, 1]}),
        ([2, 2], {"pads": [2, 0, 0, 0]}),
    ],
)
def test_an_upsampling_stays_if_the_taps_cannot_be_merged(factors, options):
    left = copies_left(*decoder(factors, [2, 2], **options))
    assert left == {"NearestInterp", "NearestInterpGrad"}


@pytest.mark.parametrize("options", [{"filters": 65}, {"group": 2}, {"auto_pad": "SAME_UPPER"}])
def test_other_convolutions_stay_whole(options):
    assert copies_left(*decoder([2, 2], [2, 2], **options)) == COPIES


def test_strict_math_keeps_the_order_of_the_sum():
    model, feeds = decoder([2, 2], [3, 3])
    assert counts(assert_unchanged(model, feeds, math="strict"))["NearestInterp"] == 1


@pytest.mark.parametrize("shape", [(2, 3, 7, 4), (2, 3, 6, 1), (1, 3, 6, 4)])
def test_parts_that_do_not_fit_are_still_refused(shape):
    model, feeds = decoder([2, 2], [3, 3], pads=[1] * 4)
    with pytest.raises(ortgrad.InputError, match="Concat_1"):
        ortgrad.InferenceSession(model).run(None, feeds | {"skip": np.zeros(shape, np.float32)})
