"""Our references of standard operators, against stock ORT and against values worked out by hand."""

import itertools
import math

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

import ortgrad
from ortgrad.graphs.reference.evaluate import NoReference, evaluate
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.table import STANDARD
from support.models import bare_session, declare, model_of, parse
from support.node_cases import cases_of

pytestmark = pytest.mark.host_only

RANDOM = np.random.default_rng(0)
PADDINGS = ("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners")


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def pick(*choices):
    return choices[RANDOM.integers(len(choices))]


def whole(low, high, count):
    return RANDOM.integers(low, high + 1, count).tolist()


def call(op_type, *inputs, opset=22, outputs=1, **attributes):
    """A model of one node, and its feeds."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    feeds = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(outputs)], **attributes)
    return model_of(node, [declare(*feed) for feed in feeds.items()], opset), feeds


def reference(*arguments, **attributes):
    model, feeds = call(*arguments, **attributes)
    return list(evaluate(ir.from_proto(model), feeds).values())


def pools():
    for _ in range(150):
        rank, padding = pick(1, 2, 3), pick(*PADDINGS)
        kernel, same = whole(2, 3, rank), padding.startswith("SAME")
        window = {
            "kernel_shape": kernel,
            "strides": whole(1, 2 if same else 3, rank),
            "dilations": whole(1, 1 if same else 2, rank),
            "pads": [whole(0, taps - 1, 1)[0] for taps in kernel * 2]
            if padding == "NOTSET"
            else None,
            "auto_pad": padding,
            "ceil_mode": pick(0, 1),
        }
        x = np.round(2 * noise(2, 2, *whole(5, 8, rank)))  # Whole numbers make ties.
        yield call("MaxPool", x, outputs=2, storage_order=pick(0, 1), **window)
        yield call("AveragePool", x, count_include_pad=pick(0, 1), **window)
        yield call("LpPool", x, p=pick(1, 2, 3), **window)
    yield call("GlobalLpPool", noise(2, 3, 4, 5), p=3, opset=19)


def resizes():
    for _ in range(200):
        mode = pick("nearest", "linear", "cubic")
        policy = pick(None, None, "stretch", "not_larger", "not_smaller")
        scales = None if policy else floats(pick(0.3, 0.5, 1, 1.1, 2), pick(0.4, 1, 2.6))
        yield call(
            "Resize",
            *(noise(1, 2, *whole(4, 9, 2)), None, scales, whole(2, 12, 2) if policy else None),
            mode=mode,
            axes=[2, 3],
            coordinate_transformation_mode=pick(*COORDINATES, "asymmetric"),
            antialias=0 if mode == "nearest" else pick(0, 1),
            exclude_outside=pick(0, 1) if mode == "cubic" else 0,
            nearest_mode=pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
            cubic_coeff_a=pick(-0.5, -0.75),
            keep_aspect_ratio_policy=policy,
        )
    x, region = noise(1, 2, 5, 7), floats(0, 0, -0.2, 0.3, 1, 1, 0.7, 1.2)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
    for mode in ("nearest", "linear"):
        yield call("Resize", x, region, None, [1, 2, 8, 4], mode=mode, **crop)
        yield call("Resize", x, floats(1, 1, 0.6, 2.6), opset=10, mode=mode)
        yield call("Upsample", x, floats(1, 1, 1.5, 3), opset=9, mode=mode)
        yield call("Upsample", x, opset=7, scales=[1.0, 1.0, 2.0, 2.5], mode=mode)


def grid_samples():
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    for mode, padding, corners in itertools.product(modes, paddings, (0, 1)):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners, "opset": 20}
        yield call("GridSample", noise(2, 2, 4, 5), 2 * noise(2, 3, 6, 2), **options)
        if mode != "cubic":
            yield call("GridSample", noise(2, 2, 4, 1, 3), noise(2, 3, 4, 2, 3), **options)


def spatial():
    for _ in range(20):
        x, boxes = noise(2, 2, 6, 7), RANDOM.uniform(-3, 16, (5, 4)).astype(np.float32)
        examples, (height, width) = RANDOM.integers(0, 2, 5), whole(1, 4, 2)
        scale, rois = pick(0.5, 0.7), np.column_stack([examples, boxes]).astype(np.float32)
        bins = {"output_height": height, "output_width": width, "spatial_scale": scale}
        how = {"mode": pick("avg", "max"), "sampling_ratio": pick(0, 1, 3), "opset": pick(10, 16)}
        yield call("RoiAlign", x, np.sort(boxes), examples, **bins, **how)
        yield call(
            "MaxRoiPool", x, rois, pooled_shape=[height, width], spatial_scale=scale, opset=21
        )
        limits = whole(0, 9, 1), floats(pick(0.1, 0.4)), floats(-1)
        yield call(
            "NonMaxSuppression",
            noise(2, 20, 4),
            noise(2, 3, 20),
            *limits,
            center_point_box=pick(0, 1),
        )
    yield call("AffineGrid", noise(2, 2, 3), [2, 1, 1, 5], opset=20)
    yield call("DeformConv", x, noise(3, 2, 2, 2), noise(2, 8, 5, 6), noise(3), noise(2, 4, 5, 6))
    yield call("Col2Im", noise(2, 8, 6), [3, 4], [2, 2])
    yield call("MaxUnpool", noise(1, 2, 2), [[[1, 1], [3, 5]]], kernel_shape=[2])


def convolutions():
    for _ in range(60):
        rank, groups, padding = pick(1, 2, 3, 4), pick(1, 2), pick(*PADDINGS)
        strides, sizes, kernel = whole(1, 2, rank), whole(5, 6, rank), whole(2, 3, rank)
        window = {
            "strides": strides,
            "dilations": whole(1, 1 if padding.startswith("SAME") else 2, rank),
            "pads": whole(0, 1, 2 * rank) if padding == "NOTSET" else None,
            "auto_pad": padding,
            "group": groups,
        }
        x, w, bias = noise(2, 2 * groups, *sizes), noise(2 * groups, 2, *kernel), noise(2 * groups)
        yield call("Conv", x, w / 8, bias, **window)
        extra = {"output_padding": [stride - 1 for stride in strides]}
        shape = {"output_shape": (np.multiply(sizes, strides) - 1).tolist()}
        yield call("ConvTranspose", x, w / 8, bias, **window, **pick({}, extra, shape))


def normalizations():
    x, scale, bias, mean, variance = noise(2, 4, 3, 5), *np.abs(noise(4, 4))
    for opset in (7, 9, 13, 15):
        yield call("BatchNormalization", x, scale, bias, mean, variance, opset=opset, momentum=0.5)
    yield call("BatchNormalization", x, scale, bias, mean, variance, outputs=3, training_mode=1)
    yield call("BatchNormalization", x, *np.abs(noise(4, 4, 3, 5)), opset=7, spatial=0)
    yield call("InstanceNormalization", x, scale, bias)
    yield call("GroupNormalization", x, scale, bias, num_groups=2, opset=21)
    yield call("GroupNormalization", x, scale[:2], bias[:2], num_groups=2, opset=18)
    yield call("MeanVarianceNormalization", x, opset=13)
    for axis in (1, -1):
        yield call("LayerNormalization", x, noise(*x.shape[axis:]), outputs=3, axis=axis)
        yield call("RMSNormalization", x, noise(*x.shape[axis:]), axis=axis, opset=23)
        yield call("LpNormalization", x, axis=axis, p=pick(1, 2))
    for op_type, opset in itertools.product(("Softmax", "LogSoftmax", "Hardmax"), (9, 11, 13)):
        yield from (call(op_type, x, axis=axis, opset=opset) for axis in (None, 0, 2))


def others():
    x, places = noise(2, 4, 3, 5), RANDOM.integers(-2, 2, (2, 2, 2, 2))
    yield from (call(op_type, y) for op_type in ("Erf", "Softsign") for y in (x, x[0, 0, 0, 0]))
    yield from (call("Gelu", 3 * x, approximate=how) for how in ("none", "tanh"))
    yield call("GatherElements", x, places, axis=-2)
    yield call("GatherND", x, places[0], batch_dims=1)
    yield call("OneHot", [[0, -1], [2, 7]], [3], floats(1, 5), axis=1)
    yield call("Scatter", x[0, 0], [[2, 0]], floats(7, 8)[None], opset=9)
    for reduction in ("add", "mul", "max", "min"):
        yield call("ScatterElements", x, places, noise(2, 2, 2, 2), axis=1, reduction=reduction)
        yield call("ScatterND", x, places[0, 0], noise(2, 3, 5), reduction=reduction)
    losses = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    for op_type, how, ignored in itertools.product(losses, ("mean", "sum", "none"), (None, 1)):
        labels, weights = RANDOM.integers(0, 4, (2, 3, 5)), pick([], [np.abs(noise(4))])
        yield call(op_type, x, labels, *weights, reduction=how, ignore_index=ignored, opset=13)
    for start, end, step in ((-99, -99, -1), (99, 0, -2), (1, 2**63 - 1, 2), (-99, -1, -1)):
        yield call("Slice", x, [start], [end], [-1], [step])
    yield call("Slice", x, starts=[1], ends=[-1], axes=[1], opset=9)
    yield from (call("Flatten", y, axis=axis) for y in (x, x[:0]) for axis in (0, -1, 4))
    yield call("Mean", x, noise(5), x)
    yield call("Unsqueeze", x, axes=[3, 0], opset=9)
    yield call("Squeeze", noise(1, 2, 1, 1), axes=[3, 0], opset=9)


SWEEPS = {
    sweep.__name__: list(sweep())
    for sweep in (pools, resizes, grid_samples, spatial, convolutions, normalizations, others)
}


@pytest.mark.parametrize("name", SWEEPS)
def test_they_agree_with_stock_ort(name):
    for model, feeds in SWEEPS[name]:
        expected = evaluate(ir.from_proto(model), feeds).values()
        # ORT's batch norm overwrites its inputs in training.
        results = bare_session(model).run(None, {n: array.copy() for n, array in feeds.items()})
        for got, value in zip(results, expected, strict=True):
            about = helper.printable_node(model.graph.node[0])
            assert got.shape == value.shape, about
            # A wrong cell or count is off by far more than float32's rounding of these few terms.
            np.testing.assert_allclose(got, value, rtol=1e-5, atol=2e-5, err_msg=about)


def test_every_reference_meets_ort():
    swept = {model.graph.node[0].op_type for calls in SWEEPS.values() for model, _ in calls}
    # The reference of an operator that decomposes also meets ORT on its record's example.
    own = {name for name, each in STANDARD.items() if each.reference and not each.decomposition}
    # The others meet it in ONNX's node tests, but for containers, which only hold their tensors.
    computing = {name for name in own - swept if Trait.CONTAINER not in STANDARD[name].traits}
    assert {name for name in computing if not cases_of(name)} == set()


def test_an_average_counts_the_padding_but_not_what_ceil_mode_adds():
    window = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    (y,) = reference("AveragePool", floats(3, 6, 9, 12)[None, None], count_include_pad=1, **window)
    assert y.ravel() == pytest.approx([9 / 3, 27 / 3, 12 / 2])


def test_indices_count_through_all_planes_at_stride_one():
    x = floats(1, 5, 5, 2, 9, 0, 3, 4).reshape(1, 2, 4)
    _, indices = reference("MaxPool", x, outputs=2, kernel_shape=[2])
    assert indices.tolist() == [[[1, 1, 2], [4, 6, 7]]]


def test_a_nan_is_the_maximum_of_its_windows():
    (y,) = reference("MaxPool", floats(1, np.nan, 3, 4)[None, None], kernel_shape=[2])
    np.testing.assert_array_equal(y.ravel(), [np.nan, np.nan, 4])


def test_where_ort_departs_from_the_specification_they_do_not():
    x = floats(1, 2, 3, 4, 5)[None, None]
    (y,) = reference("MaxPool", x, kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER")
    assert y.ravel().tolist() == [2, 3, 4, 5, 4]
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear", "axes": [2]}
    (y,) = reference("Resize", x, floats(0, 0.5), None, [5], **crop)
    assert y.ravel().tolist() == [1, 1.5, 2, 2.5, 3]


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_what_the_specification_leaves_open_has_no_reference():
    with pytest.raises(NoReference, match="SAME padding is negative"):
        reference("MaxPool", noise(1, 1, 6), kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER")
    with pytest.raises(NoReference, match="empty set"):
        reference("ReduceMean", noise(0, 3), [0])


def test_erf_is_not_rounded_to_float32():
    assert reference("Erf", floats(0.5))[0].tolist() == [math.erf(0.5)]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_constants_are_not_summed_in_their_own_type(dtype):
    """In the weight's type, every one after the first term would be lost."""
    first = 2.0 ** (ml_dtypes.finfo(dtype).nmant + 1)
    weight = np.array([[first] * 2] + [[1, 1]] * 1024).astype(dtype)
    model = parse("() => (y) {y = ReduceSum(w, axes)}", w=weight, axes=np.array([0]))
    assert evaluate(ir.from_proto(model), {})["y"].tolist() == [[first + 1024] * 2]


@pytest.mark.parametrize("subject", [{"device": "cpu"}, {"provider": "CPUExecutionProvider"}])
def test_pools_raise_no_false_alarm(subject):
    text = """(float[2, 3, 8, 8] x) => (float[2, 3, 4, 4] y, int64[2, 3, 4, 4] i) {
        a = AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)
        y, i = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a)
    }"""
    report = ortgrad.validate(parse(text, 19), **subject)
    assert report.ok and [node.verdict for node in report.nodes] == ["pass", "pass"]
