"""What a model's author had fixed does not train, what was learnt does, and both are reported."""

import numpy as np
import pytest

from ortgrad import Trainer, TrainingWarning
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.ir.parameters import constant_reasons, trainable
from ortgrad.graphs.ir.weights import fixed
from support.data import BF16, normal
from support.models import parse

pytestmark = pytest.mark.host_only

ANGLES = np.arange(8)[:, None] / 100 ** (np.arange(4) / 4)
SINES = np.stack([np.sin(ANGLES), np.cos(ANGLES)], -1).reshape(8, 8)
BLUR = np.exp(-np.add.outer(*[np.arange(-1, 2) ** 2] * 2) / 1.7)
SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
RANDOM = np.random.default_rng(0).random

FIRST = "a = {} b = Conv(a, w1) y = Conv(b, w2)"
MIDDLE = "h = Conv(x, w1) r = Relu(h) a = {} y = Conv(a, w2)"
LAST = "h = Conv(x, w1) r = Conv(h, w2) y = {}"


def model_of(nodes, tensor, name="t", dtype=np.float32):
    tensors = {"w1": normal((4, 4, 1, 1)), "w2": normal((4, 4, 1, 1), seed=1)}
    tensors |= {"zero": np.array([0]), "one": np.array([1]), "size": np.array([1, 4, 8, 8])}
    graph = f"(float[N, 4, 8, 8] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}"
    source = parse(graph, **tensors, t=np.asarray(tensor).astype(dtype))
    model = load_model(source)
    model.graph.initializers["t"].name = name
    return model


FIXED = {
    "input shift": (FIRST.format("Add(x, t)"), RANDOM((4, 1, 1)), fixed.NORMALIZATION),
    "input scale": (FIRST.format("Mul(x, t)"), np.full((1, 4, 1, 1), 2), fixed.NORMALIZATION),
    "colour matrix": (
        FIRST.format("Conv(x, t)"),
        np.diag(RANDOM(4))[..., None, None],
        fixed.NORMALIZATION,
    ),
    "blur": (MIDDLE.format("Conv<group=4>(r, t)"), np.tile(BLUR, (4, 1, 1, 1)), fixed.FILTER),
    "sobel": (
        FIRST.format("Conv<group=4>(x, t)"),
        np.stack([SOBEL, SOBEL.T] * 2)[:, None],
        fixed.FILTER,
    ),
    "sinusoids": (FIRST.format("Add(x, t)"), SINES * 0.1, fixed.SINUSOID),
    "rotary": (FIRST.format("Mul(x, t)"), np.cos(np.tile(ANGLES, 2)), fixed.SINUSOID),
    "frequencies": (FIRST.format("Mul(x, t)"), 100 ** -(np.arange(8) / 8), fixed.SINUSOID),
    "causal mask": (FIRST.format("Add(x, t)"), np.triu(np.full((8, 8), -1e4), 1), fixed.MASK),
    "binary mask": (FIRST.format("Mul(x, t)"), np.tril(np.ones((8, 8))), fixed.MASK),
    "coordinates": (
        FIRST.format("Concat<axis=0>(x, t)"),
        np.indices((1, 4, 8, 8))[3] / 7,
        fixed.DECODING,
    ),
    "box bins": (
        LAST.format("Conv(s, t) s = Softmax<axis=1>(r)"),
        np.arange(4).reshape(1, 4, 1, 1),
        fixed.DECODING,
    ),
    "anchors": (LAST.format("Mul(e, t) e = Exp(r)"), RANDOM((4, 1, 1)), fixed.DECODING),
    "priors": (LAST.format("Mul(r, t)"), RANDOM((8, 8)), fixed.DECODING),
    "widths": (LAST.format("Mul(s, t) s = Slice(r, zero, one, one)"), RANDOM(8), fixed.DECODING),
    "strides": (LAST.format("Mul(r, t)"), np.repeat([8, 16], 4), fixed.DECODING),
}
LEARNT = {
    "fresh layer scale": (MIDDLE.format("Mul(r, t)"), np.full((4, 1, 1), 1e-6)),
    "last layer scale": (LAST.format("Add(h2, h2) h2 = Mul(r, t)"), RANDOM((4, 1, 1))),
    "bias behind a crop": (LAST.format("Add(s, t) s = Slice(r, zero, one)"), RANDOM((4, 1, 1))),
    "fresh bias": (LAST.format("Add(r, t)"), np.zeros((4, 1, 1))),
    "bias of each pixel": (LAST.format("Add(r, t)"), RANDOM((4, 8, 8))),
    "fresh zero filter": (MIDDLE.format("Conv(r, t)"), np.zeros((4, 4, 3, 3))),
    "position table": (FIRST.format("Add(x, t)"), RANDOM((8, 8))),
    "resized table": (FIRST.format("Add(x, p) p = Resize(t, , , size)"), RANDOM((1, 4, 3, 3))),
    "class token": (FIRST.format("Concat<axis=0>(x, c) c = Expand(t, size)"), RANDOM(8)),
    "relative positions": (FIRST.format("Add(x, g) g = Gather(t, zero)"), RANDOM((15, 8))),
    "joined bias": (FIRST.format("Conv(x, w1, j) j = Concat<axis=0>(t, t)"), RANDOM(2)),
    "logarithm of a scale": (MIDDLE.format("Mul(r, e) e = Exp(t)"), RANDOM((4, 1, 1))),
    "spelt norm at the input": (
        FIRST.format("Mul(n, t) d = ReduceL2(x, one) n = Div(x, d)"),
        RANDOM((4, 1, 1)),
    ),
}


