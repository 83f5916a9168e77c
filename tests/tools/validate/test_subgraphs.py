"""Verdicts for If, Loop, Scan and SequenceMap, and for sequences and optional values."""

import numpy as np
import pytest

import ortgrad
from support.control_flow import BACKWARDS, appending, loop, nested_if, scan, weights
from support.data import F32, normal
from support.models import parse, run_stock

pytestmark = pytest.mark.host_only


def sequences():
    text = """(float[2, 5] x, seq(float[]) given, optional(float[2, 2]) maybe)
        => (seq(float[]) mapped, float[2, n] y, bool present, int64 count) {
        e = Exp(x)
        pieces = SplitToSequence<axis = 1>(e, two)
        first = SequenceAt(given, zero)
        longer = SequenceInsert(pieces, first, last)
        shorter = SequenceErase(longer, zero)
        [map] mapped = SequenceMap(shorter, gain) <
            body = each (float[2, k] a, float[1] b) => (float[2, k] c) { c = Mul(a, b) }>
        y = ConcatFromSequence<axis = 1>(mapped)
        present = OptionalHasElement(maybe)
        count = SequenceLength(shorter)
    }"""
    constants = {"two": 2, "zero": 0, "last": -1, "gain": np.array([0.3], F32)}
    model = parse(text, **{name: np.array(each) for name, each in constants.items()})
    return model, {"x": normal((2, 5)), "given": [normal((2, 3)), normal((1,))], "maybe": None}


def batch_scan():
    text = """(int64[2] lengths, float[2, 3] h, float[2, 4, 3] x) => (last, y) {
        [scan] last, y = Scan(lengths, h, x) <num_scan_inputs = 1, directions = [1],
            body = step (float[3] old, float[3] a) => (float[3] new, float[3] out) {
            new = Add(old, a)
            out = Mul(new, a)
        }>
    }"""
    return parse(text, 8), {
        "lengths": np.array([4, 2]),
        "h": normal((2, 3)),
        "x": normal((2, 4, 3)),
    }


CASES = {
    "if": nested_if(True, False),
    "scan": scan(),
    "scan-backwards": scan(attributes=BACKWARDS),
    "scan-8": batch_scan(),
    "loop": loop(4),
    "no-trip": loop(0),
    "sequences": sequences(),
    "appending": appending(),
}


def traced(model, feeds):
    names = [value.name for value in model.graph.output]
    return feeds | dict(zip(names, run_stock(model, feeds), strict=True))


def verdicts(report):
    return {node.name: node.verdict for node in report.nodes}


def nudged(array, by):
    wrong = array.copy()
    wrong.flat[np.abs(wrong).argmax()] *= 1 + by
    return wrong


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"provider": "CPUExecutionProvider"}])
@pytest.mark.parametrize("name", CASES)
def test_every_node_and_output_is_judged(name, options):
    model, feeds = CASES[name]
    report = ortgrad.validate(model, feeds, **options)
    assert report.ok and set(verdicts(report).values()) == {"pass"} and not report.notes
    assert len(report.outputs) == len(model.graph.output)


@pytest.mark.parametrize(
    ("name", "output", "node"),
    [
        ("if", "y", "choice"),
        ("scan", "total", "scan"),
        ("scan-backwards", "y", "scan"),
        ("scan-8", "y", "scan"),
        ("loop", "all", "loop"),
        ("appending", "y", "loop"),
    ],
)
def test_a_fault_in_a_trace_is_blamed_on_the_control_flow(name, output, node):
    model, feeds = CASES[name]
    trace = traced(model, feeds)
    report = ortgrad.validate(model, trace=trace | {output: nudged(trace[output], 1e-3)})
    assert verdicts(report)[node] == "fail"
    assert len(run_stock(report.evidence.model, report.evidence.inputs)) == len(
        report.evidence.expected
    )


def test_a_sequence_is_compared_tensor_by_tensor():
    model, feeds = CASES["sequences"]
    trace = traced(model, feeds)
    assert set(verdicts(ortgrad.validate(model, trace=trace)).values()) == {"pass"}
    a, b, c = trace["mapped"]
    for wrong in ([a, nudged(b, 1e-4), c], [a, b], [a, c, b], [a, b, c.T]):
        report = ortgrad.validate(model, trace=trace | {"mapped": wrong})
        assert verdicts(report)["map"] == "fail" and not report.outputs[0].ok


