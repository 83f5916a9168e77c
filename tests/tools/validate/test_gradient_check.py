"""`validate(backward=True)` names the node whose gradient rule is wrong, and no other."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.graphs.autodiff import api, backward
from ortgrad.graphs.autodiff.rules import RULES
from ortgrad.graphs.runtime.runner import session_options
from ortgrad.tools.cli import main
from ortgrad.tools.validate.backends.recording import computed_values, record
from ortgrad.tools.validate.gradient_check import differences
from support.data import normal
from support.models import parse

pytestmark = pytest.mark.host_only


@pytest.fixture(autouse=True)
def forget_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def network(middle="h = Sinh(c)", opset=21, **more):
    text = f"""(float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) {{
        [first] c = Conv<pads=[1, 1, 1, 1]>(x, w, b)
        [middle] {middle}
        [gate] r = Relu(h)
        [last] y = Add(r, c)
    }}"""
    return parse(text, opset, w=normal((4, 3, 3, 3)) / 5, b=normal((4,)), **more)


def failures(report):
    return {node.name: node for node in report.nodes if node.verdict == "fail"}


def only_failure(model, feeds=None, **options):
    report = ortgrad.validate(model, feeds, backward=True, **options)
    assert not report.ok and list(failures(report)) == ["middle"]
    return failures(report)["middle"]


def all_pass(model, feeds=None, **options):
    report = ortgrad.validate(model, feeds, backward=True, **options)
    assert [node for node in report.nodes if node.verdict != "pass"] == []
    assert report.ok and not any("assembled" in note for note in report.notes)


def cosh(op, x):
    return op("Mul", op("Add", op("Exp", x), op("Exp", op("Neg", x))), 0.5)


def sinh_rule(spoil=lambda op, x, dx: dx):
    def rule(op, node, dy):
        return [spoil(op, node.inputs[0], op("Mul", dy, cosh(op, node.inputs[0])))]

    ortgrad.register_gradient("Sinh", rule)


def flipped(op, x, dx):
    return op("Neg", dx)


SPOILED = {
    "sign": (flipped, "is wrong for input 0, 'c'"),
    "small factor": (lambda op, x, dx: op("Mul", dx, 1.0001), "is wrong"),
    "negative inputs": (lambda op, x, dx: op("Where", op("Less", x, 0.0), 0.0, dx), "is wrong"),
    "transposed": (lambda op, x, dx: op("Transpose", dx, perm=[0, 1, 3, 2]), "is wrong"),
    "none": (lambda op, x, dx: None, "gives no gradient"),
    "nan": (lambda op, x, dx: op("Mul", dx, op("Pow", op("Sqrt", x), x)), "gives NaN or Inf"),
    "rank": (lambda op, x, dx: op("Flatten", dx), "gives the shape [2, 256], not [2, 4, 8, 8]"),
    "size": (lambda op, x, dx: op("ReduceSum", dx, [3]), "gives the shape [2, 4, 8, 1], not"),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_a_wrong_rule_is_named(fault):
    spoil, words = SPOILED[fault]
    sinh_rule(spoil)
    assert f"its gradient rule {words}" in only_failure(network()).detail


def test_a_right_rule_passes():
    sinh_rule()
    assert ortgrad.validate(network(), backward=True).ok


def test_one_wrong_element_among_many_is_found():
    factors = np.ones((1, 16, 64, 64), np.float32)
    factors[0, 11, 40, 7] = 1.01
    sinh_rule(lambda op, x, dx: op("Mul", dx, factors))
    model = parse("(float[1, 16, 64, 64] x) => (y) {[middle] y = Sinh(x)}")
    worst = only_failure(model).worst
    assert (worst.tensor, worst.index) == ("x_grad", (0, 11, 40, 7))
    assert worst.got / worst.expected == pytest.approx(1.01, rel=1e-6)


@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e6, 1e30])
def test_inputs_of_any_size(size):
    model, feeds = parse("(float[50] x) => (y) {[middle] y = Sin(x)}"), {"x": normal((50,)) * size}
    options = {"trace": feeds | {"y_grad": feeds["x"]}}
    report = ortgrad.validate(model, backward=True, **options)
    assert not any("gradient rule" in node.detail for node in report.nodes)
    ortgrad.register_gradient("Sin", lambda op, node, dy: [op("Mul", dy, node.outputs[0])])
    only_failure(model, **options)


def test_large_slopes_do_not_hide_small_ones():
    def rule(op, node, dy):
        dx = op("Mul", dy, node.outputs[0])
        return [op("Where", op("Less", node.inputs[0], 0.0), op("Mul", dx, 2.0), dx)]

    ortgrad.register_gradient("Exp", rule)
    model = parse("(float[99] x) => (y) {[middle] y = Exp(x)}")
    assert only_failure(model, {"x": np.linspace(-40, 40, 99)}).worst.index[0] < 49


@pytest.mark.parametrize("port", [0, 1])
def test_a_rule_that_is_wrong_for_one_input(port):
    right = RULES["", "Mul"]

    def rule(op, node, dy):
        return [op("Neg", d) if i == port else d for i, d in enumerate(right(op, node, dy))]

    ortgrad.register_gradient("Mul", rule)
    assert f"input {port}," in only_failure(network("h = Mul(c, s)", s=normal((4, 1, 1)))).detail


def test_a_rule_that_forgets_to_undo_broadcasting():
    ortgrad.register_gradient("Sum", lambda op, node, dy: [dy, dy])
    model = parse("(float[2, 3] x, float[3] b) => (y) {[middle] s = Sum(x, b) y = Tanh(s)}")
    assert "the shape [2, 3], not [3], for input 1, 'b'" in only_failure(model).detail


def test_one_wrong_input_of_a_long_concat():
    names = ", ".join(f"x{index}" for index in range(20))
    inputs = names.replace("x", "float[3] x")
    model, right = (
        parse(f"({inputs}) => (y) {{[middle] y = Concat<axis=0>({names})}}"),
        RULES["", "Concat"],
    )
    all_pass(model)

    def rule(op, node, dy):
        return [None if index == 13 else dx for index, dx in enumerate(right(op, node, dy))]

    ortgrad.register_gradient("Concat", rule)
    assert "no gradient for input 13, 'x13'" in only_failure(model).detail


def test_what_does_not_fit_in_memory_is_unchecked(monkeypatch):
    monkeypatch.setattr(differences, "_PROBE_BYTES", 2**50)
    report = ortgrad.validate(network("h = Tanh(c)"), backward=True)
    assert report.nodes[0].verdict == "unchecked" and "GiB of memory" in report.nodes[0].detail
    assert "GiB of memory" in report.notes[-1]


def test_a_wrong_rule_that_compares_with_a_constant():
    right = RULES["", "Pow"]
    ortgrad.register_gradient("Pow", lambda op, *rest: [op("Mul", right(op, *rest)[0], 1.001)])
    only_failure(parse("(float[3, 4] x) => (y) {[middle] y = Pow(x, e)}", e=np.arange(4)))


def test_two_wrong_rules_are_both_named():
    sinh_rule(lambda op, x, dx: None)
    ortgrad.register_gradient("Relu", lambda op, node, dy: [dy])
    assert list(failures(ortgrad.validate(network(), backward=True))) == ["middle", "gate"]


def test_outputs_that_get_the_same_gradient_are_told_apart():
    ortgrad.register_gradient("Split", lambda op, node, a, b: [op("Concat", b, a, axis=0)])
    text = "(float[4] x) => (y) {[middle] a, b = Split<num_outputs=2>(x) y = Add(a, b)}"
    only_failure(parse(text))


def test_a_wrong_rule_is_found_even_if_every_input_is_in_a_tie():
    ortgrad.register_gradient("GlobalMaxPool", RULES["", "GlobalAveragePool"])
    model = parse("(float[1, 2, 32, 32] x) => (y) {[middle] y = GlobalMaxPool(x)}")
    only_failure(model, {"x": np.zeros((1, 2, 32, 32))})


@pytest.mark.parametrize(
    ("middle", "opset", "operator"),
    [
        ("h = BatchNormalization(c, b, b, b, v)", 9, ("ai.ortgrad", "BatchNormMixed")),
        ("h = ConvTranspose(c, t)", 21, ("ai.ortgrad", "ConvDgrad")),
        ("h = Softmax<axis=1>(c)", 11, ("", "Softmax")),
        ("h = Dropout(c, , on)", 21, ("", "Dropout")),
    ],
)
def test_a_node_that_is_prepared_first_keeps_the_blame(middle, opset, operator):
    more = {"v": np.full(4, 2, np.float32), "t": normal((4, 4, 1, 1)), "on": np.array(True)}
    model = network(middle, opset, **{k: array for k, array in more.items() if f" {k})" in middle})
    all_pass(model)
    right = RULES[operator]

    def rule(op, node, *dy):
        dx, *others = right(op, node, *dy)
        return [op("Mul", dx, 0.99), *others]

    RULES[operator] = rule
    only_failure(model)


def test_an_upsample_keeps_its_name_when_the_opset_is_raised():
    text = (
        """(float[1, 1, 3, 3] x) => (y) {[middle] u = Upsample<mode="linear">(x, s) y = Neg(u)}"""
    )
    model = parse(text, 9, s=np.array([1, 1, 2, 2], np.float32))
    all_pass(model)
    ortgrad.register_gradient("Resize", lambda op, node, dy: [])
    assert only_failure(model).op_type == "Upsample"


@pytest.mark.parametrize("tested", ["bf16", "provider", "trace"])
def test_the_rules_are_checked_for_every_backend(tested):
    def options():
        if tested != "trace":
            return (
                {"precision": tested} if tested == "bf16" else {"provider": "CPUExecutionProvider"}
            )
        feeds = {"x": normal((2, 3, 8, 8)), "y_grad": normal((2, 4, 8, 8))}
        graph = ir.from_proto(ortgrad.gradient(network()))
        return {"trace": record(graph, session_options("cpu"), feeds, computed_values(graph))}

    sinh_rule()
    assert ortgrad.validate(network(), backward=True, **options()).ok
    sinh_rule(flipped)
    only_failure(network(), **options())


def test_a_sum_that_is_lost_at_a_fan_out_is_found(monkeypatch):
    def keep_the_last(self, value, part):
        self._sums[value] = part

    monkeypatch.setattr(backward._Walk, "contribute", keep_the_last)
    (node,) = failures(ortgrad.validate(network("h = Tanh(c)"), backward=True)).values()
    assert node.name.startswith("first/grad/") and "the whole model" in node.detail
    assert node.worst.tensor in ("w_grad", "b_grad")


def test_a_preparation_that_changes_the_model_is_found(monkeypatch):
    def prepare(model, batch_norm, right=api.prepare):
        model.graph.node("middle").op_type = "Sigmoid"
        return right(model, batch_norm)

    monkeypatch.setattr(api, "prepare", prepare)
    (node,) = failures(ortgrad.validate(network("h = Tanh(c)"), backward=True)).values()
    assert "the whole model" in node.detail


KINKS = """(float[1, 2, 6, 6] x, float[1, 2, 6, 6] z) => (y) {
    r = Relu(x)
    a = Abs(z)
    m = Max(r, a, r)
    c = Clip(m, low, high)
    p = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(c)
    n = Neg(x)
    o = Relu(n)
    identity = Sub(r, o)
    s = HardSwish(identity)
    f = Floor(z)
    g = GlobalMaxPool(p)
    y = Sum(p, s, f, g)
}"""


@pytest.mark.parametrize("values", [[0], [1], [-1.5], [-3, -1, 0, 0, 1, 3], [1e-20, -1e-20]])
def test_kinks_and_ties_raise_no_alarm(values):
    x = np.resize(np.array(values, np.float32), (1, 2, 6, 6))
    all_pass(parse(KINKS, low=np.float32(0), high=np.float32(1)), {"x": x, "z": x[..., ::-1]})


def test_a_constant_that_float32_rounds_raises_no_alarm_where_the_slope_cancels():
    def rule(op, node, dy):
        return [op("Mul", dy, op("Add", op("Mul", node.inputs[0], 1 / 3), 0.5))]

    ortgrad.register_gradient("HardSwish", rule)
    all_pass(parse("(float[4] x) => (y) {y = HardSwish(x)}"), {"x": np.full(4, -1.5)})


@pytest.mark.parametrize("to", [10, 16, 17])  # float16, bfloat16 and float8.
def test_a_cast_to_a_narrow_type_is_not_a_staircase(to):
    report = ortgrad.validate(network(f"n = Cast<to={to}>(c) h = Cast<to=1>(n)"), backward=True)
    assert report.ok and not any("gradient rule" in node.detail for node in report.nodes)
    assert not any("assembled" in note for note in report.notes)


def test_a_root_at_zero_and_a_mask_of_infinities_raise_no_alarm():
    text = "(float[2, 4] x) => (y) {r = Relu(x) s = Sqrt(r) m = Add(s, mask) y = Softmax(m)}"
    all_pass(parse(text, mask=np.array([0, 0, -1e9, -np.inf], np.float32)))


def test_rounding_that_the_model_amplifies_raises_no_alarm():
    """Exp rounds away a step in proportion to x, and the power makes that loss large."""
    model = parse("(float[4] x) => (y) {p = Exp(x) y = Pow(p, e)}", e=np.float32(1e5))
    assert ortgrad.validate(model, {"x": np.array([1e-9, 3e-10, 1e-7, 2e-6])}, backward=True).ok


def test_settings_get_no_gradient_and_no_alarm():
    text = """(float[1, 1, 3, 3] x, float[4] scales, float ratio) => (y) {
        r = Resize<mode="linear">(x, , scales)
        y = Dropout(r, ratio, on)
    }"""
    feeds = {"scales": np.array([1, 1, 1.5, 2.5]), "ratio": np.array(0.25)}
    all_pass(parse(text, on=np.array(True)), feeds)


def test_a_node_without_a_reference_is_unchecked_and_hides_no_other():
    model = network("g = com.microsoft.Trilu(c) h = Sinh(g)")
    model.graph.node[1].name, model.graph.node[2].name = "custom", "middle"
    ortgrad.register_gradient("Trilu", lambda op, node, dy: [dy], domain="com.microsoft")
    sinh_rule()
    report = ortgrad.validate(model, backward=True)
    custom = next(node for node in report.nodes if node.name == "custom")
    assert report.ok and custom.verdict == "unchecked"
    assert custom.detail.startswith("its gradient rule was not checked: the reference cannot run")
    assert any("not checked against the whole model" in note for note in report.notes)
    sinh_rule(flipped)
    only_failure(model)

    sinh_rule()
    ortgrad.register_gradient(
        "Trilu", lambda op, _, dy: [op("Flatten", dy)], domain="com.microsoft"
    )
    assert "gives the shape" in failures(ortgrad.validate(model, backward=True))["custom"].detail


def test_an_error_that_no_rule_explains_stays_an_error():
    sinh_rule()
    with pytest.raises(ortgrad.InputError, match="precision must be"):
        ortgrad.validate(network(), backward=True, precision="fp8")


def test_progress_counts_the_rules_too():
    calls = []
    ortgrad.validate(network("h = Tanh(c)"), backward=True, progress=lambda *now: calls.append(now))
    assert calls == [(done, len(calls)) for done in range(1, len(calls) + 1)]


@pytest.mark.parametrize("fault", ["sign", "rank"])
def test_the_command_reports_a_wrong_rule_and_saves_it(fault, tmp_path, monkeypatch):
    def validate(line):
        return CliRunner().invoke(main, ["validate", *line.split()], catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "m.onnx")
    sinh_rule(SPOILED[fault][0])
    result = validate("m.onnx --backward --json r.json --html r.html --repro case")
    assert result.exit_code == 1 and "FAIL: Sinh node 'middle'" in result.stdout
    assert "its gradient rule" in result.stdout
    assert "its gradient rule" in (tmp_path / "r.html").read_text()
    assert json.loads((tmp_path / "r.json").read_text())["first_failure"] == "middle"

    again = "case/model.onnx --inputs case/trace.npz --backward"
    assert f"ortgrad validate {again}" in result.stdout
    assert [node.op_type for node in onnx.load("case/model.onnx").graph.node] == ["Sinh"]
    assert "FAIL: Sinh node 'middle'" in validate(again).stdout
    sinh_rule()
    assert validate(again).exit_code == 0
