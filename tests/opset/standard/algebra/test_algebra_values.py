"""Zeros, ties, integers and large sizes, where the right values can be worked out by hand."""

import numpy as np
import onnx_ir as ir
import pytest

import ortgrad
from ortgrad.opset.core.table import operator_of
from support.forms import floats, run_by_name, verdict
from support.models import declare, parse
from support.optimized import left_to_ort, optimized

pytestmark = pytest.mark.host_only

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def build(body, opset=21, **inputs):
    """Returns a model with the output y, and its feeds."""
    model = parse(f"() => (y) {{ {body} }}", opset)
    feeds = {name: np.asarray(each) for name, each in inputs.items()}
    model.graph.input.extend(declare(*each) for each in feeds.items())
    return model, feeds


def gradients(body, opset=21, **inputs):
    """Returns the gradient of the sum of y, for each float input."""
    model, feeds = build(body, opset, **inputs)
    names = [name for name, array in feeds.items() if array.dtype.kind == "f"]
    feeds["y_grad"] = np.ones_like(run_by_name(model, feeds)["y"])
    session = ortgrad.InferenceSession(ortgrad.gradient(model, names), threads=1)
    return [each.tolist() for each in session.run(None, feeds)[1:]]


def judge(body, opset=21, y=None, **inputs):
    """Returns the verdict on ORT's result, or on `y`."""
    model, feeds = build(body, opset, **inputs)
    return verdict(
        model, feeds | (run_by_name(model, feeds) if y is None else {"y": np.asarray(y)})
    )


def test_a_product_passes_a_gradient_to_its_only_zero():
    x = floats([2, 3, 4], [2, 0, 4], [0, 3, 0])
    assert gradients("y = ReduceProd(x, a)", x=x, a=[1]) == [[[12, 8, 6], [0, 8, 0], [0, 0, 0]]]
    assert gradients("y = CumProd(x, a)", 26, x=x, a=1) == [[[16, 10, 6], [1, 10, 0], [4, 0, 0]]]


def test_equal_elements_share_the_gradient_of_unique():
    x = floats([3, 1, 3], [4, 1, 4])
    assert gradients("y = Unique<axis=-1, sorted=0>(x)", x=x) == [[[0.5, 1, 0.5]] * 2]


def test_a_range_has_a_gradient_by_its_start_and_step():
    inputs = dict(zip("abc", floats(1, 2.2, 0.5), strict=True))
    assert gradients("y = Range(a, b, c)", **inputs) == [3, 0, 3]


def test_a_singular_matrix_has_its_cofactors_as_gradient():
    assert gradients("y = Det(x)", x=floats([1, 2], [2, 4])) == [[[4, -2], [-2, 1]]]
    assert judge("y = Det(x)", x=np.outer(noise(5), noise(5))) == "pass"


@pytest.mark.parametrize(
    ("reduction", "x", "updates", "expected"),
    [
        ("none", [1, 2], [3, 4, 5], [[0, 0], [0, 1, 1]]),
        ("mul", [2, 0], [0, 4, 5], [[0, 5], [8, 0, 0]]),
        ("max", [3, 2], [3, 1, 5], [[0.5, 0], [0.5, 0, 1]]),
        ("min", [3, 2], [1, 1, 5], [[0, 1], [0.5, 0.5, 0]]),
    ],
)
def test_a_scatter_at_zeros_and_ties(reduction, x, updates, expected):
    body = f'y = ScatterElements<reduction="{reduction}">(x, i, u)'
    assert gradients(body, x=floats(*x), i=[0, 0, 1], u=floats(*updates)) == expected


def test_any_of_several_updates_to_one_place_may_stay():
    inputs = {"x": floats(1, 2), "i": [[0], [0]], "u": floats(3, 4)}
    found = [judge("y = ScatterND(x, i, u)", y=floats(each, 2), **inputs) for each in (3, 4, 1)]
    assert found == ["pass", "pass", "fail"]


