"""The trainer's `math` reaches every convolution, and a checkpoint keeps it."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.graphs.training import optimizers
from ortgrad.graphs.training.run import bound
from ortgrad.opset.core.table import attributes_of
from support.models import parse
from support.train_command import train, workplace  # noqa: F401
from support.training import normal

pytestmark = pytest.mark.host_only


def two_convolutions():
    text = """(float[N, 8, 12, 12] x) => (float[N, 8, 8, 8] y) {
        a = Conv(x, v) r = Relu(a) y = Conv(r, w) }"""
    return parse(text, v=normal(8, 8, 3, 3), w=normal(8, 8, 3, 3, seed=1))


@pytest.fixture
def compiled(monkeypatch):
    """The operator and the math of each convolution that a session is given."""
    seen, optimize = [], bound.optimize

    def spy(model, **options):
        nodes = (node for node in model.graph if node.op_type.startswith("Conv"))
        seen.extend((node.op_type, attributes_of(node).get("math", "fast")) for node in nodes)
        return optimize(model, **options)

    monkeypatch.setattr(bound, "optimize", spy)
    return seen


@pytest.mark.parametrize(("math", "used"), [(None, "fast"), ("strict", "strict"), ("tf32", "tf32")])
def test_every_direction_evaluation_and_a_checkpoint_have_it(math, used, compiled, tmp_path):
    ortgrad.Trainer(two_convolutions(), loss="mse", math=math).save(tmp_path / "run.ckpt")
    trainer = ortgrad.Trainer.load(tmp_path / "run.ckpt")
    trainer.evaluate(normal(2, 8, 12, 12))
    assert set(compiled) == {(f"Conv{kind}", used) for kind in ("Fprop", "Dgrad", "Wgrad")}
    assert len(compiled) == 5 + 5 + 2

    trainer.export_training_graph(tmp_path / "step.onnx")
    nodes = onnx.load(tmp_path / "step.onnx").graph.node
    stored = {each.s.decode() for node in nodes for each in node.attribute if each.name == "math"}
    assert stored | {used} == {used} and bool(stored) >= bool(math)


def test_strict_gives_the_bits_of_a_strict_session():
    x = normal(2, 8, 12, 12)
    (expected,) = ortgrad.InferenceSession(two_convolutions(), math="strict").run(None, {"x": x})
    (y,) = ortgrad.Trainer(two_convolutions(), loss="mse", math="strict").evaluate(x)
    assert np.array_equal(y, expected)


def test_an_unknown_math_is_refused():
    with pytest.raises(ortgrad.InputError, match=r"math.*'exact'"):
        ortgrad.Trainer(two_convolutions(), math="exact")


@pytest.mark.usefixtures("workplace")
def test_the_command_resumes_with_it(compiled):
    train("--steps 1 --math strict")
    train("--resume --steps 2")
    assert {math for _, math in compiled} == {"strict"}
    assert (
        "--math is fast, but this run began with strict" in train("--resume --math fast", 2).stderr
    )


def test_the_documented_optimizer_follows_its_formula_and_resumes(tmp_path, request):
    page = (Path(__file__).parents[3] / "docs" / "extending.md").read_text()
    (snippet,) = re.findall(r"```python\n(@dataclasses.*?)```", page, re.DOTALL)
    scope = dict(vars(optimizers))
    exec(snippet, scope)
    request.addfinalizer(lambda: optimizers.OPTIMIZERS.pop("RMSprop"))
    optimizer = optimizers.optimizer_from_flags("rmsprop", lr=0.01, momentum=0.9)
    assert optimizer == scope["RMSprop"](0.01)

    w, square = np.float64([1, -2]), 0
    model = parse("(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, w) }", w=np.float32(w))
    trainer, ones = ortgrad.Trainer(model, loss="mse", optimizer=optimizer), np.ones((1, 2), "f")
    for _ in range(3):
        # The loss is the mean of w², whose gradient is w.
        assert trainer.step(ones, 0 * ones) == pytest.approx(np.mean(w**2), rel=1e-6)
        square = 0.99 * square + 0.01 * w**2
        w = w - 0.01 * w / (np.sqrt(square) + 1e-8)
        trainer.save(tmp_path / "state.ckpt")
        trainer = ortgrad.Trainer.load(tmp_path / "state.ckpt")
