"""Models that stock ORT runs although no tidy exporter would write them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortgrad
from support.data import F16, F32, flat, floats, line, sizes
from support.models import bare_session, parse, run_stock


def both_ways(model, feeds, precision=None):
    """The first output on our kernels, and lowered."""
    converted = ortgrad.convert(model, precision=precision)
    ours = ortgrad.InferenceSession(converted).run(None, feeds)[0]
    return ours, run_stock(ortgrad.lower(converted), feeds)[0]


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize(("condition", "value"), [(True, 1), (False, 2)])
def test_branches_that_share_every_name_keep_their_own_weights(condition, value, precision):
    branch = "branch () => (float[1, 300, 1] t) {t = Conv(x, w)}"
    text = f"""(float[1, 1, 1] x, bool c) => (float[1, 300, 1] y) {{
        y = If(c) <then_branch = {branch}, else_branch = {branch}>
    }}"""
    model = parse(text, 11)
    for fill, attribute in enumerate(model.graph.node[0].attribute, 1):
        attribute.g.initializer.append(
            numpy_helper.from_array(np.full((300, 1, 1), fill, F32), "w")
        )
    for y in both_ways(model, {"x": line(1), "c": np.array(condition)}, precision):
        assert flat(y) == [value] * 300


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("declared", "body", "default", "fed", "shape"),
    [
        ("float[3] p", "r = Resize(x, e, p)", floats(1, 1, 2), floats(1, 1, 3), [1, 1, 12]),
        (
            "int64[3] p",
            "t = Reshape(x, p) r = Conv(t, w)",
            sizes(1, 1, 4),
            sizes(2, 1, 2),
            [2, 1, 2],
        ),
    ],
)
def test_a_feed_overrides_the_initializer_of_an_input(opset, declared, body, default, fed, shape):
    text = f"(float[1, 1, 4] x, {declared}) => (int64[3] y) {{ {body} y = Shape(r) }}"
    model = parse(text, opset, p=default, e=floats(), w=line(1))
    x = line(1, 2, 3, 4)
    for y in both_ways(model, {"x": x, "p": fed}):
        assert flat(y) == shape
    for y in both_ways(model, {"x": x}):
        assert flat(y) == flat(bare_session(model).run(None, {"x": x})[0])


@pytest.mark.parametrize("opset", [11, 13])
def test_bf16_raises_an_ir_version_that_has_no_such_type(opset):
    text = "(float[1, 1, 2] x, float[1, 1, 1] w) => (float[1, 1, 2] y) {y = Conv(x, w)}"
    model = parse(text, opset, w=line(2))
    model.ir_version = 3
    converted = ortgrad.convert(model, precision="bf16")
    onnx.checker.check_model(converted, full_check=True)
    assert [value.name for value in converted.graph.input] == ["x"]
    assert flat(both_ways(converted, {"x": line(1, 2)})[0]) == [2, 4]


@pytest.mark.parametrize(
    ("type_name", "dtype", "precision"),
    [("float", F32, "bf16"), ("float16", F16, None), ("float16", F16, "fp32")],
)
@pytest.mark.parametrize(
    ("join", "y"),
    [
        ("Concat<axis=2>(c, g)", [40, 40]),
        ("Concat<axis=2>(g, c)", [40, 40]),
        ("Add(c, g)", [80]),
        ("Add(g, c)", [80]),
    ],
)
def test_a_value_of_unknown_type_joins_a_narrowed_one(type_name, dtype, precision, join, y):
    text = f"""({type_name}[1, 1, 1] x) => ({type_name}[1, 1, ?] y) {{
        c = Conv(x, w)
        g = com.microsoft.Gelu(c)
        j = {join}
        y = Conv(j, w)
    }}"""
    model = parse(text, w=line(2, dtype=dtype))
    for result in both_ways(model, {"x": line(10, dtype=dtype)}, precision):
        assert result.dtype == dtype and flat(result) == y


def test_the_mask_of_an_old_dropout_survives_raising_the_opset():
    text = "(float[1, 1, 1] x) => (float[1, 1, 1] y) {d, mask = Dropout(x) y = Conv(d, w)}"
    for y in both_ways(parse(text, 9, w=line(2)), {"x": line(3)}, "bf16"):
        assert flat(y) == [6]


def test_precision_reaches_our_nodes_when_their_data_is_of_unknown_type():
    text = """(float[1, 1, 1] x) => (float[1, 1, 1] y) {
        g = com.microsoft.Gelu(x)
        y = ai.ortgrad.ConvWgrad<kernel_shape=[1]>(g, g)
    }"""
    for y in both_ways(parse(text), {"x": line(10.01)}, "bf16"):
        assert flat(y) == [100]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("stale", [[1, 1, 9], [1, 5, 4], []], ids=["size", "channels", "rank"])
@pytest.mark.parametrize("name", ["r", "c", "d"])
def test_stale_shapes_are_not_trusted(opset, stale, name):
    """They are what is left when someone edits the size of a model's input."""
    text = """(float[1, 1, 4] x) => (int64[3] y, float[1, 1, 4] d) {
        r = Relu(x)
        c = Conv(r, w)
        d = Conv(c, w)
        y = Shape(d)
    }"""
    model, info = parse(text, opset, w=line(2)), helper.make_tensor_value_info(name, 1, stale)
    (model.graph.output[1] if name == "d" else model.graph.value_info.add()).CopyFrom(info)
    for y in both_ways(model, {"x": line(1, 2, 3, 4)}):
        assert flat(y) == [1, 1, 4]


def test_the_declared_shape_of_a_pool_that_rounds_up_is_kept():
    """Before opset 22, ONNX's inference counts a last window that no runtime computes."""
    text = """(float[1, 1, 5] x) => (int64[3] y) <float[1, 1, 3] p> {
        p = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)
        c = Conv(p, w)
        y = Shape(c)
    }"""
    session = ortgrad.InferenceSession(parse(text, w=line(2)))
    assert flat(session.run(None, {"x": line(1, 2, 3, 4, 5)})[0]) == [1, 1, 3]
