"""The float64 reference is checked without our kernels, so that it can judge them."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from onnx import helper

from ortgrad.opset.resize.nearest_index import COORDINATE_MODES, ROUNDING_MODES, source_indices
from support import strategies
from support.data import floats, normal
from support.models import bare_session, declare, model_of
from support.nodes import Node, conv_nodes

pytestmark = pytest.mark.host_only

F64 = np.dtype(np.float64)


def reference(op_type, inputs, attributes):
    return Node(op_type, inputs, attributes).reference()


def assert_same_sum(first, second):
    """Two float64 sums of the same terms, in different orders."""
    assert abs(first.sum() - second.sum()) <= 1e-12 * (np.abs(first).sum() + np.abs(second).sum())


def test_weight_gradient_of_ones_counts_every_pixel():
    *_, wgrad = conv_nodes(np.ones((128, 128, 14, 14), "f"), np.ones((256, 128, 3, 3), "f"))
    dw, db = wgrad.reference()
    assert dw.shape == (256, 128, 3, 3)
    assert (dw == 18432).all() and (db == 18432).all()


def test_strided_channels_last_output_shape():
    attributes = {"pads": [4, 5, 4, 5], "strides": [3, 3], "channels_last": 1}
    inputs = [normal((1, 23, 56, 98)), normal((128, 3, 3, 98))]
    assert reference("ConvFprop", inputs, attributes)[0].shape == (1, 10, 22, 128)


def test_convolution_mode_is_numpys_convolve():
    x, w = normal((1, 1, 9), F64), normal((1, 1, 4), F64)
    (y,) = reference("ConvFprop", [x, w], {"mode": "convolution"})
    np.testing.assert_allclose(y[0, 0], np.convolve(x[0, 0], w[0, 0], "valid"), atol=1e-14)


@given(strategies.convolutions())
def test_convolution_gradients_are_its_adjoints(problem):
    x_shape, w_shape, attributes = problem
    x, w, b = normal(x_shape, F64), normal(w_shape, F64, 1), normal(w_shape[:1], F64)
    (y,) = reference("ConvFprop", [x, w], attributes)
    dy = normal(y.shape, F64, 2)
    _, dgrad, wgrad = conv_nodes(x, w, dy, **attributes)
    (dx,), (dw, db) = dgrad.reference(), wgrad.reference()
    assert_same_sum(y * dy, x * dx)
    assert_same_sum(y * dy, w * dw)
    assert_same_sum(reference("ConvFprop", [0 * x, w, b], attributes)[0] * dy, b * db)


@given(strategies.resizes())
def test_nearest_gradient_is_its_adjoint(problem):
    x_shape, scales, sizes, attributes = problem
    x = normal(x_shape, F64)
    (y,) = reference("NearestInterp", [x, scales, sizes], attributes)
    dy = normal(y.shape, F64, 1)
    (dx,) = reference("NearestInterpGrad", [dy, np.array(x_shape), scales], attributes)
    assert_same_sum(y * dy, x * dx)


def assert_is_gradient(function, point, gradient):
    """A central difference along a random direction. Its error is about step² + 1e-16 / step."""
    direction, step = normal(point.shape, F64, seed=9), 1e-5
    slope = (function(point + step * direction) - function(point - step * direction)) / (2 * step)
    assert slope == pytest.approx((gradient * direction).sum(), rel=1e-7)


def test_convolution_gradients_match_finite_differences():
    attributes = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2], "group": 2}
    x, w = normal((2, 4, 7, 6), F64), normal((6, 2, 3, 2), F64)

    def loss(x, w):
        return np.sin(reference("ConvFprop", [x, w], attributes)[0]).sum()

    dy = np.cos(reference("ConvFprop", [x, w], attributes)[0])
    _, dgrad, wgrad = conv_nodes(x, w, dy, **attributes)
    assert_is_gradient(lambda x: loss(x, w), x, dgrad.reference()[0])
    assert_is_gradient(lambda w: loss(x, w), w, wgrad.reference()[0])


def test_nearest_gradient_matches_finite_differences():
    x, scales = normal((2, 5, 9), F64), floats(1, 1.7, 0.6)

    def resize(x):
        return reference("NearestInterp", [x, scales], {})[0]

    (dx,) = reference("NearestInterpGrad", [np.cos(resize(x)), np.array(x.shape), scales], {})
    assert_is_gradient(lambda x: np.sin(resize(x)).sum(), x, dx)


@pytest.mark.parametrize("training", [0, 1])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_batch_norm_gradients_match_finite_differences(training, channels_last):
    attributes = {"training_mode": training, "channels_last": channels_last}
    x = normal((4, 3, 5, 3), F64)
    scale, bias, mean = (normal((3,), F64, seed) for seed in range(3))

    def forward(x, scale, bias):
        return reference("BatchNormMixed", [x, scale, bias, mean, mean**2 + 1], attributes)

    def loss(*inputs):
        return np.sin(forward(*inputs)[0]).sum()

    y, _, _, *saved = forward(x, scale, bias)
    dx, dscale, dbias = reference("BatchNormMixedGrad", [np.cos(y), x, scale, *saved], attributes)
    assert_is_gradient(lambda x: loss(x, scale, bias), x, dx)
    assert_is_gradient(lambda scale: loss(x, scale, bias), scale, dscale)
    assert_is_gradient(lambda bias: loss(x, scale, bias), bias, dbias)


@pytest.mark.parametrize("rounding", ROUNDING_MODES)
@pytest.mark.parametrize("coordinates", COORDINATE_MODES)
def test_indices_are_those_of_the_installed_ort(coordinates, rounding):
    """ORT has changed its rule before. This fails if it does so again."""
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    node = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], **attributes)
    inputs = [declare("x", floats(0), dynamic=[0]), declare("sizes", np.array([1]))]
    session = bare_session(model_of(node, inputs))
    for size, out in itertools.product(range(1, 41), repeat=2):
        (y,) = session.run(None, {"x": np.arange(size, dtype="f"), "sizes": np.array([out])})
        assert source_indices(attributes, [size], [out], None)[0].tolist() == y.tolist()
