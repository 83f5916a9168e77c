"""Graphs that ORT's optimizer gets wrong run right in our sessions and from our files.

The other graphs stay fused.
"""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import ortgrad
from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.runtime.runner import Runner, session_options
from support.data import normal
from support.models import bare_session, parse


def unoptimized(model, feeds):
    options = session_options(None, threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def converted(model, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Resize node")
        return ortgrad.convert(model, **options)


def assert_right(model, feeds, *, every_file=False):
    sessions = [
        ortgrad.InferenceSession(model, threads=1),
        bare_session(converted(model), ours=True),
    ]
    if every_file:
        sessions += map(bare_session, (converted(model, optimize=True), ortgrad.lower(model)))
    expected = unoptimized(model, feeds)
    for session in sessions:
        np.testing.assert_allclose(session.run(None, feeds)[0], expected, 1e-5, 1e-5, strict=True)


def operators_that_run(model, tmp_path):
    options = session_options("cpu", threads=1)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    Runner(convert_model(model).model, options)
    return [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]


def normalization(centred, opset=17, shape=(4, 4), power=2, epsilon=0.5, dtype="f4", **parts):
    parts = {"keep": 1, "sub": "x, m", "add": "v, e", "div": "c, s", "root": "a"} | parts
    mean = f"ReduceMean<axes = [-1], keepdims = {parts['keep']}>"
    kind = {"f4": "float", "f8": "double"}[dtype]
    centre = f"m = {mean}(x) c = Sub({parts['sub']})" if centred else "c = Neg(x)"
    text = f"""({kind}{list(shape)} x) => (y) {{
        {centre} q = Pow(c, p) v = {mean}(q) a = Add({parts["add"]}) same = Identity(a)
        s = Sqrt({parts["root"]}) n = Div({parts["div"]}) z = Mul(g, n) y = Add(b, z) }}"""
    if parts["root"] == "a":
        text = text.replace("same = Identity(a)", "")
    constants = {"p": power, "e": epsilon, "g": normal([4], seed=1), "b": normal([4], seed=2)}
    model = parse(text, opset, **{name: np.array(v, dtype) for name, v in constants.items()})
    return model, {"x": normal(shape).astype(dtype)}


@pytest.mark.parametrize("centred", [True, False], ids=["layer", "rms"])
@pytest.mark.parametrize(
    "change",
    [
        {"keep": 0},
        {"keep": 0, "opset": 13},
        {"keep": 0, "root": "same"},
        {"power": 4},
        {"sub": "m, x"},
        {"div": "s, c"},
        {"add": "e, v"},
        {"shape": (4,)},
        {"shape": (4, 1)},
        {"epsilon": [1, 2, 3, 4]},
        {"epsilon": [[[0.5]]]},
        {"dtype": "f8"},
    ],
    ids=str,
)
def test_a_chain_that_only_looks_like_a_normalization(centred, change):
    assert_right(*normalization(centred, **change))


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("centred", [True, False])
def test_a_true_normalization_stays_fused(centred, opset, tmp_path):
    model, feeds = normalization(centred, opset)
    fused = "LayerNormalization" if centred else "SimplifiedLayerNormalization"
    assert fused in operators_that_run(converted(model), tmp_path)
    assert_right(model, feeds)


@pytest.mark.host_only
@pytest.mark.parametrize(("kind", "dtype"), [("double", "f8"), ("uint8", "u1")])
def test_a_normalization_behind_a_cast(kind, dtype):
    model, _ = normalization(True)
    cast = parse(f"({kind}[4, 4] raw) => (x) {{ x = Cast<to = 1>(raw) }}").graph
    model.graph.input[0].CopyFrom(cast.input[0])
    model.graph.node.insert(0, cast.node[0])
    assert_right(model, {"raw": np.abs(normal((4, 4)) * 9).astype(dtype)})


@pytest.mark.host_only
def test_a_normalization_whose_scale_has_another_type():
    text = """(float[4, 4] x) => (y) { m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) q = Pow(c, two)
        v = ReduceMean<axes = [-1]>(q) a = Add(v, two) s = Sqrt(a) n = Div(c, s)
        wide = Cast<to = 11>(n) z = Mul(wide, g) y = Add(z, g) }"""
    model = parse(text, 17, two=np.array(2, "f4"), g=normal([4]).astype("f8"))
    assert_right(model, {"x": normal((4, 4))})


@pytest.mark.host_only
@pytest.mark.parametrize("opset", [13, 17])
def test_a_false_normalization_of_an_empty_batch(opset):
    model, feeds = normalization(True, opset, power=4)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert_right(model, {"x": feeds["x"][:0]})


def test_a_false_normalization_inside_a_branch():
    inner, feeds = normalization(True, keep=0)
    model = parse(
        """(float[4, 4] x, bool on) => (float[4, 4] out) {
            out = If(on) <then_branch = a () => (y) { y = Neg(x) },
                          else_branch = b () => (y) { y = Neg(x) }> }""",
        17,
    )
    del inner.graph.input[:]
    model.graph.node[0].attribute[0].g.CopyFrom(inner.graph)
    assert_right(model, feeds | {"on": np.array(True)}, every_file=True)


def clipped(kind, dtype):
    text = f"({kind}[4] x) => ({kind}[4] y) {{ r = Relu(x) y = Clip(r, low, high) }}"
    return parse(text, low=np.array(-1, dtype), high=np.array(2, dtype))


@pytest.mark.parametrize(("kind", "dtype"), [("double", "f8"), ("int32", "i4"), ("int8", "i1")])
def test_relu_then_clip(kind, dtype):
    assert_right(clipped(kind, dtype), {"x": np.array([-3, 0, 1, 5], dtype)})


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ([4, 4], "t = Transpose(a)"),
        ([2, 4, 4], "t = Transpose<perm = [0, 2, 1]>(a)"),
        ([4, 4, 4], "t = Transpose<perm = [1, 2, 0]>(a)"),
        ([4, 4], "u = Transpose(a) k = Constant<value = float {2}>() t = Mul(u, k)"),
    ],
)
def test_a_transposed_matrix_times_a_vector(shape, body):
    model = parse(f"(float{shape} a, float[4] b) => (y) {{ {body} y = MatMul(t, b) }}")
    feeds = {"a": normal(shape), "b": normal([4])}
    assert_right(model, feeds)
    assert ortgrad.validate(model, feeds).ok


