"""What `precision` narrows and what it must not, and standard operators in narrow types."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgrad
from support.data import BF16, F16, F32, flat, floats, line, normal, sizes
from support.models import all_nodes, parse, run_stock

NARROW = pytest.mark.parametrize(("precision", "dtype"), [("bf16", BF16), ("fp16", F16)])
ONE = line(1)
FINE = 1 + 2**-13  # Lost by either narrow type.


def types_in(model):
    values = [value for node in all_nodes(model) for value in node.outputs]
    values += ir.from_proto(model).graph.initializers.values()
    return {value.name: value.dtype.numpy() for value in values}


def run(model, precision=None, **feeds):
    """On our kernels and lowered, which must agree exactly."""
    converted = ortgrad.convert(model, precision=precision)
    onnx.checker.check_model(converted, full_check=True)
    ours = ortgrad.InferenceSession(converted).run(None, feeds)
    for mine, other in zip(ours, run_stock(ortgrad.lower(converted), feeds), strict=True):
        assert mine.dtype == other.dtype and np.array_equal(mine, other)
    return ours


@NARROW
def test_activations_are_narrow_and_parameters_are_not(precision, dtype):
    model = parse(
        """(float[1, 1, 3] x) => (float[1, 1, 3] y) {
            a = Conv(x, w)
            b = Add(a, bias)
            c = Relu(b)
            d = Conv(c, w)
            y = Mul(d, bias)
        }""",
        w=ONE,
        bias=floats(FINE),
    )
    types = types_in(ortgrad.convert(model, precision=precision))
    assert [types[name] for name in "abcd"] == [dtype] * 4
    assert [types[name] for name in ("w", "bias", "y")] == [F32] * 3


@NARROW
def test_our_node_really_receives_the_narrow_type(precision, dtype):
    """ORT likes to run an fp16 node between standard ones in float32, and to drop Casts."""
    model = parse(
        """(float[1, 1, 1] x) => (float[1, 1, 1] y, float[1, 1, 1] z) {
            a = Relu(x)
            b = Conv(a, w)
            y = Relu(b)
            c = Conv(a, one, tiny)
            z = Relu(c)
        }""",
        w=line(FINE),
        one=ONE,
        tiny=floats(2**-13),
    )
    assert list(map(flat, run(model, precision, x=line(FINE)))) == [[1], [1]]
    assert flat(run(model, "fp32", x=ONE)[0]) == [FINE]


def test_an_fp16_file_rounds_where_it_says():
    text = """(float16[1, 1, 1] x) => (float16[1, 1, 1] y) {
        a = Relu(x)
        b = Conv(a, one, tiny)
        y = Sub(b, x)
    }"""
    model = parse(text, one=ONE.astype(F16), tiny=floats(2**-13).astype(F16))
    assert flat(run(model, x=ONE.astype(F16))[0]) == [0]
    assert flat(run(model, "fp32", x=ONE.astype(F16))[0]) == [2**-13]


@NARROW
def test_scale_arithmetic_is_not_narrowed(precision, dtype):
    model = parse(
        """(float[1, 1, L] x) => (float[1, 1, ?] y) {
            a = Conv(x, w)
            shape = Shape(a)
            old = Cast<to=1>(shape)
            new = Add(old, grow)
            scales = Div(new, old)
            b = Resize(a, , scales)
            y = Conv(b, w)
        }""",
        w=ONE,
        grow=floats(0, 0, 1),
    )
    assert run(model, precision, x=np.ones((1, 1, 4096), F32))[0].shape == (1, 1, 4097)


@NARROW
def test_loss_parameter_gradient_and_update_are_not_narrowed(precision, dtype):
    model = parse(
        """(float[1, 1, 1] x, float[1, 1, 1] target, float[1, 1, 1] w)
            => (float[1, 1, 1] loss, float[1, 1, 1] new_w) {
            y = Conv(x, w)
            residual = Sub(y, target)
            loss = Mul(residual, residual)
            dw = ai.ortgrad.ConvWgrad<kernel_shape=[1]>(residual, x)
            new_w = Sub(w, dw)
        }"""
    )
    types = types_in(ortgrad.convert(model, precision=precision))
    assert [types[name] for name in ("y", "residual", "dw")] == [dtype, F32, F32]
    loss, new_w = run(model, precision, x=ONE, target=line(FINE), w=line(1 + 2**-20))
    assert flat(loss) == [2**-26] and flat(new_w) == [1 + 2**-20 + 2**-13]


@NARROW
def test_the_gradients_of_activations_are_narrow(precision, dtype):
    body = "a = Conv(x, w) b = Relu(a) c = Conv(b, v) d = Relu(c) y = Mul(d, d)"
    model = parse(f"(float[1, 1, 1] x) => (float[1, 1, 1] y) {{ {body} }}", w=ONE, v=ONE)
    nodes = all_nodes(ortgrad.convert(ortgrad.gradient(model), precision=precision))
    types = {value.name: value.dtype.numpy() for node in nodes for value in node.outputs}
    assert [wanted for name, wanted in types.items() if name.endswith("/Where")] == [dtype] * 2
    assert types["w_grad"] == types["v_grad"] == F32


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Add(x, x)", lambda x: x + x),
        ("y = Mul(x, wide)", lambda x: x * np.float32(FINE)),
        ("y = Clip(x, , half)", lambda x: np.minimum(x, 0.5)),
        ("m = Greater(x, half) y = Where(m, x, half)", lambda x: np.maximum(x, 0.5)),
        ("s = Shape(x) y = Expand(half, s)", lambda x: 0 * x + 0.5),
        (
            "s = Shape(x) y = ConstantOfShape<value=bfloat16[1] {16128}>(s)",
            lambda x: 0 * x + 0.5,
        ),
        ("a, b = Split<num_outputs=2>(x) y = Concat<axis=0>(b, a)", lambda x: np.roll(x, 2, 0)),
        ("k = CastLike(wide, x) y = Mul(x, k)", lambda x: x),
        ("t = Transpose(x) r = Reshape(t, four) y = Identity(r)", lambda x: x.T),
        ("y = EyeLike<dtype=16>(x)", lambda x: np.eye(4)),
    ],
)
def test_standard_operators_run_in_bf16(body, expected):
    constants = {"wide": np.array(FINE, F32), "half": np.array(0.5, BF16), "four": sizes(4, 4)}
    model = parse(f"(bfloat16[4, 4] x) => (bfloat16[4, 4] y) {{{body}}}", 22, **constants)
    x = normal((4, 4), BF16)
    (y,) = run(model, x=x)
    assert y.dtype == BF16 and np.array_equal(y, expected(x.astype(F32)).astype(BF16))


def test_an_output_that_is_also_used_inside_keeps_its_type():
    text = (
        "(float[1, 1, 1] x) => (float[1, 1, 1] a, float[1, 1, 1] y) {a = Conv(x, w) y = Conv(a, w)}"
    )
    results = run(parse(text, w=line(2)), "bf16", x=line(FINE))
    assert [(result.dtype, flat(result)) for result in results] == [(F32, [2]), (F32, [4])]


def test_converting_twice_changes_nothing_and_precision_can_be_undone():
    text = "(float[1, 1, 1] x) => (float[1, 1, 1] y) {a = Conv(x, w) b = Relu(a) y = Conv(b, w)}"
    once = ortgrad.convert(parse(text, w=ONE), precision="bf16")
    assert ortgrad.convert(once).graph.node == once.graph.node
    assert flat(run(once, "bf16", x=line(FINE))[0]) == [1]
    assert flat(run(once, "fp32", x=line(FINE))[0]) == [FINE]


def test_math_overrides_each_nodes_own_only_when_given():
    model = parse(
        """(float[1, 1, 1] x) => (float[1, 1, 1] y) {
            a = ai.ortgrad.ConvFprop<math="strict">(x, w)
            y = Conv(a, w)
        }""",
        w=ONE,
    )
    for math, expected in ((None, ["strict", None]), ("tf32", ["tf32", "tf32"])):
        nodes = all_nodes(ortgrad.convert(model, math=math))
        assert [node.attributes.get_string("math") for node in nodes] == expected
