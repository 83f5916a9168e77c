"""`math="strict"` reaches the passes, also in a model that has no convolution to carry it."""

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.graphs.training.run import bound
from support.data import floats, normal
from support.models import parse

pytestmark = pytest.mark.host_only

FEEDS = {"x": normal((2, 16, 16))}
WEIGHTS = {"w": normal((16, 16), seed=1), "b": normal((16,), seed=2), "g": normal((16,), seed=3)}


def encoder():
    """A linear layer with a bias and a layer scale. The Softmax makes it work for the passes."""
    text = """(float[2, 16, 16] x) => (float[2, 16, 16] y, float[2, 16, 16] p) {
        a = MatMul(x, w) c = Add(a, b) y = Mul(c, g) p = Softmax(x) }"""
    return parse(text, **WEIGHTS)


def run(model, **options):
    return ortgrad.InferenceSession(model, threads=1, **options).run(["y"], FEEDS)[0]


def rounded_at_each_node():
    model = encoder()
    model.graph.output.insert(0, onnx.helper.make_empty_tensor_value_info("a"))
    (product,) = ortgrad.InferenceSession(model, threads=1).run(["a"], FEEDS)
    return (product + WEIGHTS["b"]) * WEIGHTS["g"]


def test_a_session_and_its_files_round_where_the_model_does():
    expected, saved = rounded_at_each_node(), ortgrad.convert(encoder(), math="strict")
    assert np.array_equal(run(encoder(), math="strict"), expected)
    assert np.array_equal(run(saved), expected)
    assert np.array_equal(run(ortgrad.convert(saved, optimize=True)), expected)
    assert not np.array_equal(run(encoder()), expected)
    assert np.array_equal(run(saved, math="fast"), run(encoder()))


@pytest.mark.parametrize("math", [None, "strict"])
def test_a_trainer_keeps_the_scale_of_a_product_apart(math, monkeypatch):
    text = """(float[2, 16, 16] x) => (float[2, 16, 16] y) {
        a = MatMul(x, w) b = Mul(a, third) y = MatMul(b, x) }"""
    scales, optimize = set(), bound.optimize

    def spy(model, **options):
        model = optimize(model, **options)
        products = (node for node in model.graph if node.op_type == "BatchedMatMul")
        scales.update(node.attributes.get_float("alpha", 1.0) for node in products)
        return model

    monkeypatch.setattr(bound, "optimize", spy)
    model = parse(text, w=WEIGHTS["w"], third=floats(1 / 3))
    ortgrad.Trainer(model, loss="mse", math=math).evaluate(FEEDS["x"])
    assert scales and (scales == {1.0}) == (math == "strict")
