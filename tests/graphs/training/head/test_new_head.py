"""`classes` replaces a head wherever it is, and adds one to a backbone."""

import ast
import json

import numpy as np
import onnx
import pytest

from ortgrad import AdamW, InputError, Trainer, TrainingWarning
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import to_proto
from ortgrad.graphs.training.head.api import is_backbone, set_head
from ortgrad.graphs.training.head.class_names import Classes, rename_classes
from ortgrad.graphs.training.head.meaning import describe_output
from support.data import normal
from support.models import parse, run_stock

pytestmark = pytest.mark.host_only

X = normal((2, 4, 6, 6))
TENSORS = {
    **{name: normal((4, 7), seed=i) for i, name in enumerate(["w1", "w2"])},
    **{name: normal((7, 4, 1, 1), seed=i) for i, name in enumerate(["k1", "k2"])},
    **{name: normal((7,), seed=i) ** 2 + 0.1 for i, name in enumerate(["v1", "v2", "v3", "v4"])},
    "stem": normal((4, 4, 1, 1)),
    "folded": normal((2, 2, 7)),
    "shuffled": normal((28, 4, 1, 1)),
    "upsampler": np.ones((7, 1, 2, 2), np.float32),
    "unit": normal((4, 1)),
    "single": normal((1, 4, 1, 1)),
    "offset": normal((1,)),
    "two": np.array(2, np.float32),
    "five": np.array([5]),
    "first": np.array([1]),
    "seven": np.array([7]),
    "table": np.arange(7) * 10,
    "matrix": np.array([4, 7]),
    "anchored": np.array([0, -1, 7]),
    "large": np.array([2, 7, 12, 12]),
}
MAP = "c = Conv(x, stem) h = Relu(c)"
POOLED = f"{MAP} g = GlobalAveragePool(h) f = Flatten(g)"


def network(nodes, outputs="float[?, ?] y", opset=17, inputs="float[N, 4, 6, 6] x"):
    words = nodes.replace("(", " ").replace(")", " ").replace(",", " ").split()
    used = {name: array for name, array in TENSORS.items() if name in words}
    return parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **used)


def with_head(model, classes=3, **options):
    loaded = load_model(model)
    _, made = set_head(loaded, None, Classes(classes), 0, **options)
    onnx.checker.check_model(result := to_proto(loaded), full_check=True)
    return result, made


