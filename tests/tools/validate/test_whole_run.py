"""A run's outputs fail where rounding cannot explain them, and nowhere else."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.graphs.ir.network import Network
from ortgrad.tools.cli import main
from ortgrad.tools.validate.backends import foreign, own
from support.data import F32, floats, normal, sizes
from support.models import parse
from support.tracing import trace_of

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("atan_without_a_bound")]

IMAGE = (1, 8, 12, 12)


def deep_network():
    net = Network("deep")
    hidden = net.input("x", IMAGE)
    for _ in range(12):
        hidden = net("Relu", net("Conv", hidden, net.weights(8, 8, 3, 3), pads=[1] * 4))
    return net.finish(y=hidden)


def ends_of(model, feeds, bf16=False):
    """A trace of the first node and the outputs, with all between them missing."""
    trace = trace_of(model, feeds, bf16=bf16)
    kept = [*feeds, model.graph.node[0].output[0], *(value.name for value in model.graph.output)]
    return {name: trace[name] for name in kept}


def one_element_off(y):
    return np.where(y == y.max(), y * F32.type(1.05), y)


@pytest.mark.parametrize(
    ("precision", "damage"),
    [
        ("fp32", lambda y: y * 0 + 5),
        ("fp32", lambda y: y * F32.type(1.01)),
        ("fp32", one_element_off),
        ("bf16", lambda y: y * 0 + 5),
        ("bf16", lambda y: y * 2),
        ("bf16", lambda y: y[..., ::-1]),
    ],
)
def test_a_wrong_output_behind_a_long_span_fails(precision, damage):
    model = deep_network()
    trace = ends_of(model, {"x": normal(IMAGE)}, bf16=precision == "bf16")
    assert ortgrad.validate(model, trace=trace, precision=precision).ok
    report = ortgrad.validate(model, trace=trace | {"y": damage(trace["y"])}, precision=precision)
    (output,) = report.outputs
    assert not report.ok and not output.ok and output.ratio > 1 and output.worst.tensor == "y"


def test_the_command_shows_a_failed_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, name = deep_network(), "[red]<b>\x1b[2J"
    model.graph.node[-1].output[0] = model.graph.output[0].name = name
    onnx.save(model, "model.onnx")
    trace = ends_of(model, {"x": normal(IMAGE)})
    np.savez("trace.npz", **trace | {name: trace[name] * F32.type(1.01)})
    flags = "validate model.onnx --trace trace.npz --json report.json --html report.html"
    result = CliRunner().invoke(main, flags.split(), catch_exceptions=False)
    assert result.exit_code == 1 and "1.0e-02, relative to a run in float64" in result.stdout
    assert "FAIL: output '[red]<b>\\x1b[2J' differs from float64 by more than" in result.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    (output,) = report["outputs"]
    assert not (report["ok"] or output["ok"]) and output["allowance"] < output["error"]
    page = (tmp_path / "report.html").read_text()
    assert '<tr class="fail"><td>[red]&lt;b&gt;\\x1b[2J' in page and "<details open>" in page
    with pytest.raises(AssertionError, match=r"output '.*' is further off than rounding explains"):
        ortgrad.testing.assert_valid(model, trace=dict(np.load("trace.npz")))


MASKED = """(float[1, 8, 12, 12] x, float[1, 8, 12, 12] valid) => (float[1, 8, 12, 12] y) {
    count = Conv<pads=[1, 1, 1, 1]>(valid, ones)
    total = Conv<pads=[1, 1, 1, 1]>(x, w)
    special = Equal(count, level)
    y = Where(special, five, total)
}"""


@pytest.mark.parametrize("level", [0, 72])
def test_a_count_that_is_not_exact_fails_the_output_that_it_decides(level):
    """The count's error is far inside the bound of a sum of 72 terms."""
    valid = np.ones(IMAGE, F32)
    valid[..., 3:9, 3:9] = 0
    constants = {"ones": np.ones((8, 8, 3, 3), F32), "level": floats(level), "five": floats(5)}
    model = parse(MASKED, w=normal((8, 8, 3, 3)), **constants)
    feeds = {"x": normal(IMAGE), "valid": valid}
    assert ortgrad.validate(model, feeds, math="strict").ok
    model.graph.node[0].name = "count"
    faults = {"count": lambda node, inputs, run: [run(inputs)[0] + F32.type(1e-5)]}
    report = ortgrad.validate(model, trace=trace_of(model, feeds, faults=faults))
    assert not report.outputs[0].ok and report.outputs[0].error > 0.1


@pytest.mark.parametrize("tested", [own, foreign])
def test_a_run_that_is_percents_off_fails_though_no_node_does(monkeypatch, tested):
    """A node without a bound hides the fault from every node's check."""
    honest = tested.record

    def faulty(*arguments):
        trace = honest(*arguments)
        return trace | {"y": trace["y"] * F32.type(1.02)}

    text = "(float[1, 2, 9] x) => (float[1, 2, 9] y) {c = Conv(x, w) y = Atan(c)}"
    model = parse(text, w=normal((2, 2, 1)))
    options = {"provider": "CPUExecutionProvider"} if tested is foreign else {}
    assert ortgrad.validate(model, **options).ok
    monkeypatch.setattr(tested, "record", faulty)
    report = ortgrad.validate(model, **options)
    assert report.first_failure is None and not report.ok


