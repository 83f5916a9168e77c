"""LSTM, GRU and RNN: their verdicts and their gradients, in every form."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ortgrad
from ortgrad.graphs.reference.evaluate import evaluate
from support.data import F32
from support.gradients import check_gradient
from support.models import declare, model_of, run_stock

pytestmark = pytest.mark.host_only

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
PORTS = ("X", "W", "R", "B", "lengths", "h", "c", "P")
BOTH = {"direction": "bidirectional"}
FORMS = {
    "rnn": ("RNN", "X W R", {}),
    "rnn-both-ragged": ("RNN", "X W R B lengths h", BOTH | {"clip": 0.8}),
    "gru-reverse": ("GRU", "X W R h", {"direction": "reverse"}),
    "gru-ragged": ("GRU", "X W R B lengths h", BOTH | {"clip": 0.8}),
    "gru-linear": ("GRU", "X W R B lengths h", BOTH | {"linear_before_reset": 1}),
    "lstm": ("LSTM", "X W R", {}),
    "lstm-both": ("LSTM", "X W R B h c", BOTH),
    "lstm-peepholes": ("LSTM", "X W R B lengths h c P", BOTH | {"clip": 0.8}),
    "lstm-coupled": ("LSTM", "X W R B c P", {"direction": "reverse", "input_forget": 1}),
}
ACTIVATIONS = {
    "Relu": {},
    "Softsign": {},
    "Softplus": {},
    "Sigmoid": {},
    "Elu": {"activation_alpha": [0.7]},
    "LeakyRelu": {"activation_alpha": [0.3]},
    "ThresholdedRelu": {"activation_alpha": [0.2]},
    "Affine": {"activation_alpha": [0.6], "activation_beta": [0.1]},
    "ScaledTanh": {"activation_alpha": [1.5], "activation_beta": [0.6]},
    "HardSigmoid": {"activation_alpha": [0.9], "activation_beta": [0.4]},
}


def layer(kind, ports, attributes, outputs=None, *, steps=5, units=3, gain=1.0):
    """Returns a model of one layer with a dynamic length and batch, and its feeds."""
    random, count = (
        np.random.default_rng(0),
        2 if attributes.get("direction") == BOTH["direction"] else 1,
    )
    rows, state = GATES[kind] * units, (count, 4, units)
    shapes = {"X": (steps, 4, 2), "W": (count, rows, 2), "R": (count, rows, units)}
    shapes |= {"B": (count, 2 * rows), "h": state, "c": state, "P": (count, 3 * units)}
    feeds = {
        name: (0.7 * random.standard_normal(shape)).astype(F32) for name, shape in shapes.items()
    }
    feeds["R"] *= F32.type(gain / np.sqrt(units))
    feeds["lengths"] = np.array([steps, 1, 0, steps - 2], np.int32)
    feeds = {name: feeds[name] for name in ports.split()}
    inputs = [name * (name in feeds) for name in PORTS]
    while not inputs[-1]:
        inputs.pop()
    outputs = outputs or ["Y", "Y_h", "Y_c"][: 2 + (kind == "LSTM")]
    node = helper.make_node(kind, inputs, outputs, "layer", hidden_size=units, **attributes)
    declared = [declare(name, array, (0, 1) * (name == "X")) for name, array in feeds.items()]
    return model_of(node, declared), feeds


def traced(model, feeds):
    names = [value.name for value in model.graph.output]
    return feeds | dict(zip(names, run_stock(model, feeds), strict=True))


def verdict(model, trace):
    report = ortgrad.validate(model, trace=trace)
    (node,) = report.nodes
    assert node.verdict != "pass" or report.ok
    return node.verdict


def nudged(trace, name, by):
    """Moves the largest element of a tensor."""
    wrong = trace[name].copy()
    wrong.flat[np.abs(wrong).argmax()] *= 1 + by
    return trace | {name: wrong}


def floats(feeds):
    return [name for name in feeds if name != "lengths"]


@pytest.mark.parametrize("form", FORMS)
def test_ort_passes_and_a_fault_in_any_output_fails(form):
    model, feeds = layer(*FORMS[form])
    trace = traced(model, feeds)
    assert verdict(model, trace) == "pass"
    for output in model.graph.output:
        assert verdict(model, nudged(trace, output.name, 1e-4)) == "fail"


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_matches_finite_differences(form):
    model, feeds = layer(*FORMS[form])
    _, _, got, exact = check_gradient(model, feeds, floats(feeds))
    for name in got:
        np.testing.assert_allclose(got[name], exact[name], atol=1e-5 * np.abs(exact[name]).max())


@pytest.mark.parametrize("outputs", [["", "Y_h"], ["", "", "Y_c"], ["Y"]])
def test_any_one_output_is_enough(outputs):
    model, feeds = layer(*FORMS["lstm-peepholes"], outputs)
    trace = traced(model, feeds)
    assert verdict(model, trace) == "pass"
    assert verdict(model, nudged(trace, outputs[-1], 1e-3)) == "fail"
    check_gradient(model, feeds, floats(feeds), together=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(name):
    model, feeds = layer("GRU", "X W R B", {"activations": ["Sigmoid", name]} | ACTIVATIONS[name])
    assert verdict(model, traced(model, feeds)) == "pass"
    check_gradient(model, feeds, floats(feeds), together=True)


def test_alphas_go_to_the_functions_that_take_one():
    names = ["HardSigmoid", "Tanh", "Elu", "Sigmoid", "LeakyRelu", "Softsign"]
    settings = {"activations": names, "activation_alpha": [0.3, 0.5, 0.1]}
    model, feeds = layer("LSTM", "X W R", BOTH | settings)
    assert verdict(model, traced(model, feeds)) == "pass"


def test_a_default_that_ort_ignores_is_not_differentiated():
    model, _ = layer("GRU", "X W R", {"activations": ["Sigmoid", "ThresholdedRelu"]})
    with pytest.raises(ortgrad.InputError, match=r"GRU node 'layer'.*set activation_alpha"):
        ortgrad.gradient(model, ["X"])


@pytest.mark.parametrize("form", ["gru-linear", "lstm-peepholes"])
def test_batch_first_is_the_same_layer_transposed(form):
    """ORT's CPU does not run this layout, so both gradients are evaluated in float64."""

    def turned(name, array):
        if name.removesuffix("_grad") == "Y":
            return array.transpose(2, 0, 1, 3)
        return (
            array.swapaxes(0, 1)
            if name.removesuffix("_grad") in ("X", "h", "c", "Y_h", "Y_c")
            else array
        )

    model, feeds = layer(*FORMS[form])
    _, seeded, _, exact = check_gradient(model, feeds, floats(feeds), together=True)
    (node,) = model.graph.node
    node.attribute.append(helper.make_attribute("layout", 1))
    other = model_of(node, [declare(name, turned(name, array)) for name, array in feeds.items()])
    gradient = ir.from_proto(ortgrad.gradient(other, floats(feeds)))
    results = evaluate(gradient, {name: turned(name, array) for name, array in seeded.items()})
    for name, array in exact.items():
        np.testing.assert_allclose(results[name], turned(name, array), atol=1e-12)


