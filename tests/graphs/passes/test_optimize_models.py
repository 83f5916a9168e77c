"""The optimizer on whole networks, their gradients and their training steps."""

import sys
from itertools import cycle

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.ir.network import Network
from ortgrad.graphs.ir.provenance import origins
from ortgrad.graphs.passes.pipeline import optimize
from ortgrad.graphs.reference.evaluate import evaluate
from ortgrad.graphs.training.run import bound
from ortgrad.tools.models.builtin import BUILTIN_MODELS
from support.data import normal
from support.models import EXPORTED, load_exported
from support.optimized import assert_close, left_to_ort, optimized, run, work

pytestmark = pytest.mark.host_only

FILES = sorted(path.name for path in EXPORTED.glob("*.onnx"))
TRAINED = ["residual", "unet", *(name for name in FILES if ".train.f32." in name)]
# Only folding rounds in float64 runs: each constant once, in at most 16 layers.
FOLDING = 16 * 2**-24
FAST_MATH_PROMISE = 1e-5


def load(name):
    model = BUILTIN_MODELS[name]() if name in BUILTIN_MODELS else load_exported(name, 8)
    for node in model.graph.node:
        if node.op_type == "Dropout":
            del node.input[1:]
    return model


def feeds_for(model):
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [3, *(dim.dim_value or 8 for dim in tensor.shape.dim[1:])]
        feeds[value.name] = normal(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feeds


def changes_of_layout(model):
    """A merged filter is transposed too, but on its first axis."""
    orders = [node.attributes["perm"].value for node in model.graph if node.op_type == "Transpose"]
    return sum(order[0] == 0 for order in orders)


def check_against_float64(model, after):
    """In float64, only the rewriting can differ. Then the kernels run what it made."""
    feeds = feeds_for(model)
    expected = evaluate(convert_model(model).model, feeds)
    exact = evaluate(after, feeds)
    assert list(exact) == list(expected)
    for name, got in zip(expected, run(after, feeds), strict=True):
        assert_close(exact[name], expected[name], FOLDING)
        assert_close(got, expected[name], FAST_MATH_PROMISE)


@pytest.mark.parametrize("name", [*BUILTIN_MODELS, *(name for name in FILES if ".f32" in name)])
def test_a_model_computes_the_same_function(name):
    model = load(name)
    check_against_float64(model, optimized(model, training=True))


@pytest.mark.parametrize("name", TRAINED)
def test_a_gradient_graph_computes_the_same_function(name):
    model = ortgrad.gradient(load(name), batch_norm="frozen")
    check_against_float64(model, optimized(model))


@pytest.mark.parametrize("name", FILES)
def test_a_bf16_network_has_no_casts_and_transposes_only_at_its_edges(name):
    after = optimized(load(name), precision="bf16", training=True)
    assert left_to_ort(after) == []
    assert changes_of_layout(after) <= 2


@pytest.mark.parametrize(("name", "precision"), [*zip(TRAINED, cycle(["bf16", "fp32"]))])
def test_a_training_step_leaves_no_arithmetic_to_ort(name, precision, monkeypatch):
    made = []

    def record(model, **options):
        made.append(optimize(model, **options))
        return made[-1]

    monkeypatch.setattr(bound, "optimize", record)
    ortgrad.Trainer(load(name), optimizer=ortgrad.AdamW(), precision=precision)
    (step,) = made
    assert left_to_ort(step) == []
    assert changes_of_layout(step) <= 2  # The input and the target.
    updates = {value.producer() for value in step.graph.outputs if "/mean/" in value.name}
    assert {(node.op_type, len(node.outputs)) for node in updates} == {("Pointwise", 3)}


def test_a_residual_network_is_only_convolutions_and_pools():
    after = optimized(load("residual"))
    assert work(after) == ["Transpose", "ConvFprop", "Pool", *["ConvFprop"] * 5, "Reduce", "Gemm"]


def test_every_node_of_the_users_is_some_nodes_origin():
    model = load("residual")
    named = {name for node in optimized(model).graph for name in origins(node)}
    assert named == {node.name for node in model.graph.node if node.op_type != "Identity"}


def calls_to_optimize(blocks):
    """Unlike time, the count repeats."""
    net = Network("deep")
    x = first = net.input("x", ["N", 4, "H", 5])
    w, parameters = net.weights(4, 4, 1, 1), net.norm_parameters(4)
    for _ in range(blocks):
        y = net("BatchNormalization", net("Conv", x, w), *parameters)
        y = net("Reshape", net("Relu", net("Add", x, y)), net("Shape", first), allowzero=1)
        x = net("Mul", net("Tanh", y), first)
    for _ in range(4 * blocks):
        x = net("Neg", x)
    model, calls = convert_model(net.finish(y=x)).model, []
    sys.setprofile(lambda frame, event, argument: calls.append(None))
    try:
        optimize(model, gpu=False)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_the_work_is_linear_in_the_size_of_the_graph():
    assert calls_to_optimize(32) < 4.2 * calls_to_optimize(8)


def test_a_chain_longer_than_pythons_stack_is_optimized():
    net, length = Network("long"), sys.getrecursionlimit() + 1
    x = net("Conv", net.input("x", [1, 1, 2]), net.constant("w", np.ones((1, 1, 1), np.float32)))
    unused, one = x, net.constant("one", np.float32(1))
    for _ in range(length):
        x, unused = net("Add", x, one), net("Neg", unused)
    (y,) = run(optimized(net.finish(y=x)), {"x": np.float32([[[0, 1]]])})
    assert y.ravel().tolist() == [length, length + 1]
