"""`gradient` on whole models: its contract, the shape of its graphs, and its errors."""

import collections
import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.graphs.autodiff.api import gradient, register_gradient
from ortgrad.graphs.autodiff.rules import RULES
from ortgrad.tools.cli import main
from support.gradients import check_gradient, run
from support.models import EXPORTED, load_exported, parse

pytestmark = pytest.mark.host_only

EXPORTS = sorted(path.name for path in EXPORTED.glob("*.onnx"))
PAIR = "(float[2] x) => (float[2] y)"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def counts(model):
    return collections.Counter(node.op_type for node in model.graph.node)


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_model(name):
    model = load_exported(name, 8)
    for node in model.graph.node:
        if node.op_type == "Dropout":  # The reference needs the mask that ORT drew.
            model.graph.output.append(onnx.helper.make_empty_tensor_value_info(node.output[1]))
    graph = ir.from_proto(model).graph
    x = graph.inputs[0]
    feeds = {"x": normal(2, *x.shape[1:]).astype(x.dtype.numpy())}
    result, _, got, _ = check_gradient(model, feeds, together=True)
    for value in result.graph.output[len(graph.outputs) :]:
        weight = graph.initializers[value.name.removesuffix("_grad")]
        assert got[value.name].dtype == weight.dtype.numpy()


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("mb.legacy.train.f32.onnx", "bf16"),
        ("mb.legacy.eval.autocast.onnx", None),
    ],
)
def test_every_node_of_a_gradient_graph_is_validated(name, precision):
    model = load_exported(name, 8)
    report = ortgrad.validate(model, backward=True, precision=precision, device="cpu")
    assert [node for node in report.nodes if node.verdict != "pass"] == []
    assert "ConvWgrad" in {node.op_type for node in report.nodes}


def test_the_command_finds_the_shape_of_a_dynamic_output(tmp_path):
    text = "(float[N, 1, H] x) => (float[N, 1, M] y) { y = Conv<strides=[3]>(x, w) }"
    onnx.save(parse(text, w=normal(1, 1, 2)), tmp_path / "m.onnx")
    result = CliRunner().invoke(main, ["validate", str(tmp_path / "m.onnx"), "--backward"])
    assert result.exit_code == 0 and "ConvWgrad" in result.stdout and "[2, 1, 11]" in result.stderr
    assert CliRunner().invoke(main, ["validate", str(tmp_path), "--backward"]).exit_code == 2


def residual_block():
    text = """(float[N, 2, H, W] x) => (float[N, 6, ?, ?] y) {
        a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w3)
        n = BatchNormalization(a, scale, shift, mean, var)
        b = Conv<strides=[2, 2]>(x, w1)
        s = Add(n, b)
        g = Sigmoid(s)
        m = Mul(s, g)
        y = Concat<axis=1>(m, b)
    }"""
    vectors = {
        name: normal(3, seed=i) ** 2 for i, name in enumerate(("scale", "shift", "mean", "var"))
    }
    return parse(text, w3=normal(3, 2, 3, 3), w1=normal(3, 2, 1, 1), **vectors)


def test_branches_of_dynamic_size_are_proved_equal():
    result, *_ = check_gradient(residual_block(), {"x": normal(2, 2, 5, 6)})
    assert not counts(result).keys() & {"Shape", "Reshape", "ReduceSum", "ConvDgrad"}
    assert names(result.graph.input) == ["x", "y_grad"]
    assert names(result.graph.output) == ["y", "w3_grad", "w1_grad", "scale_grad", "shift_grad"]


def test_an_output_size_that_is_wrongly_named_like_the_inputs():
    text = """(float[N, 1, H] x) => (float[N, 1, H] y) {
        a = Tanh(x) b = Sigmoid(a) c = Resize(b, , twice) d = Conv(c, w) y = Sigmoid(d) }"""
    model = parse(text, w=normal(1, 1, 1), twice=np.array([1, 1, 2], np.float32))
    result, *_ = check_gradient(model, {"x": normal(2, 1, 5)}, ["x", "w"])
    assert result.graph.output[0] == model.graph.output[0]
    assert result.graph.input[1].type.tensor_type.shape.dim[2].dim_param != "H"


def test_what_is_frozen_costs_nothing():
    found = counts(gradient(residual_block(), ["w1"]))
    assert found["ConvWgrad"] == 1 and not found.keys() & {"BatchNormMixedGrad", "ConvDgrad"}
    last = gradient(residual_block(), ["shift"]).graph.node[-1]
    assert list(last.output) == ["", "", "shift_grad"]


@pytest.mark.parametrize(("mode", "training"), [("batch", 1), ("frozen", 0)])
def test_batch_norm_mode_overrules_the_file(mode, training):
    model, forward = residual_block(), residual_block()
    for each, flag in ((model, 1 - training), (forward, training)):
        each.graph.node[1].attribute.append(onnx.helper.make_attribute("training_mode", flag))
        each.graph.node[1].output.extend(["rm", "rv"] * flag)
    check_gradient(model, {"x": normal(2, 2, 5, 6)}, forward=forward, batch_norm=mode)


