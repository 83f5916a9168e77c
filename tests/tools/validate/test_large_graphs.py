"""The work on a graph grows as its size does, and the depth of Python's stack not at all."""

import collections
import cProfile
import inspect
import sys

import onnx_ir as ir
import pytest

import ortgrad
from ortgrad.graphs.ir.network import Network

pytestmark = pytest.mark.host_only

SMALL, GROWTH = 12, 6


def chain(net, x, size):
    y = x
    for _ in range(size // 2):
        y = net("Tanh", net("Add", y, x))
    return {"y": y}


def ladder(net, x, size):
    w = net.weights(2, 2, 1)
    for _ in range(size // 3):
        x = net("Add", x, net("Relu", net("Conv", x, w)))
    return {"y": x}


def fan(net, x, size):
    return {f"y{index}": net("Mul", x, net.weights(2, 1)) for index in range(size // 2)}


def build(shape, size):
    net = Network("large")
    x = net("Conv", net.input("x", [2, 2, 3]), net.weights(2, 2, 1))
    return net.finish(**shape(net, x, size))


def run_everything(model):
    ortgrad.InferenceSession(ortgrad.gradient(ortgrad.convert(model)), device="cpu", threads=1)
    assert ortgrad.validate(model, device="cpu").ok


def calls_on(model):
    """How often each Python function starts or resumes."""
    profile = cProfile.Profile(builtins=False)
    profile.runcall(run_everything, model)
    return collections.Counter({entry.code: entry.callcount for entry in profile.getstats()})


@pytest.mark.parametrize("shape", [chain, ladder, fan])
def test_work_is_linear(shape, monkeypatch):
    # The IR copies a value's uses in C, where a profile would not see it.
    uses = ir.Value.uses
    monkeypatch.setattr(ir.Value, "uses", lambda value: tuple(use for use in uses(value)))
    small, large = (calls_on(build(shape, size)) for size in (SMALL, GROWTH * SMALL))
    # Linear work grows sixfold and quadratic work 36-fold. Rare events prove neither.
    limits = {code: 1.5 * GROWTH * small[code] + 8 * GROWTH * SMALL for code in large}
    assert not [(code, small[code], count) for code, count in large.items() if count > limits[code]]


def test_a_graph_deeper_than_pythons_stack():
    run_everything(build(chain, 2))  # Imports need the room.
    model, limit = build(chain, 200), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        run_everything(model)
    finally:
        sys.setrecursionlimit(limit)
