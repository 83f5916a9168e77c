"""A session keeps one copy of its weights, and that copy is ORT's own."""

import gc
import tracemalloc

import numpy as np
import onnx
import pytest

import ortgrad
from support.models import parse

pytestmark = pytest.mark.host_only

_GRAPH = """(float[1, 1024, 1, 1] x, float[1024, 8] v) => (float[1, 8] y, float[1024, 1024] u) {
    a = Conv(x, w)
    b = Flatten(a)
    c = MatMul(b, u)
    y = MatMul(c, v)
}"""


@pytest.mark.parametrize("external", [False, True])
def test_python_keeps_no_weights(tmp_path, external):
    random = np.random.default_rng(0)
    shapes = {"w": (1024, 1024, 1, 1), "u": (1024, 1024), "v": (1024, 8)}
    weights = {name: random.integers(-1, 2, shape).astype("f4") for name, shape in shapes.items()}
    onnx.save(parse(_GRAPH, **weights), tmp_path / "m.onnx", save_as_external_data=external)
    ortgrad.InferenceSession(tmp_path / "m.onnx", threads=1)  # Imports and caches do not count.
    tracemalloc.start()
    try:
        session = ortgrad.InferenceSession(tmp_path / "m.onnx", threads=1)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < weights["w"].nbytes / 2

    x = random.integers(-1, 2, (1, 1024, 1, 1)).astype("f4")
    hidden = x.reshape(1, -1) @ weights["w"].reshape(1024, -1).T @ weights["u"]
    y, u = session.run(None, {"x": x})
    assert np.array_equal(y, hidden @ weights["v"])
    assert np.array_equal(u, weights["u"])
    assert np.array_equal(session.run(["y"], {"x": x, "v": -weights["v"]})[0], -y)
