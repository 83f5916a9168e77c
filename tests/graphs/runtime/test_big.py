"""Tensors past 2^31 elements and models past 2 GiB. These need about 12 GB: `-m big`."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad import ops
from ortgrad.tools.cli import main
from support.data import BF16, F32
from support.models import parse

pytestmark = [pytest.mark.big, pytest.mark.heavy]

LEVELS = (1 + np.arange(2049) % 3).astype(BF16)


def assert_planes_are(planes, levels):
    for plane, level in zip(planes, levels, strict=True):
        assert (plane.view(np.uint16) == level.view(np.uint16)).all()


@pytest.mark.parametrize("channels_last", [False, True])
def test_nearest_gradient_of_four_gigabytes(channels_last):
    def shape(size):
        return (1, size, size, 2049) if channels_last else (1, 2049, size, size)

    levels = LEVELS if channels_last else LEVELS[:, None, None]
    dy = np.ascontiguousarray(np.broadcast_to(levels, shape(1024)))
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    dx = ops.nearest_interp_grad(dy, shape(128), **modes)
    assert dx.shape == shape(128) and (dx == 64 * levels).all()


def test_convolution_of_over_two_billion_elements():
    x = np.ascontiguousarray(np.broadcast_to(LEVELS[:, None, None, None], (2049, 1, 1024, 1024)))
    w = np.full((1, 1, 1, 1), 2, BF16)
    assert_planes_are(ops.conv_fprop(x, w), LEVELS + LEVELS)
    assert_planes_are(ops.conv_dgrad(x, w, x.shape), LEVELS + LEVELS)
    expected = 2**20 * (LEVELS.astype(np.float64) ** 2).sum()
    assert ops.conv_wgrad(x, x, kernel_shape=(1, 1)).item() == pytest.approx(expected, rel=1e-5)


def test_a_model_past_the_protobuf_limit(tmp_path):
    size = 23200
    text = f"(float[1, {size}, 1, 1] x) => (float[1, {size}, 1, 1] y) {{y = Conv(x, w, b)}}"
    model = parse(text, b=np.ones(size, F32))
    w = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT)
    w.dims.extend([size, size, 1, 1])
    w.data_location = onnx.TensorProto.EXTERNAL
    w.external_data.add(key="location", value="w.bin")
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(size * size * 4)
    source, output = tmp_path / "model.onnx", tmp_path / "out" / "model.onnx"
    source.write_bytes(model.SerializeToString())
    output.parent.mkdir()

    assert CliRunner().invoke(main, ["convert", str(source), "-o", str(output)]).exit_code == 0
    feeds = {"x": np.ones((1, size, 1, 1), F32)}
    assert (ortgrad.InferenceSession(output).run(None, feeds)[0] == 1).all()
    assert (ortgrad.InferenceSession(ortgrad.convert(source)).run(None, feeds)[0] == 1).all()
