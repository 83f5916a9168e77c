"""ONNX's own node tests for the operators that we map."""

import functools

import numpy as np
import pytest

import ortgrad
from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.reference.evaluate import evaluate
from support.models import run_stock, unmapped
from support.node_cases import all_cases

# Their output size is not the one that their scale gives, and NearestInterp takes only one of them.
LEFT_TO_ORT = {
    "test_resize_downsample_sizes_nearest_not_larger",
    "test_resize_downsample_sizes_nearest_not_smaller",
    "test_resize_upsample_sizes_nearest_not_larger",
    "test_resize_upsample_sizes_nearest_not_smaller",
}


@functools.cache
def backend_cases():
    words = ("conv", "batchnorm", "resize", "upsample")
    read = {name: case for name, case in all_cases().items() if any(w in name for w in words)}
    return {
        name: case
        for name, case in read.items()
        if len(case[0].graph.node) == 1 and unmapped(case[0])
    }


def test_all_the_cases_are_found():
    assert len(backend_cases()) >= 37 and set(backend_cases()) >= LEFT_TO_ORT


@pytest.mark.parametrize("name", backend_cases())
def test_backend_case(name, backend):
    model, inputs, outputs = backend_cases()[name]
    feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    session = ortgrad.InferenceSession(model)
    runs = [session.run(None, feeds)]
    if name in LEFT_TO_ORT:
        assert "keep_aspect_ratio_policy" in session.left_to_ort[0].reason
    else:
        converted = ortgrad.convert(model)
        assert not unmapped(converted)
        runs.append(run_stock(ortgrad.lower(converted), feeds))
        runs.append(evaluate(convert_model(model).model, feeds).values())
    for results in runs:
        for got, expected in zip(results, outputs, strict=True):
            assert got.shape == expected.shape
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-7)  # ONNX's tolerance.