@pytest.mark.parametrize("given", [{}, {"given": normal((2, 3))}])
def test_a_sequence_must_be_fed_as_a_list(given):
    model, feeds = CASES["sequences"]
    with pytest.raises(ortgrad.InputError, match=r"input 'given'.*(feed it|list of arrays)"):
        ortgrad.validate(model, {"x": feeds["x"], "maybe": None} | given)


def test_a_body_with_too_few_outputs_is_named():
    model, feeds = scan()
    trace = traced(model, feeds)
    model.graph.node[0].attribute[-1].g.output.pop()
    assert "give 2 outputs, not 3" in ortgrad.validate(model, trace=trace).nodes[0].detail


def test_nodes_that_did_not_run_are_left_out():
    report = ortgrad.validate(*CASES["if"], device="cpu")
    assert {"product", "squared"} <= verdicts(report).keys()
    assert not {"scaled", "other"} & verdicts(report).keys()
    assert "did not run" in next(node.detail for node in report.nodes if node.name == "choice")


def test_a_recorded_tensor_of_a_branch_names_its_own_node():
    model, feeds = CASES["if"]
    a = np.tanh(feeds["x"])
    p = nudged(a @ weights(3, 3), 1e-4)
    report = ortgrad.validate(model, trace=feeds | {"a": a, "p": p, "b": p * a, "y": p * a + a})
    assert [name for name, verdict in verdicts(report).items() if verdict != "pass"] == ["product"]
    assert [node.op_type for node in report.evidence.model.graph.node] == ["MatMul"]


def test_a_name_that_both_branches_use_is_not_guessed():
    model, feeds = nested_if(False, False)
    trace = traced(model, feeds)
    report = ortgrad.validate(model, trace=trace | {"r": trace["y"] - np.tanh(feeds["x"])})
    assert report.ok and "'r'" in report.notes[0]


def test_the_wrong_branch_is_blamed_on_the_if():
    model, feeds = CASES["if"]
    trace = traced(model, feeds | {"outer": np.array(False)}) | feeds
    assert verdicts(ortgrad.validate(model, trace=trace))["choice"] == "fail"


def test_a_deep_branch_is_judged_node_by_node():
    """As one span, its bound would exceed its values."""
    layers = " ".join(f"p{n} = MatMul(a{n}, w) a{n + 1} = Sin(p{n})" for n in range(30))
    text = f"""(float[2, 32] a0, bool c) => (float[2, 32] y) {{
        y = If(c) <then_branch = yes () => (a30) {{ {layers} }},
                   else_branch = no () => (b) {{ b = Neg(a0) }}>
    }}"""
    report = ortgrad.validate(parse(text, w=weights(32, 32)), {"c": np.array(True)}, device="cpu")
    assert list(verdicts(report).values()) == ["pass"] * 61


def test_the_bound_of_a_long_scan_stays_tight():
    model, feeds = scan(60, 16)
    trace = traced(model, feeds)
    assert set(verdicts(ortgrad.validate(model, trace=trace)).values()) == {"pass"}
    wrong = trace | {"last": nudged(trace["last"], 2e-3)}
    assert ortgrad.validate(model, trace=wrong).first_failure == "scan"


def test_a_state_that_vanishes_is_still_judged():
    """So does the gradient of most steps of a long sequence."""
    text = """(float[2] h, float[20, 2] x) => (last, y) {
        last, y = Scan(h, x) <num_scan_inputs = 1, body = step (old, a) => (new, out) {
            new = Mul(old, a)
            out = Neg(new)
        }>
    }"""
    model, feeds = parse(text), {"h": normal((2,)), "x": np.full((20, 2), 1e-7, F32)}
    assert set(verdicts(ortgrad.validate(model, trace=traced(model, feeds))).values()) == {"pass"}


def test_a_condition_that_rounding_can_turn_is_unchecked():
    text = """(float[1] x) => (float[1] y) {
        e = Exp(x)
        l = Log(e)
        c = Less(l, x)
        [choice] y = If(c) <then_branch = yes () => (a) { a = Abs(x) },
                            else_branch = no () => (b) { b = Neg(x) }>
    }"""
    x = np.array([0.7], F32)
    for y in (x, -x):
        assert (
            verdicts(ortgrad.validate(parse(text), trace={"x": x, "y": y}))["choice"] == "unchecked"
        )