def test_batch_first_agrees_with_onnx():
    model, feeds = layer("LSTM", "X W R B", {"layout": 1})
    expected = ReferenceEvaluator(model).run(["Y", "Y_h"], feeds)
    assert verdict(model, feeds | dict(zip(["Y", "Y_h"], expected, strict=True))) == "pass"


@pytest.mark.parametrize("kind", GATES)
def test_the_bound_stays_tight_on_a_long_sequence(kind):
    """A running bound would grow several times over in each of these steps."""
    model, feeds = layer(kind, "X W R B", {}, steps=80, units=16)
    trace = traced(model, feeds)
    assert verdict(model, trace) == "pass"
    assert verdict(model, nudged(trace, "Y_h", 2e-4)) == "fail"
    del trace["Y"]
    assert verdict(model, trace) == "pass"
    assert verdict(model, nudged(trace, "Y_h", 5e-3)) == "fail"


def test_a_chaotic_layer_is_judged_only_with_its_steps():
    model, feeds = layer("RNN", "X W R", {}, steps=200, units=32, gain=6)
    trace = traced(model, feeds)
    assert verdict(model, trace) == "pass"
    del trace["Y"]
    report = ortgrad.validate(model, trace=trace)
    assert report.nodes[0].verdict == "unchecked" and "amplify rounding" in report.nodes[0].detail
    assert all(output.ok for output in report.outputs)


def test_padding_may_hold_anything():
    model, feeds = layer(*FORMS["lstm-peepholes"])
    gradient, seeded, clean, _ = check_gradient(model, feeds, floats(feeds), together=True)
    seeded["X"][np.arange(5)[:, None] >= feeds["lengths"]] = np.nan
    for got, expected in zip(run_stock(gradient, seeded), clean.values(), strict=True):
        np.testing.assert_array_equal(got, expected)
    assert verdict(model, traced(model, feeds)) == "pass"


def test_the_weights_gradients_are_outside_the_time_loop():
    model, _ = layer("LSTM", "X W R B", {})
    graph = ir.from_proto(ortgrad.gradient(model, ["W", "R"])).graph
    bodies = [[node.op_type for node in body] for body in graph.subgraphs()]
    assert [body.count("MatMul") for body in bodies] == [0, 1] and max(map(len, bodies)) <= 8


@pytest.mark.parametrize("form", ["gru-ragged", "lstm-both"])
def test_the_backward_pass_validates(form):
    model, feeds = layer(*FORMS[form], steps=6)
    report = ortgrad.validate(model, feeds, backward=True, device="cpu")
    assert (
        report.ok and {node.verdict for node in report.nodes} == {"pass"} and not report.notes[3:]
    )
