"""The validator passes what is right and, above all, fails what is wrong."""

import dataclasses

import numpy as np
import pytest

import ortgrad
from ortgrad.opset.core.table import OPERATORS
from ortgrad.tools.compare import compare, relative_error
from ortgrad.tools.models.builtin import BUILTIN_MODELS
from ortgrad.tools.validate.backends import own
from support.data import BF16, F16, floats, ints, normal
from support.models import EXPORTED, parse
from support.nodes import Node


@pytest.mark.parametrize("got", [floats(1, np.nan), floats(1, np.inf), floats(1), floats(1, 2.1)])
def test_comparison_fails(got):
    expected = np.array([1.0, 2.0])
    assert not compare(got, expected, 0.01).ok
    assert not compare(expected, got.astype(np.float64), 0.01).ok
    assert relative_error(got, expected) > 0.01


def test_comparison_accepts_the_same_nan_and_a_true_overflow():
    got = np.array([np.nan, np.inf, -np.inf], F16)
    assert compare(got, np.array([np.nan, 1e6, -np.inf]), 0.0).ok
    assert not compare(got, np.array([np.nan, -1e6, -np.inf]), 0.0).ok


def plant(monkeypatch, name, damage):
    """Changes one value after the run, as a faulty kernel would have."""
    honest = own.record

    def faulty(*arguments):
        trace = honest(*arguments)
        return trace | {name: damage(trace[name].copy())} if name in trace else trace

    monkeypatch.setattr(own, "record", faulty)


def scale_largest(array):
    array.flat[np.abs(array).argmax()] *= 1.03
    return array


def poison_last(array):
    array.flat[-1] = np.nan
    return array


@pytest.mark.parametrize("damage", [scale_largest, poison_last])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("model", "node"),
    [
        ("residual", "Conv_3"),
        ("unet", "BatchNormalization_2"),
        ("volume", "Resize_1"),
        ("conv_gradients", "ConvDgrad_2"),
        ("conv_gradients", "ConvWgrad_2"),
        ("nearest_gradients", "NearestInterpGrad_2"),
        ("batch_norm_gradients", "BatchNormMixedGrad_1"),
    ],
)
def test_one_wrong_element_fails_its_node(monkeypatch, model, node, precision, damage):
    plant(monkeypatch, f"{node}:0", damage)
    report = ortgrad.validate(BUILTIN_MODELS[model](), precision=precision)
    assert not report.ok and report.first_failure == node


def test_a_wrong_lowering_fails_too(monkeypatch):
    honest = OPERATORS["NearestInterp"]

    def negated(op, node):
        return [op("Neg", *honest.lowering_rule(op, node))]

    monkeypatch.setitem(OPERATORS, honest.name, dataclasses.replace(honest, lowering_rule=negated))
    report = ortgrad.validate(BUILTIN_MODELS["volume"]())
    (failed,) = (node for node in report.nodes if node.verdict == "fail")
    assert not report.ok and failed.odd_one_out == "ort"


def test_the_bound_sees_one_image_missing_from_a_long_sum():
    dy, x = normal((64, 4, 28, 28), BF16), normal((64, 4, 28, 28), BF16, seed=1)
    whole, short = (Node("ConvWgrad", [dy[n:], x[n:]], {"kernel_shape": [1, 1]}) for n in (0, 1))
    expected = whole.reference()
    bounds = whole.operator.bounds(whole.attributes, whole.inputs, expected)
    assert not compare(short.ours()[0], expected[0], bounds[0]).ok


def test_a_run_that_checks_nothing_is_not_ok():
    report = ortgrad.validate(parse("(float[2, 2] x) => (y) {y = com.microsoft.Trilu(x)}"))
    assert not report.ok and [node.verdict for node in report.nodes] == ["unchecked"]
    assert "Trilu" in report.nodes[0].detail


def test_a_wrong_reference_is_the_odd_one_out(monkeypatch):
    honest = OPERATORS["NearestInterp"]
    wrong = dataclasses.replace(honest, reference_rule=lambda n: [honest.reference_rule(n)[0] + 1])
    monkeypatch.setitem(OPERATORS, honest.name, wrong)
    report = ortgrad.validate(BUILTIN_MODELS["volume"]())
    failed = [(node.name, node.odd_one_out) for node in report.nodes if node.verdict == "fail"]
    assert failed == [("Resize_1", "reference")]


def test_nodes_are_those_of_the_users_file():
    model = BUILTIN_MODELS["unet"]()
    report = ortgrad.validate(model, precision="bf16")
    assert [(n.name, n.op_type) for n in report.nodes] == [
        (n.name, n.op_type) for n in model.graph.node
    ]
    assert report.nodes[0].problem.startswith("fprop:bf16:")


FUSES = """(float[4, 8] x) => (float[4, 8] y) {
    [product] a = Gemm(x, w, b)
    [activation] y = Relu(a)
}"""


