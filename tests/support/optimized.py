"""Runs a model before and after optimisation, and looks at what the optimizer made."""

import collections

import numpy as np

from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.passes.pipeline import optimize
from ortgrad.graphs.runtime.runner import Runner, session_options
from ortgrad.opset.core.table import operator_of

MOVES_DATA = {"Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Split"}
MOVES_DATA |= {"Squeeze", "Transpose", "Unsqueeze"}


def optimized(model, *, training=False, **options):
    return optimize(convert_model(model, **options).model, gpu=False, training=training)


def run(model, feeds):
    return Runner(model, session_options("cpu", 1)).run(None, feeds)


def op_types(model):
    return [node.op_type for node in model.graph]


def counts(model):
    return collections.Counter(op_types(model))


def work(model):
    """The types of the nodes that touch a tensor's elements."""
    on_host = host_values(model)
    return [
        node.op_type.removeprefix("Fused")
        for node in model.graph
        if node.outputs[0] not in on_host and node.op_type not in ("Flatten", "Identity", "Reshape")
    ]


def host_values(model):
    """What follows from constants, shapes and scalar inputs alone."""
    graph = model.graph
    found = {None, *graph.initializers.values(), *(v for v in graph.inputs if v.shape == [])}
    for node in graph:
        if not operator_of(node) and (node.op_type == "Shape" or found.issuperset(node.inputs)):
            found.update(node.outputs)
    return found


def left_to_ort(model):
    """The standard nodes that compute on tensors."""
    on_host = host_values(model)
    return [
        node.name
        for node in model.graph
        if not (operator_of(node) or node.op_type in MOVES_DATA or node.outputs[0] in on_host)
    ]


def assert_close(got, expected, tolerance):
    """`tolerance` is relative to the largest element."""
    assert got.shape == expected.shape
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def assert_unchanged(model, *feeds, tolerance=0, training=False, **options):
    """Returns the optimized model."""
    before = convert_model(model, **options).model
    after = optimized(model, training=training, **options)
    for name in ("inputs", "outputs"):
        old, new = (getattr(each.graph, name) for each in (before, after))
        assert [(v.name, v.type, v.shape) for v in new] == [(v.name, v.type, v.shape) for v in old]
    sessions = [Runner(each, session_options("cpu", 1)) for each in (after, before)]
    for feed in feeds:
        for got, expected in zip(*(each.run(None, feed) for each in sessions), strict=True):
            assert got.dtype == expected.dtype
            assert_close(got, expected, tolerance)
    return after
