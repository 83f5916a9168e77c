"""Our sessions compute quantised models exactly, and whole models validate without false alarms."""

import numpy as np
import pytest

import ortgrad
from ortgrad.graphs.quantization.saturation import cpu_saturates
from support.models import parse
from support.optimized import optimized
from support.quantized import examples, quantized, run_unfused

pytestmark = pytest.mark.host_only

_CONSTANTS = {
    "w": np.full((16, 16), 127, np.int8),
    "one": np.float32(1),
    "step": np.float32(4096),
    "u": np.uint8(0),
    "s": np.int8(0),
}
_QDQ = "a = DequantizeLinear(x, one, u) b = DequantizeLinear(w, one, s) c = MatMul(a, b)"
_SUM = 16 * 255 * 127


def product(body, result="float", opset=21):
    return parse(f"(uint8[4, 16] x) => ({result}[4, 16] y) {{{body}}}", opset, **_CONSTANTS)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (product("y = MatMulInteger(x, w)", "int32"), _SUM),
        (product("y = QLinearMatMul(x, one, u, w, one, s, step, u)", "uint8"), 127),
        (product(f"{_QDQ} y = QuantizeLinear(c, step, u)", "uint8", 13), 127),
        (
            product("a = DequantizeLinear(x, one) b = DequantizeLinear(w, one) y = MatMul(a, b)"),
            _SUM,
        ),
        (  # Two layers share the weight.
            product(
                f"{_QDQ} q = QuantizeLinear(c, step, u) d = DequantizeLinear(q, one, u) "
                "y = MatMul(d, b)"
            ),
            16 * 127 * 127,
        ),
        (  # The weight is quantised in the graph.
            product(
                "f = Cast<to = 1>(w) q = QuantizeLinear(f, one, s) b = DequantizeLinear(q, one, s) "
                "a = DequantizeLinear(x, one, u) y = MatMul(a, b)"
            ),
            _SUM,
        ),
        (product("f = Cast<to = 1>(x) y = com.microsoft.DynamicQuantizeMatMul(f, w, one)"), _SUM),
    ],
)
def test_the_largest_products_do_not_saturate(model, expected):
    (y,) = ortgrad.InferenceSession(model).run(None, {"x": np.full((4, 16), 255, np.uint8)})
    assert (y == expected).all()


def test_a_report_on_stock_ort_explains_its_saturation():
    model, x = product("y = MatMulInteger(x, w)", "int32"), np.full((4, 16), 255, np.uint8)
    report = ortgrad.validate(model, {"x": x}, provider="CPUExecutionProvider")
    assert report.ok != cpu_saturates()
    (node,) = ortgrad.validate(model, trace={"x": x, "y": np.full((4, 16), 262136, np.int32)}).nodes
    assert node.verdict == "fail" and "reduce_range" in node.detail


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.QLinearSoftmax<opset = 13>(x, one, u, step, u)",
        "a = DequantizeLinear(x, one, u) p = Softmax(a) y = QuantizeLinear(p, step, u)",
    ],
)
def test_a_softmax_reaches_its_largest_code(body):
    constants = _CONSTANTS | {"step": np.float32(1 / 255)}
    model = parse(f"(uint8[1, 2] x) => (uint8[1, 2] y) {{{body}}}", **constants)
    (y,) = ortgrad.InferenceSession(model).run(None, {"x": np.array([[200, 0]], np.uint8)})
    assert y.tolist() == [[255, 0]]


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *(("cnn", form) for form in ("qdq", "qdq float weights", "operators", "dynamic")),
        *(("attention", form) for form in ("qdq", "operators", "dynamic", "4 bits", "4 bits qdq")),
    ],
)
def test_what_orts_quantizer_writes_validates(kind, form):
    report = ortgrad.validate(quantized(kind, form), {"x": examples(kind, 8)[0]}, device="cpu")
    assert report.ok and {node.verdict for node in report.nodes} == {"pass"}
    assert len(report.outputs) == 1


def test_only_the_weights_of_our_own_nodes_are_dequantised_ahead():
    """ORT can still run the Gemm on integers."""
    stored = optimized(quantized("cnn", "qdq")).graph.initializers
    assert {"w1_quantized", "w2_quantized", "w3_quantized"} & set(stored) == {"w3_quantized"}


def test_an_output_one_step_off_fails_the_whole_run():
    model, (x, _) = quantized("cnn", "operators int8"), examples("cnn", 8)
    (y,) = run_unfused(model, {"x": x})
    step = np.diff(np.unique(y)).min()
    assert ortgrad.validate(model, trace={"x": x, "y": y}).ok
    (output,) = ortgrad.validate(model, trace={"x": x, "y": y + step}).outputs
    assert not output.ok
