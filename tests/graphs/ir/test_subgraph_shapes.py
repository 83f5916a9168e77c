"""What shape analysis proves of recurrent layers and of loops."""

import onnx_ir as ir
import pytest

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from support.control_flow import BACKWARDS, loop, scan
from support.data import normal
from support.models import parse

pytestmark = pytest.mark.host_only


def shapes(model):
    model = ir.from_proto(model)
    for value in model.graph.outputs:
        value.shape = None
    analysis = ShapeAnalysis(model)
    return {v.name: analysis.shape(v) for v in (*model.graph.inputs, *model.graph.outputs)}


@pytest.mark.parametrize("layout", [0, 1])
def test_a_recurrent_layer_keeps_the_length_and_the_batch(layout):
    text = f"""(float[a, b, 4] x) => (y, h) {{
        y, h = GRU<direction = "bidirectional", layout = {layout}>(x, w, r)
    }}"""
    found = shapes(parse(text, w=normal((2, 9, 4)), r=normal((2, 9, 3))))
    a, b, _ = found["x"]
    assert found["y"] == ((a, b, 2, 3) if layout else (a, 2, b, 3))
    assert found["h"] == ((a, 2, 3) if layout else (2, b, 3))


def test_a_scan_stacks_as_many_results_as_it_has_steps():
    found = shapes(scan(attributes=BACKWARDS)[0])
    assert found["last"] == (2, 3) and found["y"] == (2, 3, found["x"][1])


def test_a_loop_keeps_only_the_sizes_that_every_trip_keeps():
    found = shapes(loop(1)[0])
    assert found["last"] == (2, 3) and found["y"][1:] == (2, 3)
    assert not isinstance(found["all"][0], int) and found["all"][1] == 3