@pytest.mark.host_only
def test_a_wrong_fusion_cannot_hide(monkeypatch):
    """ORT fuses these two only when the tensor between them is not recorded."""
    honest, model = own.record, parse(FUSES, w=normal((8, 8)), b=normal((8,)))
    assert ortgrad.validate(model).ok

    def wrong_when_fused(*arguments):
        trace = honest(*arguments)
        return trace if "a" in trace else trace | {"y": trace["y"] * np.float32(1.001)}

    monkeypatch.setattr(own, "record", wrong_when_fused)
    verdicts = [(node.verdict, node.span) for node in ortgrad.validate(model).nodes]
    assert verdicts == [("fail", ("product", "activation"))] * 2


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_the_branch_that_ran_is_judged(monkeypatch, precision):
    text = """(float[1, 2, 9] x, bool c) => (float[1, 2, 9] y) {
        [choice] y = If(c) <
            then_branch = yes () => (float[1, 2, 9] a) { [taken] a = Conv(x, w) },
            else_branch = no () => (float[1, 2, 9] b) { [other] b = Relu(x) }>
    }"""

    def verdicts():
        report = ortgrad.validate(model, {"c": np.array(True)}, precision=precision)
        return [node.verdict for node in sorted(report.nodes, key=lambda node: node.name)]

    model = parse(text, w=normal((2, 2, 1)))
    assert verdicts() == ["pass", "pass"]
    plant(monkeypatch, "y", lambda y: -y)
    assert verdicts() == ["fail", "pass"]


@pytest.mark.host_only
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", list(BUILTIN_MODELS))
def test_another_provider_is_judged(name, precision):
    model = BUILTIN_MODELS[name]()
    report = ortgrad.validate(model, provider="CPUExecutionProvider", precision=precision)
    assert report.subject == "CPUExecutionProvider"
    assert {node.verdict for node in report.nodes} == {"pass"}


@pytest.mark.host_only
@pytest.mark.parametrize("name", [name for name in BUILTIN_MODELS if "gradients" in name])
def test_a_lowered_model_validates(name):
    """Its integer Resize takes 5 by 2.6 to 13 cells, where onnx.reference finds 12."""
    report = ortgrad.validate(ortgrad.lower(BUILTIN_MODELS[name]()))
    assert report.ok and {node.verdict for node in report.nodes} == {"pass"}


def test_a_provider_that_is_not_installed_is_refused():
    with pytest.raises(ortgrad.DeviceError, match=r"'Abacus' is not installed.*CPUExecution"):
        ortgrad.validate(BUILTIN_MODELS["unet"](), provider="Abacus")


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Frobnicate(x)", "no such operator"),
        ("y = Relu<slope=1.0>(x)", "unknown attribute 'slope'"),
        ("y = LeakyRelu<alpha=1>(x)", "alpha must be FLOAT"),
        ("y = MaxPool(x)", "kernel_shape is required"),
        ("y = Conv(x, w)", "2 channels"),
    ],
)
def test_static_faults_are_named_before_anything_runs(monkeypatch, body, cause, traced):
    monkeypatch.delattr(own, "record")
    model = parse(f"(float[1, 2, 4] x) => (float[?, ?, ?] y) {{[bad] {body}}}", w=ints((1, 3, 1)))
    with pytest.raises(ortgrad.InputError, match=f"'bad'.*{cause}"):
        ortgrad.validate(model, trace={"x": ints((1, 2, 4))} if traced else None)


def test_all_three_runs_use_one_dropout_mask():
    (output,) = ortgrad.validate(EXPORTED / "mb.legacy.train.f32.onnx").outputs
    assert max(output.error, output.ort_error) <= 1e-5


def test_nodes_are_checked_even_if_the_whole_model_has_no_reference():
    text = "(float[1, 1, 4] x) => (float[1, 1, 4] y) {c = Conv(x, w) y = com.microsoft.Trilu(c)}"
    report = ortgrad.validate(parse(text, w=ints((1, 1, 1))))
    assert report.ok and not report.outputs and "Trilu" in report.notes[-1]


def test_feeds_are_used_and_the_rest_are_seeded():
    text = (
        "(float[N, 1, L] a, float[N, 1, L] b) => (float[N, 1, L] y) {c = Add(a, b) y = Conv(c, w)}"
    )
    model, feeds = parse(text, w=normal((1, 1, 1))), {"a": normal((3, 1, 7), np.float64)}
    report = ortgrad.validate(model, feeds, seed=4)
    assert report.notes[0].startswith("input 'b' is random, of shape [3, 1, 7], from seed 4")
    assert report == ortgrad.validate(model, feeds, seed=4) != ortgrad.validate(model, feeds)


def test_a_model_with_an_optional_is_checked_node_by_node():
    text = """(float[1, 1, 4] x) => (float[1, 1, 4] y) {
        o = Optional(x)
        e = OptionalGetElement(o)
        y = Conv(e, w)
    }"""
    report = ortgrad.validate(parse(text, w=normal((1, 1, 1))))
    assert report.ok and len(report.checked) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"feeds": [ints((1, 1, 4))]}, "feeds must be keyed by input name"),
        ({"feeds": {"x": [[1], [1, 2]]}}, "input 'x': it is not an array"),
        ({"shapes": [1, 1, 4]}, "shapes must be keyed by input name"),
        ({"shapes": {"x": 3}}, "list of integers"),
        ({"shapes": {"x": [1, 1, 4.5]}}, "list of integers"),
    ],
)
def test_malformed_feeds_and_shapes_are_input_errors(arguments, cause):
    model = parse("(float[1, 1, L] x) => (float[1, 1, L] y) {y = Conv(x, w)}", w=ints((1, 1, 1)))
    with pytest.raises(ortgrad.InputError, match=cause):
        ortgrad.validate(model, **arguments)
