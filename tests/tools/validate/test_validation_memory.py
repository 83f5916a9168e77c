"""Validation holds one run's tensors at a time, and refuses beforehand what will not fit."""

import gc
import tracemalloc
import weakref

import pytest

import ortgrad
from ortgrad.graphs.ir.network import Network
from ortgrad.opset.core import memory
from ortgrad.tools.validate.backends import foreign, own
from support.data import normal
from support.tracing import trace_of

pytestmark = pytest.mark.host_only

SHAPE, LAYERS = (1, 2, 128, 128), 40
FEEDS = {"x": normal(SHAPE)}
ACTIVATIONS = 2 * LAYERS * FEEDS["x"].nbytes


def chain():
    """Its sizes are dynamic, so only the inputs tell them."""
    net = Network("chain")
    hidden = net.input("x", ["N", 2, "H", "W"])
    for _ in range(LAYERS):
        hidden = net("Tanh", net("Conv", hidden, net.weights(2, 2, 1, 1)))
    return net.finish(y=hidden)


def test_a_runs_tensors_are_freed_before_the_next_run(monkeypatch):
    honest, earlier, alive = own.record, [], []

    def watched(*arguments):
        alive.append(sum(reference() is not None for reference in earlier))
        trace = honest(*arguments)
        earlier.extend(weakref.ref(array) for name, array in trace.items() if name != "x")
        return trace

    monkeypatch.setattr(own, "record", watched)
    gc.disable()
    try:
        assert ortgrad.validate(chain(), {"x": normal((1, 2, 4, 4))}).ok
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


def test_the_references_hold_less_than_one_copy_of_the_activations():
    model = chain()
    trace = trace_of(model, FEEDS)
    trace = {name: array for name, array in trace.items() if not name.startswith("Conv")}
    ortgrad.validate(model, trace=trace)  # Imports take memory too.
    tracemalloc.start()
    try:
        assert ortgrad.validate(model, trace=trace).ok
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < ACTIVATIONS


@pytest.mark.parametrize("tested", ["own", "provider", "trace"])
def test_what_will_not_fit_is_refused_before_it_runs(monkeypatch, tested):
    """Any one node fits many times over."""
    model = chain()
    options = {"own": {}, "provider": {"provider": "CPUExecutionProvider"}}.get(tested)
    options = {"trace": trace_of(model, FEEDS)} if options is None else options
    monkeypatch.setattr(memory, "machine_memory", lambda: 2 * ACTIVATIONS)
    assert ortgrad.validate(model, FEEDS, **options).ok
    monkeypatch.setattr(memory, "machine_memory", lambda: ACTIVATIONS)
    for module in (own, foreign):
        monkeypatch.delattr(module, "record")
        monkeypatch.delattr(module, "Verdicts")
    with pytest.raises(ortgrad.InputError, match=r"validating the model .* needs .* GiB of memory"):
        ortgrad.validate(model, FEEDS, **options)
