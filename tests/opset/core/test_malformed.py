"""A malformed node is an error that names it and the cause, in the library and in Python."""

import numpy as np
import pytest
from onnx import helper

import ortgrad
from support.data import BF16, F16, floats, ints, sizes
from support.models import bare_session, declare, model_of, parse

X, W, DY = ints((1, 4, 5, 5)), ints((6, 4, 3, 3)), ints((1, 6, 3, 3))
SHAPE, FOUR, KERNEL = sizes(1, 4, 5, 5), floats(1, 1, 1, 1), {"kernel_shape": [3, 3]}

# The operator, its inputs and attributes, and what the message must say.
MALFORMED = [
    ("ConvFprop", [X, ints((6, 3, 3, 3))], {}, "4 channels"),
    ("ConvFprop", [X, ints((6, 4, 3))], {}, "rank"),
    ("ConvFprop", [ints((4, 5)), ints((6, 5))], {}, "rank"),
    ("ConvFprop", [ints((1,) * 6), ints((1,) * 6)], {}, "rank"),
    ("ConvFprop", [X, ints((6, 4, 7, 3))], {}, "filter spans 7"),
    ("ConvFprop", [X, ints((6, 4, 0, 3))], {}, "filter size"),
    ("ConvFprop", [X, ints((5, 2, 3, 3))], {"group": 2}, "5 output channels"),
    ("ConvFprop", [X, W, FOUR], {}, r"B must have shape \[6\]"),
    ("ConvFprop", [X, W.astype(np.float64)], {}, "W must be float32, not float64"),
    ("ConvFprop", [X.astype(F16), W.astype(np.int32)], {}, "W must be float16 or float32"),
    ("ConvFprop", [X.astype(np.int32), W], {}, "int32"),
    ("ConvFprop", [X, W], {"strides": [0, 1]}, "strides"),
    ("ConvFprop", [X, W], {"strides": [1]}, "strides .* 2 values"),
    ("ConvFprop", [X, W], {"strides": [1.0, 2.0]}, "strides"),
    ("ConvFprop", [X, W], {"strides": 2}, "strides"),
    ("ConvFprop", [X, W], {"strides": "2"}, "strides"),
    ("ConvFprop", [X, W], {"dilations": [1, -1]}, "dilations"),
    ("ConvFprop", [X, W], {"dilations": [1, 2**62]}, "dilations|filter spans"),
    ("ConvFprop", [X, W], {"pads": [0, 0, 0, -1]}, "pads"),
    ("ConvFprop", [X, W], {"pads": [1, 1]}, "pads .* 4 values"),
    ("ConvFprop", [X, W], {"pads": [2**31 - 1] * 4}, "too large|GiB of memory"),
    ("ConvFprop", [X, W], {"pads": [0, 0, 0, 2**63 - 1]}, "too large|must lie between"),
    ("ConvFprop", [X, W], {"pads": [1] * 4, "auto_pad": "VALID"}, "auto_pad"),
    ("ConvFprop", [X, W], {"auto_pad": "SAME"}, "auto_pad must be one of"),
    ("ConvFprop", [X, W], {"group": 0}, "group"),
    ("ConvFprop", [X, W], {"group": 1.0}, "group"),
    ("ConvFprop", [X, W], {"group": [1]}, "group"),
    ("ConvFprop", [X, W], {"kernel_shape": [3, 2]}, "kernel_shape"),
    ("ConvFprop", [X, W], {"channels_last": 2}, "channels_last"),
    ("ConvFprop", [X, W], {"mode": "flip"}, "mode must be one of"),
    ("ConvFprop", [X, W], {"mode": 1}, "mode"),
    ("ConvFprop", [X, W], {"math": "exact"}, "math must be one of"),
    ("ConvDgrad", [DY, W, sizes(1, 4, 6, 5)], {}, r"dY must have shape \[1, 6, 4, 3\]"),
    ("ConvDgrad", [DY, W, sizes(1, 4, 5)], {}, "rank"),
    ("ConvDgrad", [DY, W, sizes(1, 4, -5, 5)], {}, "negative"),
    ("ConvDgrad", [DY, W, sizes(2**40, 4, 2**40, 5)], {}, "too large"),
    ("ConvDgrad", [DY, W, SHAPE.reshape(2, 2)], {}, "x_shape must be one-dimensional"),
    ("ConvDgrad", [DY, W, SHAPE.astype(np.int32)], {}, "x_shape must be int64"),
    ("ConvDgrad", [DY, W, SHAPE, floats(1)], {}, r"B must have shape \[4\]"),
    ("ConvWgrad", [DY, X], {}, "kernel_shape is required"),
    ("ConvWgrad", [DY, X], {"kernel_shape": [2, 2]}, "dY must have shape"),
    ("ConvWgrad", [ints((2, 6, 3, 3)), X], KERNEL, "dY must have shape"),
    ("ConvWgrad", [DY, X], KERNEL | {"group": 3}, "4 input channels"),
    ("ConvWgrad", [DY, X], KERNEL | {"split_k": -1}, "split_k"),
    ("NearestInterp", [X], {}, "exactly one of scales and sizes"),
    ("NearestInterp", [X, FOUR, SHAPE], {}, "exactly one of scales and sizes"),
    ("NearestInterp", [X, floats(2, 2)], {}, "one value for each axis"),
    ("NearestInterp", [X, floats(1, 1, np.nan, 1)], {}, "positive and finite"),
    ("NearestInterp", [X, floats(1, 1, 0, 1)], {}, "positive and finite"),
    ("NearestInterp", [X, floats(1, 1, 1e30, 1)], {}, "too large"),
    ("NearestInterp", [X, None, sizes(1, 4, -1, 5)], {}, "negative"),
    ("NearestInterp", [X, None, sizes(5, 5)], {}, "rank"),
    ("NearestInterp", [ints((0, 2)), None, sizes(1, 2)], {}, "empty axis"),
    ("NearestInterp", [X, FOUR], {"nearest_mode": "up"}, "nearest_mode"),
    ("NearestInterp", [X, FOUR], {"coordinate_transformation_mode": "tf_crop_and_resize"}, "crop"),
    ("NearestInterpGrad", [X, sizes(1, 4, 2, 2), floats(1, 1, 2, 2)], {}, "dY must have shape"),
    ("NearestInterpGrad", [X, sizes(2, 2)], {}, "rank"),
    ("BatchNormMixed", [FOUR] * 5, {}, "rank 2 to 5"),
    ("BatchNormMixed", [X, FOUR, FOUR, floats(1), FOUR], {}, r"mean must have shape \[4\]"),
    ("BatchNormMixed", [X, *[FOUR] * 4], {"channels_last": 1}, r"scale must have shape \[5\]"),
    ("BatchNormMixed", [X, *[FOUR] * 4], {"epsilon": -1.0}, "epsilon"),
    ("BatchNormMixed", [X, *[FOUR] * 4], {"epsilon": 1}, "epsilon"),
    ("BatchNormMixed", [X, *[FOUR] * 4], {"momentum": np.nan}, "momentum"),
    ("BatchNormMixed", [X, *[FOUR] * 4], {"training_mode": 2}, "training_mode"),
    ("BatchNormMixedGrad", [DY, X, *[FOUR] * 3], {}, "dY must have shape"),
]
CASES = pytest.mark.parametrize(
    "case", MALFORMED, ids=[f"{index}-{case[0]}" for index, case in enumerate(MALFORMED)]
)