HEADS = {
    "reshaped weight": (f"{POOLED} w = Reshape(folded, matrix) y = MatMul(f, w)", "folded", (2, 3)),
    "batch norm": (
        f"{POOLED} z = Gemm(f, w1) y = BatchNormalization(z, v1, v2, v3, v4)",
        "w1 v1 v2 v3 v4",
        (2, 3),
    ),
    "layer norm": (
        f"{POOLED} z = Gemm(f, w1) y = LayerNormalization(z, v1, v2)",
        "w1 v1 v2",
        (2, 3),
    ),
    "scaled": (f"{POOLED} z = Gemm(f, w1) s = Mul(z, v1) y = Add(s, v2)", "w1 v1 v2", (2, 3)),
    "cosine": (f"{POOLED} w = LpNormalization<axis=0>(w1) y = MatMul(f, w)", "w1", (2, 3)),
    "mean of two": (
        f"{POOLED} a = Gemm(f, w1) b = Gemm(f, w2) s = Add(a, b) y = Div(s, two)",
        "w1 w2",
        (2, 3),
    ),
    "spelt softmax": (
        f"{POOLED} z = Gemm(f, w1) e = Exp(z) s = ReduceSum(e, first) y = Div(e, s)",
        "w1",
        (2, 3),
    ),
    "one unit": (f"{POOLED} z = MatMul(f, unit) y = Add(z, offset)", "unit offset", (2, 3)),
    "squeezed unit": (
        f"{MAP} z = Conv(h, single) s = Squeeze(z, first) y = Sigmoid(s)",
        "single",
        (2, 3, 6, 6),
    ),
    "spelt layer norm": (
        f"{POOLED} z = Gemm(f, w1) m = ReduceMean<axes=[1]>(z) d = Sub(z, m) "
        "n = ReduceL2<axes=[1]>(d) q = Div(d, n) y = Mul(q, v1)",
        "w1 v1",
        (2, 3),
    ),
    "computed sizes": (
        f"{POOLED} z = Conv(g, k1) n = Shape<end=1>(x) s = Concat<axis=0>(n, seven) "
        "y = Reshape(z, s)",
        "k1",
        (2, 3),
    ),
    "sum of branches": (
        f"{MAP} a = Conv(h, k1) b = Conv(x, k2) s = Add(a, b) "
        'y = Resize<mode="linear">(s, , , large)',
        "k1 k2",
        (2, 3, 12, 12),
    ),
    "pixel shuffle": (
        f"{MAP} z = Conv(h, shuffled) y = DepthToSpace<blocksize=2>(z)",
        "shuffled",
        (2, 3, 12, 12),
    ),
    "learnt upsampling": (
        f"{MAP} z = Conv(h, k1) y = ConvTranspose<group=7, strides=[2, 2]>(z, upsampler)",
        "k1 upsampler",
        (2, 3, 12, 12),
    ),
    "anchors": (
        f"{MAP} z = Conv(h, shuffled) t = Transpose<perm=[0, 2, 3, 1]>(z) y = Reshape(t, anchored)",
        "shuffled",
        (2, 144, 3),
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_replaced(name):
    nodes, new, shape = HEADS[name]
    model, made = with_head(network(nodes, f"float[{', '.join('?' * len(shape))}] y"))
    assert made == new.split() and run_stock(model, {"x": X})[0].shape == shape
    (stem,) = (each for each in model.graph.initializer if each.name == "stem")
    assert np.array_equal(onnx.numpy_helper.to_array(stem), TENSORS["stem"])


def test_one_squeezed_unit_may_stay_so():
    source = network(f"{POOLED} z = MatMul(f, unit) y = Squeeze(z, first)", "float[N] y")
    model, made = with_head(source, 1)
    assert made == ["unit"] and run_stock(model, {"x": X})[0].shape == (2,)
    meaning = describe_output(load_model(network(HEADS["squeezed unit"][0], "float[N, 6, 6] y")))
    assert (meaning.axis, meaning.width) == (3, 1)


def test_dice_makes_classes_of_one_sigmoid_unit():
    source = network(f"{MAP} z = Conv(h, single) y = Sigmoid(z)", "float[N, 1, 6, 6] y")
    with pytest.warns(TrainingWarning, match="takes its place"):
        trainer = Trainer(source, loss="dice", classes=3, threads=1)
    np.testing.assert_allclose(trainer.evaluate(X)[0].sum(1), 1, rtol=1e-6)


def test_a_tied_weight_keeps_serving_its_other_use():
    nodes = f"{POOLED} a = MatMul(f, w1) r = Relu(a) b = Gemm<transB=1>(r, w1) y = MatMul(b, w1)"
    model, made = with_head(network(nodes))
    assert made == ["w1_head"] and run_stock(model, {"x": X})[0].shape == (2, 3)


def test_every_output_follows():
    nodes = f"""{POOLED} z = Gemm(f, w1) label = ArgMax<axis=1, keepdims=0>(z) p = Softmax(z)
        best, ranks = TopK(p, five) aux = Gemm(f, w2) other = Gemm(f, unit)"""
    outputs = """int64[N] label, float[N, 7] aux, float[N, 7] z, float[N, 7] p, int64[N, 5] ranks,
        float[N, 1] other"""
    model, made = with_head(network(nodes, outputs))
    label, aux, z, p, ranks, other = run_stock(model, {"x": X})
    assert made == ["w1", "w2"] and other.shape == (2, 1)
    assert aux.shape == z.shape == p.shape == ranks.shape == (2, 3)
    assert label.tolist() == z.argmax(1).tolist() == ranks[:, 0].tolist()


def test_features_in_front_of_the_logits_get_no_second_head():
    model, made = with_head(network(f"{POOLED} y = Gemm(f, w1)", "float[N, 4] f, float[N, 7] y"))
    assert made == ["w1"]
    assert [each.shape for each in run_stock(model, {"x": X})] == [(2, 4), (2, 3)]


def test_an_output_that_looks_up_the_old_classes_is_removed():
    nodes = f"{POOLED} y = Gemm(f, w1) i = ArgMax<axis=1, keepdims=0>(y) code = Gather(table, i)"
    with pytest.warns(TrainingWarning, match="'code' is removed, because Gather node"):
        model, _ = with_head(network(nodes, "int64[N] code, float[N, 7] y"))
    assert [each.shape for each in run_stock(model, {"x": X})] == [(2, 3)]
    assert "table" not in [each.name for each in model.graph.initializer]


def test_a_head_whose_parts_are_joined_is_refused():
    nodes = f"{POOLED} a = Gemm(f, w1) b = Gemm(f, w2) s = Sigmoid(b) y = Concat<axis=1>(a, s)"
    with pytest.raises(InputError, match="head cannot be replaced: Concat node"):
        Trainer(network(nodes), classes=2)


BACKBONES = {
    "pooled": (f"{POOLED} y = Identity(f)", "y", 2),
    "feature map": (f"{MAP} y = Identity(h)", "y", 4),
    "flattened map": (f"{MAP} y = Flatten(h)", "y", 2),
    "residual": (f"{MAP} d = Conv(h, stem) y = Add(c, d)", "y", 4),
    "flattened residual": (f"{MAP} d = Conv(h, stem) s = Add(c, d) y = Flatten(s)", "y", 2),
    "gated": (f"{POOLED} z = Gemm(f, w1) s = Sigmoid(z) y = Mul(z, s)", "y", 2),
    "pooler": (f"{POOLED} z = Gemm(f, w1) y = Tanh(z)", "y", 2),
    "unit length": (f"{POOLED} z = Gemm(f, w1) y = LpNormalization(z)", "y", 2),
    "projection": (f"{POOLED} image_embeds = MatMul(f, w1)", "image_embeds", 2),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_gets_a_head_on_its_mean_features(name, opset):
    nodes, output, rank = BACKBONES[name]
    backbone = network(nodes, f"float[{', '.join('?' * rank)}] {output}", opset)
    model, made = with_head(backbone)
    assert made == ["head.weight", "head.bias"] and not is_backbone(load_model(model), None)
    (features,) = run_stock(backbone, {"x": X})
    weight, bias = (onnx.numpy_helper.to_array(each) for each in model.graph.initializer[-2:])
    expected = features.mean(tuple(range(2, rank))) @ weight.T + bias
    np.testing.assert_allclose(run_stock(model, {"x": X})[0], expected, atol=1e-5)


def test_a_regression_keeps_its_last_activation():
    trainer = Trainer(network(BACKBONES["pooler"][0]), loss="mse", classes=2, threads=1)
    assert trainer.weights()["w1"].shape == (4, 2)


@pytest.mark.parametrize("opset", [11, 18])
def test_a_dense_head_gives_each_pixel_its_logits(opset):
    backbone = network(
        "c = Conv<strides=[2, 2]>(x, stem) y = Relu(c)", "float[N, 4, 3, 3] y", opset
    )
    assert run_stock(with_head(backbone, dense=True)[0], {"x": X})[0].shape == (2, 3, 6, 6)


def encoder(batch="N"):
    return parse(
        f"""(int64[{batch}, T] ids, int64[{batch}, T] attention_mask) => (float[{batch}, T, 4] y) {{
            e = Gather(words, ids) m = MatMul(e, w) s = Add(e, m) y = LayerNormalization(s, scale)
        }}""",
        words=normal((9, 4)),
        w=normal((4, 4)),
        scale=normal((4,)),
    )


@pytest.mark.parametrize("batch", ["N", 1])
def test_padding_does_not_reach_a_new_head(batch):
    trainer = Trainer(encoder(batch), classes=2, freeze="*", optimizer=AdamW(0.1), threads=1)
    assert trainer.trained == ("head.weight", "head.bias")
    ids, mask = np.array([[1, 2, 8], [3, 4, 5]]), np.array([[1, 1, 0], [1, 1, 1]])
    feeds = {"ids": ids, "attention_mask": mask}
    assert trainer.step(feeds, [0, 1]) > trainer.step(feeds, [0, 1])
    short = {name: array[:1, :2] for name, array in feeds.items()}
    np.testing.assert_allclose(
        trainer.evaluate(feeds)[0][:1], trainer.evaluate(short)[0], atol=1e-6
    )


def test_a_dense_head_gives_each_token_its_logits():
    feeds = dict.fromkeys(["ids", "attention_mask"], np.ones((2, 5), np.int64))
    assert run_stock(with_head(encoder(), dense=True)[0], feeds)[0].shape == (2, 5, 3)


OLD_METADATA = {
    "names": "{0: 'tench', 1: 'goldfish', 2: 'shark'}",
    "id2label": '{"0": "a", "1": "b", "2": "c"}',
    "config": '{"label2id": {"a": 0, "b": 1, "c": 2}, "num_labels": 3, "pad": null}',
    "labels": "a,b,c",
    "ortgrad.classes": '["a", "b", "c"]',
    "author": "null",
}


def test_class_names_are_rewritten_in_their_own_formats():
    metadata, names = dict(OLD_METADATA), ["cat", "it's"]
    rename_classes(metadata, Classes(2, names))
    assert ast.literal_eval(metadata.pop("names")) == {0: "cat", 1: "it's"}
    assert {key: json.loads(text) for key, text in metadata.items()} == {
        "id2label": {"0": "cat", "1": "it's"},
        "config": {"label2id": {"cat": 0, "it's": 1}, "num_labels": 2, "pad": None},
        "ortgrad.classes": names,
        "author": None,
    }


def test_class_names_do_not_outlive_the_head(tmp_path):
    model = network(HEADS["cosine"][0])
    onnx.helper.set_model_props(model, OLD_METADATA)
    Trainer(model, classes=3, threads=1).export(tmp_path / "tuned.onnx")
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "tuned.onnx").metadata_props}
    assert metadata == {"config": '{"num_labels": 3, "pad": null}', "author": "null"}
