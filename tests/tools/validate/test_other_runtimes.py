"""What other runtimes were seen to do is no fault, and a fault beside it is still named."""

import numpy as np
import pytest

import ortgrad
from support.data import F32, normal
from support.models import parse
from support.tracing import to_bf16, trace_of

pytestmark = pytest.mark.host_only

LAYER_NORM = """
    [mean] m = ReduceMean <axes = [-1]> (x)
    [centre] d = Sub (x, m)
    two = Constant <value = float {2}> ()
    [square] s = Pow (d, two)
    [variance] v = ReduceMean <axes = [-1]> (s)
    epsilon = Constant <value = float {1e-12}> ()
    [shift] e = Add (v, epsilon)
    [root] r = Sqrt (e)
    [divide] y = Div (d, r)
"""
TOKENS = np.arange(8).reshape(2, 4)


def norm_of_floats():
    model = parse(f"(float[2, 4, 96] x) => (float[2, 4, 96] y) {{{LAYER_NORM}}}", opset=13)
    return model, {"x": normal((2, 4, 96)) + 1}


def norm_of_tokens():
    text = f"(int64[2, 4] ids) => (float[2, 4, 96] y) {{[embed] x = Gather (t, ids) {LAYER_NORM}}}"
    return parse(text, opset=13, t=normal((8, 96)) + 1), {"ids": TOKENS}


def fused_trace(model, feeds):
    """As in OpenVINO, the norm is one kernel, and the tensors inside are computed on the side."""
    trace = trace_of(model, feeds)
    centred = trace["x"] - trace["x"].mean(-1, np.float64, keepdims=True)
    return trace | {"y": (centred / centred.std(-1, keepdims=True)).astype(F32)}


@pytest.mark.parametrize("make", [norm_of_floats, norm_of_tokens])
def test_a_fused_group_need_not_read_the_tensors_inside_it(make):
    model, feeds = make()
    report = ortgrad.validate(model, trace=fused_trace(model, feeds))
    assert {node.verdict for node in report.nodes} == {"pass"}
    assert report.nodes[-1].span[0] == "mean"


@pytest.mark.parametrize(
    ("tensor", "node"), [("m", "mean"), ("d", "centre"), ("r", "root"), ("y", "divide")]
)
def test_a_fault_in_a_fused_group_is_named(tensor, node):
    model, feeds = norm_of_floats()
    trace = fused_trace(model, feeds)
    trace[tensor].flat[np.abs(trace[tensor]).argmax()] *= F32.type(1.0001)
    assert ortgrad.validate(model, trace=trace).first_failure == node


@pytest.mark.parametrize("make", [norm_of_floats, norm_of_tokens])
def test_a_norm_is_judged_without_the_tensors_inside_it(make):
    model, feeds = make()
    y = fused_trace(model, feeds)["y"]
    report = ortgrad.validate(model, trace=feeds | {"y": y})
    assert {node.verdict for node in report.nodes} == {"pass"}
    assert ortgrad.validate(model, trace=feeds | {"y": y * F32.type(1.0001)}).first_failure


def test_a_sum_may_be_computed_from_the_codes_of_its_terms():
    text = """(uint8[256] p, uint8[256] q) => (float[256] y) {
        a = DequantizeLinear (p, first, zero)
        b = DequantizeLinear (q, second, zero)
        [sum] y = Add (a, b)
    }"""
    first, second = np.array(0.1, F32), np.array(0.13, F32)
    model = parse(text, first=first, second=second, zero=np.array(100, np.uint8))
    p = np.arange(256, dtype=np.uint8)
    trace = trace_of(model, {"p": p, "q": p[::-1]})
    y = ((p - 100.0) * float(first) + (p[::-1] - 100.0) * float(second)).astype(F32)
    report = ortgrad.validate(model, trace=trace | {"y": y})
    assert report.ok and len(report.nodes[-1].span) == 3
    assert ortgrad.validate(model, trace=trace | {"y": y + F32.type(1e-4)}).first_failure == "sum"


def test_a_group_excuses_no_zeros_once_its_input_is_freed():
    text = """(float[8, 8] x) => (float[8, 8] y) {
        h = MatMul (x, x)
        s = Sigmoid (h)
        t = Tanh (h)
        [product] y = Mul (s, t)
    }"""
    model = parse(text)
    trace = trace_of(model, {"x": normal((8, 8))})
    del trace["h"]
    assert ortgrad.validate(model, trace=trace | {"y": trace["y"] * 0}).first_failure == "product"


def test_what_follows_an_embedding_may_be_rounded_unseen():
    text = """(int64[2, 4] ids) => (float[2, 4, 96] y) {
        x = Gather (t, ids)
        h = Tanh (x)
        [difference] y = Sub (h, x)
    }"""
    model = parse(text, t=normal((8, 96)))
    y = trace_of(model, {"ids": TOKENS}, bf16=True)["y"]
    assert ortgrad.validate(model, trace={"ids": TOKENS, "y": y}, precision="bf16").ok
    wrong = {"ids": TOKENS, "y": to_bf16(y * F32.type(1.1))}
    assert ortgrad.validate(model, trace=wrong, precision="bf16").first_failure


@pytest.mark.parametrize("op_type", ["Exp", "Softmax"])
@pytest.mark.parametrize(("small", "ok"), [(1.4 * 2.0**-126, True), (2.0**-124, False)])
def test_an_exponential_may_vanish_just_above_the_subnormals(op_type, small, ok):
    model = parse(f"(float[2] x) => (float[2] y) {{y = {op_type} (x)}}")
    trace = {"x": np.log([1, small]).astype(F32), "y": np.array([1, 0], F32)}
    assert ortgrad.validate(model, trace=trace).ok == ok


def test_orts_error_is_left_out_after_a_random_node():
    text = """(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] noisy, float[1, 2, 4, 4] plain) {
        noise = RandomNormalLike (x)
        noisy = Conv (noise, w)
        plain = Exp (x)
    }"""
    report = ortgrad.validate(parse(text, w=normal((2, 2, 1, 1))))
    errors = {output.name: output.ort_error for output in report.outputs}
    assert errors["noisy"] is None and errors["plain"] < 1e-6
