"""Each rewrite where it applies, and where it would be wrong."""

import numpy as np
import pytest

import ortgrad
from support.data import BF16, floats, ints, normal, sizes
from support.models import parse
from support.optimized import assert_unchanged, left_to_ort, op_types, optimized, work

pytestmark = pytest.mark.host_only

X = ints((2, 3, 4, 5))
CONSTANTS = {
    "w": ints((3, 3, 1, 1)),
    "scale": floats(1, -2, 4),
    "shift": floats(1, 0, -1),
    "var": floats(1, 4, 16),
    "column": ints((3, 1, 1)),
    "row": ints((5,)),
    "low": np.float32(-1),
    "high": np.float32(3),
    "zero": np.float32(0),
    "space": sizes(2, 3),
}
NORM = "BatchNormalization<epsilon=0.0>({}, scale, shift, shift, var)"
# Some thirty operations of a few units in the last place each.
ROUNDING = 2**-18


def network(body, outputs="y", inputs="", opset=21, **constants):
    """`c` is a convolution of `x`. The outputs have no declared type."""
    graph = f"(float[N, 3, H, 5] x {inputs}) => ({outputs}) {{ c = Conv(x, w) \n {body} }}"
    return parse(graph, opset, **CONSTANTS | constants)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Relu(c)", []),
        ("y = Clip(c, low, high)", []),
        ("a = Add(c, column) b = Add(x, a) y = Relu(b)", []),
        (f"n = {NORM.format('c')} y = Relu(n)", []),
        (f"t = ConvTranspose(c, w) y = {NORM.format('t')}", ["ConvDgrad"]),
        ("y = Clip(c, high, low)", []),
        ("a = Relu(c) y = Add(a, x)", ["Pointwise"]),
        ("y = Add(c, row)", ["Pointwise"]),
        ("y = Add(c, c)", []),
        ("a = Relu(c) y = Mul(a, c)", []),
        (f"n = {NORM.format('c')} y = Add(n, c)", ["BatchNorm"]),
        ("a = Mul(c, c) b = Neg(a) y = ReduceSum(b, space)", ["Reduce"]),
        ("d = Conv(x, w) y = Mul(c, d)", []),
    ],
)
def test_what_follows_a_convolution_fuses_where_it_may(body, expected):
    after = assert_unchanged(network(body), {"x": X}, {"x": ints((1, 3, 1, 5))})
    assert work(after) == ["ConvFprop", *expected]


def test_sizes_that_share_a_name_may_still_broadcast():
    model = network("y = Add(c, z)", inputs=", float[N, 3, H, 5] z")
    assert_unchanged(model, {"x": X, "z": X[:1]}, {"x": X[:, :, :1], "z": X})


def test_an_intermediate_output_is_not_fused_away():
    model = network(f"n = {NORM.format('c')} y = Relu(n) same = Identity(y)", "y, n, c, same, x")
    assert_unchanged(model, {"x": X})


def test_a_value_that_a_subgraph_reads_is_kept():
    branches = "then_branch = a () => (float[] p) { p = Neg(c) }, "
    branches += "else_branch = b () => (float[] q) { q = Add(r, row) }"
    model = network(f"r = Relu(c) y = If<{branches}>(flag)", inputs=", bool flag")
    assert_unchanged(model, *({"x": X, "flag": np.array(flag)} for flag in (True, False)))


def test_an_initializer_that_can_be_fed_is_not_folded():
    model = network(f"y = {NORM.format('c')}", inputs=", float[3] scale")
    assert_unchanged(model, {"x": X}, {"x": X, "scale": floats(8, 8, 8)})


def test_strict_math_keeps_every_rounding():
    model = network(f"n = {NORM.format('c')} a = Add(n, x) y = Conv(a, w)", w=normal((3, 3, 1, 1)))
    assert_unchanged(model, {"x": normal(X.shape)}, math="strict", precision="bf16")


def test_a_fold_that_would_overflow_fp16_is_left_out():
    model = network(f"y = {NORM.format('c')}", scale=floats(2**16, 2**16, 2**16))
    assert_unchanged(model, {"x": X / 1024}, precision="fp16")


@pytest.mark.parametrize(
    "call",
    [
        *(f"{name}(c)" for name in ("Abs", "Erf", "Exp", "Sigmoid", "Sign", "Tanh", "Round")),
        *(f"{name}(c)" for name in ("Elu<alpha=0.5>", "Selu", "Gelu", "HardSigmoid", "HardSwish")),
        *(f"{name}(c)" for name in ("LeakyRelu", "Mish", "Softplus", "Softsign", "GlobalMaxPool")),
        *(f"Reduce{kind}(c, space)" for kind in ("L1", "L2", "Max", "Mean", "Min", "SumSquare")),
        'Gelu<approximate="tanh">(c)',
        "PRelu(c, column)",
        "Mean(c, x, row)",
        "Softmax<axis=1>(c)",
        "LogSoftmax(c)",
        "InstanceNormalization<epsilon=0.5>(c, scale, shift)",
        "LayerNormalization(c, row, row)",
        "LayerNormalization<axis=-2>(c, row)",
        "Cast<to=9>(c)",
        "MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(c)",
        "AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(c)",
        'Resize<mode="linear", axes=[2, 3]>(c, , , space)',
        "MatMul(c, matrix)",
    ],
)
def test_a_standard_node_moves_onto_our_operators(call):
    model = network(f"y = {call}", matrix=ints((5, 2)))
    after = assert_unchanged(model, {"x": normal(X.shape)}, tolerance=ROUNDING, training=True)
    assert left_to_ort(after) == []


