"""Problem strings: what they mean, that they round-trip, and how they are refused."""

import shlex

import numpy as np
import pytest

from ortgrad import InputError
from ortgrad.opset.core.table import OPERATORS
from ortgrad.opset.problems.strings import format_problem, parse_problem, problem_string
from support.data import BF16, F32, floats, ints, sizes

pytestmark = pytest.mark.host_only

EXAMPLE = "wgrad:bf16:nhwc:x=1x23x56x98:w=128x3x3x98:stride=3:pad=4x5"
CANONICAL = [
    EXAMPLE,
    "wgrad:fp32:nchw:x=0x4x9:w=6x2x3:dilation=2:pad=same_lower:group=2:math=strict:split_k=3",
    "fprop:fp16:nchw:x=1x2x5x6:w=3x2x2x2:stride=1x2:pad=0x1x2x3:wtype=fp32:bias:mode=convolution",
    "dgrad:bf16:nhwc:x=1x4x5x6x2:w=3x1x2x3x2:pad=valid:bias=fp32",
    "nearest:fp32:x=2x3x50:scales=1x0.7x2.6:coord=align_corners:round=ceil",
    "nearest:bf16:x=3:y=7",
    "nearest_grad:fp16:x=2x3:y=2x7:coord=asymmetric",
    "nearest_grad:fp32:x=2x3:scales=1x1.3333334",
    "batch_norm:bf16:nhwc:x=2x5x3:training:epsilon=1e-06:momentum=-0.25",
    "batch_norm_grad:fp32:nchw:x=4x3",
]


def test_the_example_means_what_it_says():
    problem = parse_problem(EXAMPLE)
    dy, x = problem.make_inputs()
    assert problem.operator.name == "ConvWgrad"
    assert (dy.shape, x.shape, dy.dtype, x.dtype) == ((1, 10, 22, 128), (1, 23, 56, 98), BF16, BF16)
    assert problem.attributes == {
        "channels_last": 1,
        "kernel_shape": (3, 3),
        "strides": (3, 3),
        "pads": (4, 5, 4, 5),
    }


def test_the_strings_cover_every_operator():
    assert {parse_problem(text).operator.name for text in CANONICAL} == set(OPERATORS)


@pytest.mark.parametrize("text", CANONICAL)
def test_a_string_round_trips_through_its_inputs(text):
    problem = parse_problem(text)
    assert format_problem(problem.operator, problem.attributes, problem.make_inputs()) == text
    assert shlex.quote(text) == text


def test_order_is_free_and_defaults_are_dropped():
    problem = parse_problem("fprop:data=ones:pad=1x1x1x1:w=1x1x3x3:stride=1:x=1x1x4x4:math=fast")
    assert problem_string(problem) == "fprop:fp32:nchw:x=1x1x4x4:w=1x1x3x3:pad=1:data=ones"


def test_an_empty_scales_input_is_no_scales():
    text = format_problem(OPERATORS["NearestInterp"], {}, [ints((2, 3)), floats(), sizes(2, 5)])
    assert text == "nearest:fp32:x=2x3:y=2x5"


def test_inputs_follow_the_seed_and_the_kind_of_data():
    def x(suffix="", seed=0):
        return parse_problem(f"batch_norm:x=9x9{suffix}").make_inputs(seed)[0]

    assert np.array_equal(x(), x()) and not np.array_equal(x(), x(seed=1))
    assert np.array_equal(x(), x().astype(BF16).astype(F32))
    assert not np.array_equal(x(":data=normal"), x(":data=normal").astype(BF16).astype(F32))
    assert (x(":data=ones") == 1).all()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_saved_statistics_are_those_of_the_forward(layout):
    problem = parse_problem(f"batch_norm_grad:{layout}:x=3x4x5:training")
    _, x, scale, *saved = problem.make_inputs()
    forward = OPERATORS["BatchNormMixed"].reference(problem.attributes, [x, *[scale] * 4])
    np.testing.assert_allclose(saved, forward[3:], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must start with one of fprop"),
        ("conv:x=1x1x3", "not 'conv'"),
        ("fprop:w=1x1x3", "x= is missing"),
        ("fprop:x=1x1x3", "w= is missing"),
        ("fprop:x=1x1x3:w=1x1x3:", "empty field"),
        ("fprop:x=1x1x3:w=1x1x3:x=2", "x is given twice"),
        ("fprop:x=1x1x3:w=1x1x3:bf16:fp16", "both bf16 and fp16"),
        ("fprop:x=1x1x3:w=1x1x3:strides=2", "unknown field 'strides=2'.*stride="),
        ("fprop:x=1x1x3:w=1x1x3:split_k=2", "unknown field 'split_k=2'"),
        ("wgrad:x=1x1x3:w=1x1x3:bias", "unknown field 'bias'"),
        ("fprop:x=1x1x3:w=1x1x3:stride", "stride needs a value"),
        ("fprop:x=1x1x3:w=1x1x3:stride=0", "at least 1"),
        ("fprop:x=1x1x3:w=1x1x3:pad=1x2x3", "pad takes 1 or 2 value"),
        ("fprop:x=1x1x3:w=1x1x3:pad=same", "same_upper"),
        ("fprop:x=1x1x3:w=1x1x3:group=1x1", "group takes one value"),
        ("fprop:x=1x1x3:w=1x1x3:wtype=bf16", "wtype must be one of fp32"),
        ("fprop:x=1,1,3:w=1x1x3", "joined by x"),
        ("fprop:x=1x-1x3:w=1x1x3", "whole numbers"),
        ("fprop:x=1x3:w=1x3", "3 to 5 sizes"),
        ("fprop:x=1x1x3:w=1x1", "w must have 3 sizes"),
        ("dgrad:x=1x2x3:w=1x1x3", "2 channels"),
        ("wgrad:x=1x1x3:w=1x1x5", "filter spans 5 cells"),
        ("nearest:x=3", "exactly one of"),
        ("nearest:x=3:scales=0", "positive"),
        ("nearest:x=3:scales=1e99", "too large for float32"),
        ("nearest:x=3:y=3:nhwc", "unknown field 'nhwc'"),
        ("batch_norm:x=3", "2 to 5 sizes"),
        ("batch_norm:x=3x3:epsilon=nan", "takes numbers"),
        ("batch_norm:x=99999x99999x99999", r"over 2\^32"),
        ("batch_norm:x=0x99999999999", r"over 2\^32"),
        ("nearest:x=3:scales=1e10", r"Y .* over 2\^32"),
        ("fprop:x=1x1x3:w=1x1x3:pad=99999999999", r"Y .* over 2\^32"),
        (f"batch_norm:x=1x{'9' * 19}", "up to 18 digits"),
    ],
)
def test_a_bad_string_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=f"^problem '{text}': .*{cause}"):
        parse_problem(text)