def test_a_weights_bf16_copy_does_not_round_its_gradient():
    text = """(bfloat16[1, 1, 2] x) => (bfloat16[1, 1, 2] y) {
        narrow = Cast<to=16>(w) y = Conv(x, narrow) }"""
    result = gradient(parse(text, 22, w=normal(1, 1, 1)))
    bf16 = ir.DataType.BFLOAT16.numpy()
    feeds = {"x": np.array([[[256, 1]]], bf16), "y_grad": np.ones((1, 1, 2), bf16)}
    assert run(result, feeds)["w_grad"].item() == 257


def test_a_clip_stays_shut_when_bf16_cannot_hold_its_bound():
    text = "(bfloat16[2] x) => (bfloat16[2] y) { y = Clip(x, low) }"
    result = gradient(parse(text, low=np.array(0.1, np.float32)), ["x"])
    x = np.array([-1, 1], ir.DataType.BFLOAT16.numpy())
    assert run(result, {"x": x, "y_grad": x})["x_grad"].tolist() == [0, 1]


def test_outputs_that_are_inputs_integers_or_independent():
    text = """(float[N] x, float[N] z, float[N] idle) => (float[N] x, float[N] y, int64 i) {
        y = Add(z, w) i = ArgMax<keepdims=0>(y) }"""
    result = gradient(parse(text, w=normal(1)), ["z", "idle", "w"])
    assert names(result.graph.input) == ["x", "z", "idle", "x_grad", "y_grad"]
    got = run(result, dict.fromkeys(names(result.graph.input), np.array([1, 2], np.float32)))
    assert [got[f"{name}_grad"].tolist() for name in ("z", "idle", "w")] == [[1, 2], [0, 0], [3]]


def test_a_missing_rule_matters_only_on_the_gradients_path(monkeypatch):
    monkeypatch.delitem(RULES, ("", "Asinh"))
    model = parse(f"{PAIR} {{ [odd] a = Asinh(x) y = Mul(a, w) }}", w=normal(2))
    check_gradient(model, {"x": normal(2)})
    with pytest.raises(ortgrad.InputError, match=r"Asinh node 'odd'.*register_gradient"):
        gradient(model, ["x"])


@pytest.fixture
def own_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def test_the_documented_rule(own_rules, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "gradients.md").read_text()
    monkeypatch.chdir(Path(__file__).parents[3])
    scope = {}
    del RULES["", "Sinh"]
    for snippet in re.findall(r"```python\n(.*?)```", page.split("## Checking")[0], re.DOTALL):
        exec(snippet, scope)
    check_gradient(parse(f"{PAIR} {{ y = Sinh(x) }}"), {"x": normal(2)}, ["x"])


def test_a_rule_for_another_domain(own_rules):
    def bias_gelu(op, node, dy):
        return [op.sum_to(op("Mul", dy, 2.0), value) for value in node.inputs]

    text = "(float[N, 2] x) => (float[N, 2] y) { y = com.microsoft.BiasGelu(x, b) }"
    register_gradient("BiasGelu", bias_gelu, domain="com.microsoft")
    ones = np.ones((3, 2), np.float32)
    got = run(gradient(parse(text, b=normal(2)), ["b"]), {"x": ones, "y_grad": ones})
    assert got["b_grad"].tolist() == [6, 6]


@pytest.mark.parametrize("rule", [lambda op, node, dy: dy, lambda op, node, dy: [dy, dy]])
def test_a_rule_that_answers_wrongly(own_rules, rule):
    register_gradient("Neg", rule)
    with pytest.raises(ortgrad.InputError, match=r"Neg node.*its gradient rule"):
        gradient(parse(f"{PAIR} {{ y = Neg(x) }}"), ["x"])


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("y = Neg(x)", {}, "no trainable parameter"),
        ("y = Neg(x)", {"wrt": "x"}, "list of names"),
        ("y = Neg(x)", {"wrt": []}, "wrt is empty"),
        ("y = Neg(x)", {"wrt": ["y"]}, "neither an initializer nor an input"),
        ("y = Neg(x)", {"wrt": ["k"]}, "not a float tensor"),
        ("y = Neg(x)", {"batch_norm": "eval"}, "batch_norm must be one of"),
        ("x_grad = Neg(x) y = Neg(x_grad)", {"wrt": ["x"]}, "'x_grad', which is taken"),
        ("y = Concat(x)", {"wrt": ["x"]}, "axis is required"),
        ("y = Concat<axis=7>(x, x)", {"wrt": ["x"]}, "Concat node .* do not fit"),
        ("y, z = Flatten(x)", {"wrt": ["x"]}, "cannot have 2 outputs"),
        (
            "z = Constant<value_floats=[0.0]>() n = Div(z, z) y = Squeeze(x, n)",
            {"wrt": ["x"]},
            "Squeeze node .* do not fit",
        ),
    ],
)
def test_bad_requests(body, options, message):
    with pytest.raises(ortgrad.InputError, match=message):
        gradient(parse(f"{PAIR} {{ {body} }}", k=np.array([2])), **options)


def test_a_shared_weight_costs_one_sum_for_each_further_use():
    chain = " ".join(f"v{i + 1} = Add(v{i}, w)" for i in range(5))
    result = gradient(parse(f"(float[2] v0) => (float[2] v5) {{ {chain} }}", w=normal(2)))
    assert counts(result) == {"Add": 9}
