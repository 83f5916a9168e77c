"""Which initializers are parameters, how merged ones are parted, and what a trainer prepares."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgrad.graphs.autodiff.prepare import prepare, replace_dropout, running_statistics
from ortgrad.graphs.convert.api import map_model
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.ir.parameters import Kind, classify, trainable, untie
from ortgrad.graphs.reference.evaluate import evaluate
from support.models import parse

pytestmark = pytest.mark.host_only

ONES, RAMP = np.ones(2, np.float32), np.array([1, 2], np.float32)
SQUARE = np.array([[1, 2], [3, 4]], np.float32)
X = {"x": SQUARE}


def model_of(body, **initializers):
    return parse(f"(float[N, 2] x) => (float[N, 2] y) {{ {body} }}", **initializers)


def names(model, kind):
    return [value.name for value, found in classify(model).items() if found is kind]


def test_roles():
    body = """t = Transpose(w) c = Cast<to=1>(t) a = MatMul(x, c) b = Add(a, bias)
        n = BatchNormalization(b, scale, val_3, mean, var)
        h = Mul(n, half) k = Clip(h, low) y = Resize(k, , scales)"""
    vectors = dict.fromkeys(("bias", "scale", "val_3", "mean", "var", "scales", "idle"), ONES)
    scalars = dict.fromkeys(("half", "low"), np.array(0.5, np.float32))
    source = model_of(body, w=SQUARE, **vectors, **scalars)
    for model in (load_model(source), map_model(source, precision=None, math=None).model):
        assert names(model, Kind.PARAMETER) == ["w", "bias", "scale"]
        assert names(model, Kind.STATISTIC) == ["mean", "var"]


def test_merged_initializers_are_parted_and_shared_layers_are_not():
    body = """c = Cast<to=1>(ones) a = BatchNormalization(x, c, ramp, ramp, c)
        second = Identity(ones) b = BatchNormalization(a, second, ramp, ramp, ones)
        g = Gemm(b, w, bias) y = Gemm(g, w, bias)"""
    model = load_model(model_of(body, ones=ONES, ramp=RAMP, w=SQUARE, bias=ONES))
    before = evaluate(model, X)["y"]
    copies = untie(model)
    assert copies == {
        "ones.variance": "ones",
        "second": "ones",
        "ones.variance_1": "ones",
        "ramp.mean": "ramp",
    }
    assert [value.name for value in trainable(model)] == ["ones", "ramp", "w", "bias", "second"]
    assert np.array_equal(evaluate(model, X)["y"], before) and untie(model) == {}
    onnx.checker.check_model(ir.to_proto(model))


def test_a_layer_that_is_applied_twice_updates_its_statistics_twice():
    norm = "BatchNormalization<momentum=0.5>(x, s, s, m, v)"
    source = model_of(f"a = {norm} b = {norm} y = Add(a, b)", s=RAMP, m=0 * ONES, v=ONES)
    model = prepare(map_model(source, precision=None, math=None).model, "batch")
    updated = running_statistics(model)[model.graph.initializers["m"]]
    model.graph.outputs.append(updated)
    assert evaluate(model, X)[updated.name].tolist() == [1.5, 2.25]


@pytest.mark.parametrize(
    ("training", "noise", "expected"),
    [(True, [0.25, 0.75], [[0, 4], [0, 8]]), (True, None, SQUARE), (False, [0, 0], SQUARE)],
)
def test_dropout_takes_its_mask_from_the_given_noise(training, noise, expected):
    source = model_of("y = Dropout(x, , on)", on=np.array(training))
    model = prepare(map_model(source, precision=None, math=None).model)
    replace_dropout(model, noise and (lambda op, shape, n: op("Expand", np.float32(noise), shape)))
    assert np.array_equal(evaluate(model, X)["y"], expected)


@pytest.mark.parametrize(
    "body",
    [
        "n = ReduceL2(w) k = Div(w, n) y = MatMul(x, k)",
        "m = ReduceMean(w) d = Sub(w, m) n = ReduceL2(d) k = Div(d, n) y = MatMul(x, k)",
        "t = Transpose(w) k = LayerNormalization(t, val_1) y = Gemm(x, k)",
        "i = ArgMax<axis=1, keepdims=0>(x) e = Gather(w, i) y = MatMul(e, w)",
        "d = Sub(row, x) y = MatMul(d, w)",
    ],
)
def test_a_weight_that_is_normalised_or_tied_stays_one_parameter(body):
    model = load_model(model_of(body, w=SQUARE, val_1=ONES, row=RAMP[None]))
    assert untie(model) == {} and names(model, Kind.PARAMETER) == ["w"]


def test_the_separate_bias_of_a_layer_with_one_output():
    model = model_of(
        "a = Gemm(x, w) b = Add(a, bias) y = Add(b, x)", w=SQUARE[:, :1], bias=ONES[:1]
    )
    assert names(load_model(model), Kind.PARAMETER) == ["w", "bias"]


def test_a_mask_is_no_bias():
    model = model_of("a = Add(x, mask) y = Softmax(a)", mask=np.float32([0, -np.inf]))
    assert names(load_model(model), Kind.CONSTANT) == ["mask"]
