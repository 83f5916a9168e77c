"""A loss sees through a model's softmax or sigmoid, however that is spelt."""

import numpy as np
import onnx
import pytest

from ortgrad import SGD, InputError, Trainer, TrainingWarning
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.training.head.activation import Activation
from ortgrad.graphs.training.head.meaning import describe_output
from support.data import normal
from support.models import parse, run_stock

pytestmark = pytest.mark.host_only

X = normal((2, 2, 4, 5))
CONSTANTS = {
    **{name: np.float32(number) for name, number in [("one", 1), ("half", 0.5), ("two", 2)]},
    **{name: np.float32(number) for name, number in [("tiny", 1e-7), ("percent", 100)]},
    "first": np.array([1]),
    "second": np.array([2]),
    "rows": np.array([-1, 3]),
    "pixels": np.array([-1, 4, 5, 3]),
    "twice": np.float32([1, 1, 2, 2]),
}
TO_LAST, TO_FIRST = "Transpose<perm=[0, 2, 3, 1]>", "Transpose<perm=[0, 3, 1, 2]>"
SOFT = "p = Softmax<axis=1>(z)"


def ending_in(nodes, opset=17):
    used = {name: np.asarray(array) for name, array in CONSTANTS.items() if name in nodes}
    graph = f"(float[N, 2, 4, 5] x) => (float[?, ?, ?, ?] y) {{ z = Conv(x, w) {nodes} }}"
    return parse(graph, opset, w=normal((3, 2, 1, 1)), **used)


def loss_of_the_file(model, x, target):
    """Returns the cross-entropy of the probabilities that stock ORT gives."""
    meaning = describe_output(load_model(model))
    p = meaning.probabilities(run_stock(model, {"x": x})[0])
    if target.dtype == bool:
        return -np.log(np.where(target, p, 1 - p)).mean()
    return -np.log(np.take_along_axis(p, np.expand_dims(target, meaning.axis), meaning.axis)).mean()


def random_target(trainer, binary):
    shape = trainer.predict(X).shape
    labels = np.random.default_rng(0).integers(0, 2, shape)
    return labels > 0 if binary else labels * 2


# The model holds the logits of each of these, so the loss stays exact where they saturate.
EXACT = {
    "quotient": ("e = Exp(z) s = ReduceSum(e, first) y = Div(e, s)", "softmax", 1),
    "shifted": (
        "m = ReduceMax<axes=[1]>(z) d = Sub(z, m) e = Exp(d) s = ReduceSum<keepdims=0>(e, first) "
        "u = Unsqueeze(s, first) r = Reciprocal(u) y = Mul(r, e)",
        "softmax",
        1,
    ),
    "expanded": (
        "e = Exp(z) s = ReduceSum(e, first) n = Shape(e) t = Expand(s, n) y = Div(e, t)",
        "softmax",
        1,
    ),
    "base two": ("e = Pow(two, z) s = ReduceSum(e, first) y = Div(e, s)", "softmax", 1),
    "exp": ("l = LogSoftmax<axis=1>(z) y = Exp(l)", "softmax", 1),
    "log": (f"{SOFT} t = {TO_LAST}(p) a = Add(t, tiny) y = Log(a)", "log-softmax", 3),
    "log-sum-exp": ("s = ReduceLogSumExp<axes=[1]>(z) y = Sub(z, s)", "log-softmax", 1),
    "rows": (
        f"t = {TO_LAST}(z) r = Reshape(t, rows) p = Softmax(r) u = Reshape(p, pixels) "
        f"y = {TO_FIRST}(u)",
        "softmax",
        1,
    ),
    "clipped": (f"{SOFT} c = Cast<to=1>(p) y = Clip(c, tiny, one)", "softmax", 1),
    "percent": (f"{SOFT} y = Mul(p, percent)", "softmax", 1),
    "nearest": (f"{SOFT} y = Resize(p, , twice)", "softmax", 1),
    "logistic": ("n = Neg(z) e = Exp(n) s = Add(one, e) y = Reciprocal(s)", "sigmoid", 1),
    "odds": ("e = Exp(z) s = Add(one, e) y = Div(e, s)", "sigmoid", 1),
    "tanh": ("t = Tanh(z) s = Add(t, one) y = Mul(s, half)", "sigmoid", 1),
    "complement": (
        f"p = Sigmoid(z) t = {TO_LAST}(p) c = Sub(one, p) y = {TO_LAST}(c)",
        "sigmoid",
        3,
    ),
    "softplus": ("n = Neg(z) s = Softplus(n) y = Neg(s)", "log-sigmoid", 1),
    "joined": ("p = Sigmoid(z) n = Neg(z) q = Sigmoid(n) y = Concat<axis=2>(p, q)", "sigmoid", 1),
}
INEXACT = {
    "bilinear": (f'{SOFT} y = Resize<mode="linear">(p, , twice)', "softmax", 1),
    "ensemble": (
        f"{SOFT} n = Mul(z, two) q = Softmax<axis=1>(n) s = Add(p, q) y = Div(s, two)",
        "softmax",
        1,
    ),
    "one class": (f"{SOFT} y = Slice(p, first, second, first)", "sigmoid", 1),
    "hard": ("y = HardSigmoid<alpha=0.05>(z)", "sigmoid", 1),
}


