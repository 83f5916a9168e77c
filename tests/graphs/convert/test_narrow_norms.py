"""A norm that is spelled in parts keeps its range between narrow layers, and its model loads."""

import numpy as np
import onnx
import pytest

import ortgrad
from support.data import normal
from support.models import bare_session, parse, run_stock
from support.optimized import assert_close, counts, optimized

pytestmark = pytest.mark.host_only


def spelled(square="Pow(d, two)", opset=14):
    graph = f"""(float[n, t, 16] x) => (float[n, t, 16] y) {{
        a = MatMul(x, w) centre = ReduceMean<axes=[-1]>(a) d = Sub(a, centre) squares = {square}
        variance = ReduceMean<axes=[-1]>(squares) floor = Add(variance, tiny) std = Sqrt(floor)
        n = Div(d, std) scaled = Mul(n, gain) z = Add(scaled, gain) h = MatMul(z, w) y = Neg(h)
    }}"""
    numbers = {name: np.array(value, "f") for name, value in (("two", 2), ("tiny", 1e-12))}
    return parse(graph, opset, w=normal((16, 16)) / 4, gain=normal((16,), seed=1), **numbers)


@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
def test_a_spelled_layer_norm_runs_in_fp16(square):
    model = spelled(square)
    session = ortgrad.InferenceSession(model, precision="fp16")
    for size in (1e-4, 1e3):  # The squares of these lie outside fp16's range.
        feeds = {"x": normal((2, 3, 16), seed=2) * np.float32(size)}
        assert_close(*session.run(None, feeds), *run_stock(model, feeds), 2**-7)


@pytest.mark.parametrize(("precision", "opset"), [("fp16", 17), ("bf16", 13)])
def test_its_files_run_with_orts_default_options(precision, opset):
    model, feeds = spelled(opset=opset), {"x": normal((2, 3, 16), seed=2)}
    plain = ortgrad.convert(model, precision=precision)
    (expected,) = run_stock(plain, feeds)
    for session in (bare_session(plain, ours=True), bare_session(ortgrad.lower(plain))):
        assert_close(*session.run(None, feeds), expected, 0)

    # What hides the norm from ORT does not pile up, and does not hide it from our passes.
    assert len(ortgrad.convert(plain).graph.node) == len(plain.graph.node)
    assert counts(optimized(plain, training=True))["LayerNorm"] == 1


def test_its_gradient_and_its_training_graph_load(tmp_path):
    """Frozen layers leave a norm with no other users of its parts, and so ORT would fuse it."""
    text = """(float[n, t, 16] x) => (float[n, t, 16] y) {
        half = Cast<to=10>(x) a = Cast<to=1>(half) centre = ReduceMean<axes=[-1]>(a)
        d = Sub(a, centre) squares = Pow(d, two) variance = ReduceMean<axes=[-1]>(squares)
        floor = Add(variance, two) std = Sqrt(floor) n = Div(d, std) scaled = Mul(n, gain)
        z = Add(scaled, gain) y = MatMul(z, w)
    }"""
    model = parse(text, 17, w=normal((16, 16)), gain=normal((16,)), two=np.array(2, "f"))
    ortgrad.Trainer(model, loss="mse", freeze=["gain"]).export_training_graph(
        tmp_path / "step.onnx"
    )
    for file in (ortgrad.gradient(model, ["w"]), onnx.load(tmp_path / "step.onnx")):
        assert bare_session(file, ours=True).get_inputs()[0].name == "x"