def test_one_ill_conditioned_element_hides_no_error_in_the_others():
    text = "(float[64] x) => (float[64] y) {a = Atan(x) b = Add(a, big) y = Sub(b, big)}"
    model = parse(text, big=floats(1e7, *[0] * 63))
    trace = ends_of(model, {"x": normal((64,))})
    assert ortgrad.validate(model, trace=trace).outputs[0].ok
    (output,) = ortgrad.validate(model, trace=trace | {"y": trace["y"] * F32.type(1.01)}).outputs
    assert not output.ok and output.error < output.allowance and "most" in output.detail


def test_a_wrong_index_fails():
    text = "(float[4, 9] x) => (int64[4, 1] y) {a = Exp(x) b = Sqrt(a) y = ArgMax<axis=1>(b)}"
    model = parse(text)
    trace = ends_of(model, {"x": normal((4, 9))})
    assert ortgrad.validate(model, trace=trace).ok
    trace["y"][2] = (trace["y"][2] + 1) % 9
    assert ortgrad.validate(model, trace=trace).outputs[0].worst.index == (2, 0)


def test_outputs_are_judged_beyond_a_node_that_has_no_reference():
    text = """(float[9] x) => (float[9] y, float[9] r) {
        r = RandomUniformLike(x) a = Add(r, x) y = Atan(a)
    }"""
    model = parse(text)
    trace = trace_of(model, {"x": normal((9,))})
    report = ortgrad.validate(model, trace=trace)
    assert report.ok and [output.name for output in report.outputs] == ["y"]
    assert "1 output could not be compared" in report.notes[-1]
    assert not ortgrad.validate(model, trace=trace | {"y": trace["y"] + 1}).ok


SENSITIVE = {
    "a class at a near tie": ("g = GlobalAveragePool(c) y = ArgMax<axis=1>(g)", False),
    "a division by nearly zero": ("d = Conv(x, v) y = Div(c, d)", False),
    "a threshold": ("t = Greater(c, zero) y = Cast<to=1>(t)", False),
    "a few gates": ("g = GlobalAveragePool(c) r = Relu(g) y = Conv(r, v)", True),
    "a maximum": ("m = MaxPool<kernel_shape=[4, 4]>(c) y = Conv(m, v)", True),
    "a bias before a batch norm": (
        "g = GlobalAveragePool(c) y, m, s = BatchNormalization<training_mode=1>(g, b, b, p, p)",
        True,
    ),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", SENSITIVE)
def test_no_alarm_where_rounding_changes_much(name, precision):
    body, backward = SENSITIVE[name]
    text = f"(float[2, 4, 4, 4] x) => (float y) {{c = Conv(x, w, bias) {body}}}"
    w = normal((4, 4, 1, 1)) / 500 + normal((1, 4, 1, 1), seed=1)
    constants = {"w": w, "v": normal((4, 4, 1, 1), seed=2), "bias": floats(0, 0, 0, 0)}
    constants |= {"b": normal((4,)), "p": floats(1, 1, 1, 1), "zero": floats(0)}
    used = {key: array for key, array in constants.items() if f" {key}" in text}
    model = parse(text.replace("(float y)", "(int64 y)") if "ArgMax" in body else text, **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for seed in range(2):
        report = ortgrad.validate(model, precision=precision, backward=backward, seed=seed)
        assert report.ok and report.outputs


def test_no_alarm_on_ties_in_a_blank_picture():
    text = """(float[1, 8, 12, 12] x) => (float[1, 8, 1, 1] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w) m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(c)
        d = Conv(m, w) y = GlobalAveragePool(d)
    }"""
    model, feeds = parse(text, w=normal((8, 8, 3, 3))), {"x": np.full(IMAGE, 0.1, F32)}
    for precision in ("fp32", "bf16", "fp16"):
        assert ortgrad.validate(model, feeds, precision=precision, backward=True).ok


def test_a_model_of_integer_inputs_is_judged_too():
    text = "(int64[6] i) => (float[6, 8] y) {e = Gather(table, i) h = MatMul(e, w) y = Atan(h)}"
    model = parse(text, table=normal((9, 8)), w=normal((8, 8), seed=1))
    trace = trace_of(model, {"i": sizes(0, 3, 8, 1, 1, 2)})
    assert ortgrad.validate(model, trace=trace).ok
    assert not ortgrad.validate(model, trace=trace | {"y": trace["y"] * F32.type(1.001)}).ok


def test_a_loop_that_runs_until_nothing_changes_ends():
    text = """(float[64] x) => (float[64] y) {
        a = Abs(x)
        y = Loop(, yes, a) <
            body = step (int64 i, bool on, float[64] old) => (bool go, float[64] new) {
            root = Sqrt(old)
            new = Atan(root)
            change = Sub(new, old)
            most = ReduceL1<keepdims=0>(change)
            go = Greater(most, small)
        }>
    }"""
    model = parse(text, yes=np.array(True), small=np.array(1e-5, F32))
    report = ortgrad.validate(model)
    assert report.ok and "the length of a Loop depends on rounding" in report.notes[-1]


def test_a_loop_of_fixed_length_is_judged():
    text = """(float[9] x) => (float[9] y) {
        a = Abs(x)
        y = Loop(steps, yes, a) <
            body = step (int64 i, bool on, float[9] old) => (bool go, float[9] new) {
            new = Sqrt(old)
            go = Identity(on)
        }>
    }"""
    model, x = parse(text, yes=np.array(True), steps=np.array(2)), normal((9,))
    trace = {"x": x, "a": np.abs(x), "y": np.sqrt(np.sqrt(np.abs(x)))}
    assert ortgrad.validate(model, trace=trace).ok
    assert not ortgrad.validate(model, trace=trace | {"y": np.sqrt(np.abs(x))}).ok