@pytest.mark.parametrize("name", EXACT | INEXACT)
def test_the_loss_is_that_of_the_files_probabilities(name):
    nodes, activation, axis = (EXACT | INEXACT)[name]
    model, binary = ending_in(nodes), "sigmoid" in activation
    meaning = describe_output(load_model(model))
    assert (meaning.activation, meaning.axis) == (Activation(activation), axis)
    kind = "binary_cross_entropy" if binary else "cross_entropy"
    trainer = Trainer(model, loss=kind, optimizer=SGD(0.1), threads=1)
    target = random_target(trainer, binary)
    p = meaning.probabilities(run_stock(model, {"x": X})[0])
    assert np.array_equal(trainer.predict(X), p > 0.5 if binary else p.argmax(axis))
    loss = trainer.step(X, target)
    assert loss == pytest.approx(loss_of_the_file(model, X, target), rel=1e-3)
    assert trainer.step(X, target) < loss
    if name in EXACT:  # A loss from probabilities could not exceed -log of the least float.
        assert 104 < trainer.step(X * 3000, target) < np.inf


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu(z)",
        "y = Tanh(z)",
        "y = Exp(z)",
        "s = Sigmoid(z) y = Mul(z, s)",
        "y = Mul(z, half)",
    ],
)
def test_other_endings_give_logits(nodes):
    assert describe_output(load_model(ending_in(nodes))).activation is None


@pytest.mark.parametrize(("axis", "found"), [(1, 1), (3, 3)])
def test_a_softmax_that_flattens_its_input(axis, found):
    model = ending_in(f"y = Softmax<axis={axis}>(z)", opset=11)
    meaning = describe_output(load_model(model))
    assert (meaning.activation, meaning.axis) == (Activation.SOFTMAX, found)
    trainer, p = Trainer(model, threads=1), run_stock(model, {"x": X})[0]
    expected = -np.log(p.max(found) / p.sum(found)).mean()
    assert trainer.step(X, p.argmax(found)) == pytest.approx(expected, rel=1e-5)


def test_a_softmax_inside_a_function():
    model = ending_in("y = Identity(z)")
    body = (
        "soft (a) => (b) { e = Exp(a) s = ReduceMean<axes=[1]>(e) c = Constant<value_float=3.0>() "
    )
    header = '<domain: "own", opset_import: ["": 17]>'
    model.functions.append(
        onnx.parser.parse_function(f"{header} {body} t = Mul(s, c) b = Div(e, t) }}")
    )
    model.opset_import.add(domain="own", version=1)
    model.graph.node[-1].op_type, model.graph.node[-1].domain = "soft", "own"
    assert describe_output(load_model(model)).activation is Activation.SOFTMAX


@pytest.mark.parametrize(
    ("shape", "nodes", "axis"),
    [
        ("N, 4, 4", "y = MatMul(x, w)", 2),
        ("N, T, 4", "m = MatMul(x, w) y = Add(m, b)", 2),
        ("N, 4, 4", "m = MatMul(x, w) y = Transpose<perm=[0, 2, 1]>(m)", 1),
        ("N, 4, 4", "y = MatMul(w, x)", 1),
        ("N, 4, 4", "c = Conv(x, k) y = Transpose<perm=[0, 2, 1]>(c)", 2),
    ],
)
def test_the_classes_lie_where_the_last_layer_puts_its_units(shape, nodes, axis):
    weights = {"w": normal((4, 4)), "b": normal((4,)), "k": normal((4, 4, 1))}
    model = parse(f"(float[{shape}] x) => (float[?, ?, ?] y) {{ {nodes} }}", **weights)
    x, trainer = normal((2, 4, 4)), Trainer(model, threads=1)
    z = run_stock(model, {"x": x})[0]
    expected = (np.log(np.exp(z).sum(axis)) - z.max(axis)).mean()
    assert trainer.step(x, z.argmax(axis)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("result", "axis"), [("ntc", 2), ("nct", 1)])
def test_an_einsum_tells_its_units(result, axis):
    nodes = f'y = Einsum<equation="ntd,dc->{result}">(x, w)'
    model = parse(f"(float[N, 4, 4] x) => (float[N, 4, 4] y) {{ {nodes} }}", w=normal((4, 4)))
    assert describe_output(load_model(model)).axis == axis


@pytest.mark.parametrize(
    ("nodes", "opset", "kind"),
    [
        ("y = Sigmoid(z)", 17, "cross_entropy"),
        ("y = Sigmoid(z)", 11, "cross_entropy"),
        ("y = Softmax<axis=1>(z)", 17, "binary_cross_entropy"),
    ],
)
def test_the_other_losss_activation_gives_way(nodes, opset, kind, tmp_path):
    with pytest.warns(TrainingWarning, match="takes its place"):
        trainer = Trainer(ending_in(nodes, opset), loss=kind, threads=1)
    trainer.export(tmp_path / "tuned.onnx")
    target = random_target(trainer, kind != "cross_entropy")
    loss = trainer.step(X, target)
    assert loss == Trainer(ending_in("y = Identity(z)"), loss=kind, threads=1).step(X, target)
    written = onnx.load(tmp_path / "tuned.onnx")
    assert loss == pytest.approx(loss_of_the_file(written, X, target), rel=1e-5)


def test_an_activation_that_cannot_give_way_is_refused():
    with pytest.raises(InputError, match=r"'y' ends in Softmax, but .*; use cross_entropy"):
        Trainer(ending_in(INEXACT["bilinear"][0]), loss="binary_cross_entropy")