def build(op_type, inputs, attributes):
    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op_type, names, ["out"], "culprit", domain="ai.ortgrad", **attributes)
    return model_of(node, [declare(name, array) for name, array in feeds.items()]), feeds


def run_natively(model, feeds):
    return bare_session(model, ours=True).run(None, feeds)


@CASES
def test_the_library_alone_names_node_and_cause(case):
    *node, cause = case
    with pytest.raises(Exception, match=cause) as raised:
        run_natively(*build(*node))
    assert "culprit" in str(raised.value)


@CASES
def test_a_session_names_node_and_cause(case):
    *node, cause = case
    model, feeds = build(*node)
    with pytest.raises(ortgrad.InputError, match=cause) as raised:
        ortgrad.InferenceSession(model).run(None, feeds)
    assert f"{node[0]} node 'culprit'" in str(raised.value)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (("ConvWgrad", [DY, X.astype(F16)], KERNEL), "X must be float32, not float16"),
        (("BatchNormMixed", [X, FOUR.astype(F16), *[FOUR] * 3], {}), "scale must be float32"),
        (("ConvFprop", [X.astype(BF16), W.astype(F16)], {}), "W must be bfloat16 or float32"),
    ],
)
def test_mixed_float_types_are_refused(node, cause):
    model, feeds = build(*node)
    with pytest.raises(ortgrad.InputError, match=cause):
        ortgrad.convert(model)
    if BF16 not in [array.dtype for array in feeds.values()]:  # A bare `run` takes no bf16.
        with pytest.raises(Exception, match=f"culprit.*{cause}"):
            run_natively(model, feeds)


@pytest.mark.parametrize("use", [ortgrad.convert, ortgrad.lower, ortgrad.InferenceSession])
@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (("ConvFprop", [X, W], {"stride": [2, 2]}), "unknown attribute 'stride'"),
        (("ConvFprop", [X, W], {"split_k": 2}), "unknown attribute 'split_k'"),
        (("ConvFprop", [X], {}), "input W is missing"),
        (("ConvFprop", [X, W, FOUR, FOUR], {}), "at most 3 inputs"),
        (("ConvSideways", [X, W], {}), "ai.ortgrad has only ConvFprop"),
    ],
)
def test_python_rejects_what_the_library_cannot_see(use, node, cause):
    with pytest.raises(ortgrad.InputError, match=f"'culprit'.*{cause}"):
        use(build(*node)[0])


def test_a_session_survives_a_bad_run():
    model = parse(
        "(float[N, C, L] x) => (float[?, ?, ?] y) {y = ai.ortgrad.ConvFprop(x, w)}",
        w=np.ones((1, 2, 1), np.float32),
    )
    session = ortgrad.InferenceSession(model)
    with pytest.raises(ortgrad.InputError, match="3 channels"):
        session.run(None, {"x": ints((1, 3, 4))})
    assert (session.run(None, {"x": np.ones((1, 2, 4), np.float32)})[0] == 2).all()


def test_an_output_larger_than_memory_is_an_error():
    model, feeds = build("NearestInterp", [X, None, sizes(1, 4, 2**24, 2**24)], {})
    with pytest.raises(ortgrad.InputError, match=r"'culprit'.*(memory|alloc)"):
        ortgrad.InferenceSession(model).run(None, feeds)