@pytest.mark.host_only
def test_the_transposes_in_the_bodies_of_an_optimized_file():
    text = """(float[2, 8, 8] x) => (y) {
        a = Conv<pads = [1, 1]>(x, w) b = Conv<pads = [1, 1]>(a, w)
        t = Transpose<perm = [0, 2, 1]>(b) y = MatMul(t, v) }"""
    model = parse(text, w=normal((8, 8, 3)) / 8, v=normal([8], seed=1))
    assert_right(model, {"x": normal((2, 8, 8), seed=2)}, every_file=True)


@pytest.mark.host_only
@pytest.mark.parametrize(
    "layer",
    [
        "c = Gemm(a, w, bias)",
        "v = DequantizeLinear(codes, coarse) c = Gemm(a, v, bias)",
        "f = Transpose(a) c = Gemm(f, w)",
        "p = MatMul(a, w) c = Add(p, bias)",
        "r = Unsqueeze(a, first) k = Unsqueeze(w, last) c = Conv(r, k, bias)",
    ],
)
def test_float_weights_between_quantised_nodes(layer):
    text = f"""(uint8[4, 4] x) => (y) {{ a = DequantizeLinear(x, coarse, zero) {layer}
        q = QuantizeLinear(c, fine, zero) y = DequantizeLinear(q, fine, zero) }}"""
    # One weight is large, so that int8 would round the small ones to zero.
    w = np.diag(np.float32([1000, 1, 1, 1]))
    numbers = {"coarse": np.float32(4), "fine": np.float32(0.25), "zero": np.uint8(0)}
    weights = {"w": w, "bias": np.ones(4, "f4"), "codes": np.eye(4, dtype=np.int8)}
    model = parse(text, first=np.array([0]), last=np.array([2]), **numbers, **weights)
    assert_right(model, {"x": np.ones((4, 4), np.uint8)}, every_file=True)


def resized(mode, scales, first=(0, 3, 1, 2)):
    text = f"""(float[2, 4, 6, 4] x) => (y) {{ a = Transpose<perm = {list(first)}>(x)
        b = Resize<mode = "{mode}">(a, "", s)
        y = Transpose<perm = {np.argsort(first).tolist()}>(b) }}"""
    return parse(text, s=np.array(scales, np.float32))


@pytest.mark.parametrize(
    "model",
    [
        resized("cubic", [1, 1, 0.5, 0.5]),
        resized("cubic", [1, 1, 2, 2], (0, 2, 3, 1)),
        resized("linear", [1, 1, 2, 2], (0, 2, 3, 1)),
        resized("linear", [1, 2, 2, 1]),
    ],
    ids=["cubic down", "cubic up", "linear", "linear across channels"],
)
def test_a_resize_between_transposes(model):
    assert_right(model, {"x": normal([2, 4, 6, 4])})


@pytest.mark.parametrize("scale", [0.5, 2])
def test_a_trainer_runs_a_cubic_resize_between_transposes(scale):
    text = """(float[N, 6, 6, 3] x) => (float[N, 2] y) {
        a = Transpose<perm = [0, 3, 1, 2]>(x) b = Resize<mode = "cubic">(a, "", s)
        c = Transpose<perm = [0, 2, 3, 1]>(b) f = Flatten(c) y = Gemm(f, w) }"""
    w, x = normal((int(108 * scale**2), 2)) / 10, normal((4, 6, 6, 3))
    model = parse(text, s=np.array([1, 1, scale, scale], np.float32), w=w)
    loss = ortgrad.Trainer(model, loss="mse").step(x, np.zeros((4, 2), np.float32))
    assert loss == pytest.approx(np.mean(unoptimized(model, {"x": x}) ** 2), rel=1e-5)


def dropout(training):
    text = "(float[4096] x) => (y) { a = Abs(x) d = Dropout(a, ratio, on) y = Neg(d) }"
    return parse(text, ratio=np.array(0.5, np.float32), on=np.array(training))


@pytest.mark.parametrize(
    ("model", "gone"),
    [
        (clipped("float", "f4"), "Relu"),
        (dropout(False), "Dropout"),
        (resized("linear", [1, 1, 2, 2]), "Transpose"),
        (
            parse("(float[4, 4] a, float[4, 4] b) => (y) { t = Transpose(a) y = MatMul(t, b) }"),
            "Transpose",
        ),
    ],
    ids=["clip", "dropout", "resize", "matmul"],
)
def test_what_ort_rewrites_correctly_is_still_rewritten(model, gone, tmp_path):
    assert gone not in operators_that_run(converted(model), tmp_path)


def test_a_pad_that_names_its_axes_behind_a_transpose():
    text = """(float[2, 3, 4] x) => (y) {
        turned = Transpose<perm=[1, 2, 0]>(x) wide = Pad(turned, pads, , axes)
        y = Transpose<perm=[2, 0, 1]>(wide) }"""
    assert_right(parse(text, pads=np.array([1, 1]), axes=np.array([0])), {"x": normal((2, 3, 4))})