def reasons(model):
    return {value.name: reason for value, reason in constant_reasons(model).items()}


@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_tensor_does_not_train(name):
    nodes, tensor, reason = FIXED[name]
    model = model_of(nodes, tensor)
    assert reasons(model) == {"t": reason}
    assert [value.name for value in trainable(model)] == ["w1", "w2"]


@pytest.mark.parametrize("name", LEARNT)
def test_a_learnt_tensor_trains(name):
    assert [value.name for value in trainable(model_of(*LEARNT[name]))] == ["w1", "w2", "t"]


def test_a_buffer_is_known_by_its_name():
    nodes, tensor = LEARNT["last layer scale"]
    assert reasons(model_of(nodes, tensor, "head.std")) == {"head.std": fixed.NORMALIZATION}
    for name in ("mask_token", "var_12", "log_std"):
        assert reasons(model_of(nodes, tensor, name)) == {}
    assert reasons(model_of(*LEARNT["fresh zero filter"], "w_mean")) == {}


def test_a_variance_under_a_root_does_not_train():
    nodes = MIDDLE.format("Div(r, s) v = Add(t, t) s = Sqrt(v)")
    assert list(reasons(model_of(nodes, RANDOM((4, 1, 1))))) == ["t"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_random_tables_are_never_taken_for_formulas(dtype):
    random = np.random.default_rng(0)
    for mean, deviation in [(0, 0.02), (0, 0.3), (1, 0.003), (0, 3)]:
        for nodes, shape in [
            ("Add(r, t)", (4, 8, 8)),
            ("Mul(r, t)", (4, 1, 1)),
            ("Conv(r, t)", (4, 4, 3, 3)),
        ]:
            tensor = random.normal(mean, deviation, shape)
            assert reasons(model_of(MIDDLE.format(nodes), tensor, dtype=dtype)) == {}


def test_a_model_of_one_classic_filter_trains_it():
    graph = "(float[N, 1, 8, 8] x) => (float[N, 1, 6, 6] y) { y = Conv(x, w) }"
    assert len(trainable(load_model(parse(graph, w=np.float32(SOBEL)[None, None])))) == 1


def test_a_trainer_accounts_for_every_tensor():
    model = parse(
        """(float[N, 4] x) => (float[N, 4] y, float[N, 4] side, float[N, 5000] far) {
            n = Mul(x, inverse) a = Gemm(n, w1) y = Gemm(a, w2, b) side = Gemm(a, w3)
            i = ArgMax<axis=1, keepdims=0>(x) g = Gather(packed, i) far = Cast<to=1>(g)
        }""",
        **{name: normal((4, 4), seed=i) for i, name in enumerate(["w1", "w2", "w3"])},
        inverse=normal((4,)),
        b=normal((4,)),
        packed=np.ones((4, 5000), np.int8),
    )
    with pytest.warns(TrainingWarning, match=r"cannot train: 'packed' \(quantised weights\)"):
        trainer = Trainer(model, output="y", freeze="w1", threads=1)
    assert trainer.summary == (
        "Training 20 weights in 2 tensors; not trained: 'w1' (frozen), "
        "'w3' (not used by the loss), 'inverse' (normalisation), 'packed' (quantised weights)."
    )