@pytest.mark.parametrize("factors", ["", ", alpha=2.0, beta=-1.0"])
@pytest.mark.parametrize(("turn_a", "turn_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_in_every_form(turn_a, turn_b, factors):
    a, b = ints((2, 3)), ints((3, 4))
    a, b = (a.T if turn_a else a), (b.T if turn_b else b)
    inputs = f"float[N, {a.shape[1]}] a, float[{len(b)}, {b.shape[1]}] b"
    call = f"Gemm<transA={turn_a}, transB={turn_b}{factors}>(a, b, c)"
    model = parse(f"({inputs}) => (y) {{ y = {call} }}", c=ints((4,)))
    after = assert_unchanged(model, {"a": a, "b": b}, training=True)
    assert ("Gemm" in op_types(after)) == bool(turn_a and turn_b)


@pytest.mark.parametrize("activation", ["Relu(s)", "Clip(s, zero, high)"])
def test_the_gradient_of_a_clamp_fuses_into_that_of_batch_norm(activation):
    body = f"n = {NORM.format('c')} s = Add(n, x) a = {activation} y = Conv(a, w)"
    model = parse(f"(float[2, 3, 4, 5] x) => (y) {{ c = Conv(x, w) {body} }}", **CONSTANTS)
    model = ortgrad.gradient(model, ["x", "scale"])
    after = assert_unchanged(model, {"x": X, "y_grad": ints(X.shape, seed=1)})
    assert "Pointwise" not in op_types(after)


@pytest.mark.parametrize(("kind", "first"), [("max", "Pointwise"), ("average", "PoolGrad")])
def test_a_gate_moves_in_front_of_the_gradient_of_a_max_pool(kind, first):
    window = f'<kind="{kind}", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>'
    body = f"""p = ai.ortgrad.internal.Pool{window}(c)
        d = ai.ortgrad.internal.PoolGrad{window}(p, c)
        above = Greater(c, low)
        below = Less(c, high)
        inside = And(above, below)
        y = Where(inside, d, zero)"""
    model = network(body)
    model.opset_import.add(domain="ai.ortgrad.internal", version=1)
    kinds = work(assert_unchanged(model, {"x": X}, tolerance=ROUNDING))
    assert kinds[kinds.index("Pool") + 1] == first


def test_a_broadcast_difference_is_computed_again_and_not_stored():
    model = network("y = LogSoftmax<axis=1>(c)")
    large = [node for node in optimized(model, training=True).graph if node.outputs[0].shape[1] > 1]
    assert [(node.op_type, len(node.outputs)) for node in large] == [
        ("ConvFprop", 1),
        ("Pointwise", 1),
    ]


def test_a_program_rounds_where_the_graph_did():
    graph = "(bfloat16[N] x) => (bfloat16[N] y) { a = Mul(x, x) b = Add(a, x) y = Mul(b, a) }"
    after = assert_unchanged(parse(graph), {"x": normal((300,), BF16)}, training=True)
    assert op_types(after) == ["Pointwise"]


def test_more_inputs_and_outputs_than_a_program_holds():
    names = range(30)
    inputs = "".join(f", float[N, 3, H, 5] x{i}" for i in names)
    body = " ".join(f"y{i} = Sub({f'y{i - 1}' if i else 'c'}, x{i})" for i in names)
    model = network(body, ", ".join(f"y{i}" for i in names), inputs)
    assert_unchanged(model, {"x": X} | {f"x{i}": ints(X.shape, seed=i) for i in names})


@pytest.mark.parametrize("opset", [9, 11, 13, 18])
def test_old_opsets(opset):
    pool = "MaxPool<kernel_shape=[1, 1]>"
    body = f"a = Add(c, row) p = {pool}(a) d = Conv(p, w) e = Conv(d, w) y = Softmax(e)"
    assert_unchanged(network(body, opset=opset), {"x": X}, tolerance=ROUNDING, training=True)


def test_an_empty_batch():
    model = network("a = Relu(c) d = Conv(a, w) m = ReduceSum(d, space) y = Mul(d, m)")
    assert_unchanged(model, {"x": X[:0]})


def test_a_model_without_our_operators_is_left_to_ort():
    model = parse("(float[N] x) => (float[N] y) { a = Relu(x) y = Neg(a) }")
    assert op_types(optimized(model)) == ["Relu", "Neg"]


@pytest.mark.parametrize(
    ("body", "z", "blamed"),
    [
        ("[culprit] a = Add(c, z) y = Relu(a)", (2, 3, 3, 5), "do not broadcast"),
        ("[culprit] d = Conv(z, w) e = Conv(d, w) y = Relu(e)", (2, 4, 3, 5), "channels"),
        ("[culprit] y = MaxPool<kernel_shape=[9, 1]>(c)", (1, 1, 1, 1), "window|kernel|filter"),
    ],
)
def test_an_error_at_run_time_names_the_users_node(body, z, blamed):
    session = ortgrad.InferenceSession(network(body, inputs=", float[A, B, C, D] z"))
    with pytest.raises(ortgrad.InputError, match=f"culprit.*({blamed})"):
        session.run(None, {"x": X, "z": ints(z)})