@pytest.mark.parametrize("length", [1, 2, 400, 512, 1021, 16384])
def test_a_transform_of_noise_a_tone_or_a_click(length):
    tone = np.cos(np.arange(length) * (2 * np.pi * (length * 3 // 7) / length))
    x = np.stack([noise(length), tone, np.ones(length), np.arange(length) == length - 1])
    model, feeds = build("y = DFT(x)", x=x[..., None].astype(np.float32))
    y = run_by_name(model, feeds)["y"]
    assert verdict(model, feeds | {"y": y}) == "pass"
    y[0, length // 2, 0] += np.abs(y[0]).max() / (1000 if length.bit_count() == 1 else 100)
    assert verdict(model, feeds | {"y": y}) == "fail"


@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("attributes", ["periodic=0", "output_datatype=11", "output_datatype=7"])
def test_a_long_window(name, attributes):
    assert judge(f"y = {name}<{attributes}>(n)", n=1200) == "pass"


@pytest.mark.parametrize(("bands", "length", "low"), [(80, 400, 0), (128, 2048, 20), (8, 15, 1000)])
def test_a_mel_filter_bank(bands, length, low):
    inputs = {"b": bands, "n": length, "r": 16000, "l": np.float32(low), "h": np.float32(7600)}
    assert judge("y = MelWeightMatrix(b, n, r, l, h)", **inputs) == "pass"


def test_a_range_of_floats_may_add_up_its_steps():
    inputs = dict(zip("abc", floats(0.3, 100, 0.1), strict=True))
    assert judge("y = Range(a, b, c)", **inputs) == "pass"
    whole = dict(zip("abc", floats(0, 3, 1), strict=True))
    assert judge("y = Range(a, b, c)", y=floats(0, 1, 2, 3), **whole) == "fail"


def test_a_long_delta_rule_keeps_a_tight_bound():
    k = noise(1, 300, 8)
    k /= np.linalg.norm(k, axis=2, keepdims=True)
    body = (
        'y, s = LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="delta">(q, k, v, , , b)'
    )
    inputs = {"q": noise(1, 300, 8), "k": k, "v": noise(1, 300, 4), "b": k[..., :1] ** 2}
    y = run_by_name(*build(body, 27, **inputs))["y"]
    assert judge(body, 27, y, **inputs) == "pass"
    y[0, -1, 0] += np.abs(y).max() / 1000
    assert judge(body, 27, y, **inputs) == "fail"


def test_a_masked_score_does_not_void_the_bound_of_its_row():
    body, inputs = "s = Add(x, m) y = Softmax(s)", {"x": noise(4), "m": floats(0, 0, -1e9, 0)}
    y = run_by_name(*build(body, **inputs))["y"]
    assert judge(body, y=y, **inputs) == "pass"
    assert judge(body, y=y * np.float32(1.0001), **inputs) == "fail"


def test_a_masked_row_that_the_model_replaces_passes_no_gradient():
    body = "p = Softmax(x) n = IsNaN(p) y = Where(n, z, p)"
    x = floats([0, 0], [-np.inf, -np.inf])
    assert gradients(body, x=x, z=np.float32(0)) == [[[0, 0], [0, 0]], 2]


def test_hardmax_may_take_either_of_two_close_inputs():
    x = floats(1.9, np.nextafter(np.float32(1.9), 2), 1)
    found = [judge("s = Mul(x, x) y = Hardmax(s)", x=x, y=y) for y in np.eye(3, dtype=np.float32)]
    assert found == ["pass", "pass", "fail"]


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {name}(a, b)" for name in ("Div", "Mod", "Mul", "BitwiseXor", "Max", "MatMul")),
        *(f"y = Reduce{name}(a)" for name in ("Mean", "L1", "L2", "SumSquare", "Prod", "Max")),
        "y = Mod<fmod=1>(a, b)",
        'y = Einsum<equation="ii,ij">(a, b)',
        "y = Cast<to=3>(a)",
    ],
)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_are_exact(body, dtype):
    inputs = {"a": np.array([[-7, 200], [5, -9]], dtype), "b": np.array([[2, -3], [-4, -2]], dtype)}
    y = run_by_name(*build(body, **inputs))["y"]
    assert [judge(body, y=each, **inputs) for each in (y, y + 1)] == ["pass", "fail"]


def test_an_integer_beyond_float64_is_exact():
    a = np.array([2**60 + 1])
    assert [judge("y = Add(a, a)", y=2 * a + by, a=a) for by in (0, 1)] == ["pass", "fail"]


def test_a_cast_is_free_only_outside_its_range():
    body, x = "y = Cast<to=2>(x)", floats(300, -5, 7.9)
    assert judge(body, x=x, y=np.uint8([255, 0, 7])) == judge(body, x=x) == "pass"
    assert judge(body, x=x, y=np.uint8([255, 0, 8])) == "fail"


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4", "UINT2"])
def test_a_cast_to_a_type_that_numpy_lacks(name):
    dtype, x = ir.DataType[name], floats(0, 1, 3, 0.7, -0.7, 2.5, 1.2)
    model, feeds = build(f"y = Cast<to={dtype.value}>(x)", 25, x=x)
    (y,) = ortgrad.InferenceSession(model, threads=1).run(None, feeds)
    assert y.dtype == dtype.numpy() and y[:3].astype(float).tolist() == [0, 1, 3]
    back, _ = build("y = Cast<to=1>(x)", 25, x=y)
    (wide,) = ortgrad.InferenceSession(back, threads=1).run(None, {"x": y})
    assert wide.tolist() == y.astype(float).tolist()
    assert ortgrad.validate(*build(f"a = Cast<to={dtype.value}>(x) y = Cast<to=1>(a)", 25, x=x)).ok
    y[-1] = 3
    assert verdict(model, feeds | {"y": y}) == "fail"


@pytest.mark.parametrize(
    "body",
    ["v, y = TopK(x, k)", "y = ArgMax(x)", "y = Hardmax(x)", "u = Unsqueeze(x, k) y = DFT(u)"],
)
def test_a_nan_in_the_input_is_no_fault_of_the_node(body):
    x = noise(4, 6)
    x[1, 2], x[2, 0] = np.nan, np.inf
    assert ortgrad.validate(*build(body, x=x, k=[2])).ok


@pytest.mark.parametrize("equation", ["bti,oi->bto", "oi,bti->bto"])
def test_an_einsum_with_a_weight_trains_on_our_kernels(equation):
    operands = "x, w" if equation.startswith("b") else "w, x"
    graph = f'(float[n, t, 8] x) => (y) {{ y = Einsum<equation="{equation}">({operands}) }}'
    step = optimized(ortgrad.gradient(parse(graph, w=noise(4, 8)), ["x", "w"]), training=True)
    assert not left_to_ort(step) and sum(bool(operator_of(node)) for node in step.graph) == 3
