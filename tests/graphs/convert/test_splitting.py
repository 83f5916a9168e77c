"""Files as ONNX Runtime's optimizer saves them: they convert, validate and train."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest

import ortgrad
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.training.head.activation import Activation
from ortgrad.graphs.training.head.meaning import describe_output
from ortgrad.opset.standard.reference.contrib.blocked import NCHWC
from ortgrad.opset.standard.schemas import schema_of
from support.models import bare_session, parse
from support.optimized import assert_close, op_types, optimized
from support.training import normal

LEVELS = onnxruntime.GraphOptimizationLevel
PICTURES, LABELS = normal(4, 3, 8, 8), np.array([0, 1, 2, 1])
TOKENS = {"ids": np.array([[1, 4, 0], [2, 2, 3]], np.int32)}
TOKENS["mask"] = np.array([[1, 1, 0], [1, 1, 1]], np.int32)

needs_nchwc = pytest.mark.skipif(
    schema_of("Conv", 0, NCHWC) is None, reason="ORT has no NCHWc kernels on this CPU"
)


def weights(**shapes):
    pairs = enumerate(shapes.items())
    return {name: normal(*shape, seed=seed, scale=0.3) for seed, (name, shape) in pairs}


def saved_by_ort(model, folder, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(folder / "saved.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def kinds(model):
    return collections.Counter((node.domain, node.op_type) for node in model.graph.node)


def convnet(ending="Identity(z)"):
    """A network for one picture, with the layers that ORT fuses or blocks."""
    text = f"""(float[1, 3, 8, 8] x) => (float[1, 3] y) {{
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)
        b = Relu(a)
        c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
        d = Conv<pads=[1, 1, 1, 1], group=16>(c, w2)
        e = LeakyRelu<alpha=0.1>(d)
        f = Conv(e, w3, b3)
        g = Add(f, c)
        h = Resize<mode="linear">(g, , twice)
        i = AveragePool<kernel_shape=[2, 2]>(h)
        j = Conv(i, w4)
        k = GlobalAveragePool(j)
        l = Flatten(k)
        m = Gemm(l, w5, b5)
        n = Tanh(m)
        z = Gemm<transB=1>(n, w6, b6)
        y = {ending}
    }}"""
    filters = {"w1": (16, 3, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (20, 16, 1, 1)}
    given = weights(**filters, b1=(16,), b3=(16,), w5=(20, 6), b5=(6,), w6=(3, 6), b6=(3,))
    return parse(text, 17, twice=np.array([1, 1, 2, 2], np.float32), **given)


def encoder(opset=11):
    """One layer of BERT for one sentence, as `onnxruntime.transformers` writes it."""
    text = """(int32[1, 3] ids, int32[1, 3] mask) => (float[1, 3, 8] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , g1, s1, mask)
        a = com.microsoft.Attention<num_heads=2, mask_filter_value=-3.4e38>(e, w1, b1, lengths)
        n = com.microsoft.SkipLayerNormalization(a, e, g2, s2, b2)
        p = MatMul(n, w3)
        h = com.microsoft.BiasGelu(p, b3)
        y = LayerNormalization(h, g3)
    }"""
    vectors = dict.fromkeys(("g1", "s1", "g2", "s2", "b2", "b3", "g3"), (8,))
    given = weights(words=(5, 8), places=(4, 8), w1=(8, 24), b1=(24,), w3=(8, 8), **vectors)
    return parse(text, opset, **given)


def assert_trains_whole(model, feeds, target, folder, **options):
    """Every weight moves, the loss falls, and the export has the file's nodes."""
    before = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    trainer = ortgrad.Trainer(model, optimizer=ortgrad.AdamW(1e-2, weight_decay=0), **options)
    losses = [trainer.step(feeds, target) for _ in range(5)]
    assert losses[-1] < losses[0]
    trainer.export(folder / "tuned.onnx")
    tuned = onnx.load(folder / "tuned.onnx")
    after = {each.name: onnx.numpy_helper.to_array(each) for each in tuned.graph.initializer}
    assert {name for name in before if np.array_equal(before[name], after[name])} <= {"twice"}
    assert kinds(tuned) == kinds(model)
    first = {name: array[:1] for name, array in feeds.items()}
    assert_close(trainer.evaluate(first)[0], bare_session(tuned).run(None, first)[0], 1e-4)


@pytest.mark.host_only
@pytest.mark.filterwarnings("ignore:Resize node")
def test_a_fused_convolution_runs_as_the_unfused_one_does(tmp_path):
    saved = saved_by_ort(convnet(), tmp_path)
    assert kinds(saved)["com.microsoft", "FusedConv"] == 2
    assert kinds(ortgrad.convert(saved))["ai.ortgrad", "ConvFprop"] == 4
    fused, plain = (op_types(optimized(each, training=True)) for each in (saved, convnet()))
    assert fused == plain


def test_a_saved_convnet_trains_whole_on_any_batch(tmp_path):
    assert_trains_whole(saved_by_ort(convnet(), tmp_path), {"x": PICTURES}, LABELS, tmp_path)


def test_a_fused_encoder_trains_whole_on_any_batch(tmp_path):
    assert_trains_whole(encoder(), TOKENS, normal(2, 3, 8), tmp_path, loss="mse")


def test_a_head_with_a_fused_sigmoid_is_replaced_and_known_for_one(tmp_path):
    saved = saved_by_ort(convnet("Sigmoid(z)"), tmp_path)
    assert saved.graph.node[-1].op_type == "FusedGemm"
    assert describe_output(load_model(saved)).activation is Activation.SIGMOID
    trainer = ortgrad.Trainer(saved, classes=5, loss="binary_cross_entropy")
    (y,) = trainer.evaluate(PICTURES)
    assert trainer.step(PICTURES, np.ones((4, 5), np.float32)) == pytest.approx(-np.log(y).mean())

    with pytest.warns(ortgrad.TrainingWarning, match="takes its place"):
        trainer = ortgrad.Trainer(saved, classes=5)
    assert trainer.evaluate(PICTURES)[0].sum(1) == pytest.approx(1)


@pytest.mark.host_only
def test_a_fault_is_blamed_on_the_files_own_node(tmp_path):
    saved = saved_by_ort(convnet(), tmp_path)
    del saved.graph.output[:]
    names = [node.output[0] for node in saved.graph.node]
    saved.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    trace = {"x": PICTURES[:1]}
    trace |= zip(names, bare_session(saved).run(None, trace), strict=True)
    report = ortgrad.validate(saved, trace=trace)
    assert [(n.op_type, n.verdict) for n in report.nodes] == [
        (node.op_type, "pass") for node in saved.graph.node
    ]
    trace["e"][0, 3, 1, 2] += 1e-2
    report = ortgrad.validate(saved, trace=trace)
    blamed = next(node for node in report.nodes if node.name == report.first_failure)
    assert (blamed.op_type, blamed.worst.index) == ("FusedConv", (0, 3, 1, 2))


@pytest.mark.host_only
def test_a_narrow_node_computes_in_float32_inside():
    text = "(float16[1, 2] x) => (float16[1, 2] y) { y = SimplifiedLayerNormalization(x, g) }"
    model = parse(text, 17, g=np.ones(2, np.float16))
    feeds = {"x": np.float16([[600, -600]]), "y_grad": np.float16([[1, 1]])}
    y, dg = ortgrad.InferenceSession(ortgrad.gradient(model, ["g"])).run(None, feeds)
    assert y.tolist() == [[1, -1]] and dg.tolist() == [1, -1]


@pytest.mark.host_only
def test_a_narrow_node_that_ort_runs_reads_rounded_inputs():
    """Left to itself, ORT would drop the rounding between the two nodes."""
    text = """(float16[4, 8] x) => (float16[4, 8] y) {
        p = MatMul(x, w)
        y = com.microsoft.BiasGelu(p, b)
    }"""
    given = {name: array.astype(np.float16) for name, array in weights(w=(8, 8), b=(8,)).items()}
    assert ortgrad.validate(parse(text, 17, **given)).ok


@pytest.mark.host_only
def test_a_node_that_cannot_be_split_runs_and_says_why_it_has_no_gradient():
    text = """(float[1, 3, D] x) => (float[1, 3, D] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)
    }"""
    assert ortgrad.validate(parse(text), shapes={"x": [1, 3, 4]}).ok
    with pytest.raises(ortgrad.InputError, match=r"MultiHeadAttention node .* axis 2 of 'x'"):
        ortgrad.gradient(parse(text), ["x"])


@pytest.mark.host_only
@pytest.mark.parametrize(
    "call",
    [
        "Attention(a, g, g)",
        'Attention<num_heads="two">(a, g, g)',
        "GroupNorm<groups=0, activation=0>(a, g, g)",
        'FusedConv<activation="Unknown">(a, g)',
        "RotaryEmbedding(a, a, g, g)",
    ],
)
def test_a_malformed_node_is_named(call):
    body = f"a = Mul(x, g) y = com.microsoft.{call}"
    text = f"(float[2, 2, 2, 8] x) => (float[2, 2, 2, 8] y) {{ {body} }}"
    model, x, name = parse(text, **weights(g=(8,))), normal(2, 2, 2, 8), call[:9]
    with pytest.raises(ortgrad.InputError, match=name):
        ortgrad.Trainer(model, loss="mse").step(x, x)
    with pytest.raises(ortgrad.InputError):
        ortgrad.InferenceSession(model).run(None, {"x": x})


def test_fused_dropout_is_drawn_by_the_trainer_and_left_out_of_the_export(tmp_path):
    text = "(float[N, 64] x) => (float[N, 64] y) { y = com.microsoft.BiasDropout(x, b, , p, on) }"
    model = parse(text, p=np.array(0.5, np.float32), on=np.array(True), **weights(b=(64,)))
    trainer, x = ortgrad.Trainer(model, loss="mse"), normal(2, 64)
    assert trainer.step(x, trainer.evaluate(x)[0]) > 0.5
    trainer.export(tmp_path / "tuned.onnx")
    (y,) = ortgrad.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": x})
    assert np.array_equal(y, trainer.evaluate(x)[0])


@needs_nchwc
@pytest.mark.host_only
def test_blocked_nodes_validate(tmp_path):
    saved = saved_by_ort(convnet(), tmp_path, LEVELS.ORT_ENABLE_ALL)
    blocked = {node.output[0]: node for node in saved.graph.node if node.domain == NCHWC}
    assert {"Conv", "MaxPool", "Upsample", "ReorderOutput"} <= {n.op_type for n in blocked.values()}
    assert {node.verdict for node in ortgrad.validate(saved).nodes} == {"pass"}

    saved.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, blocked))
    trace = {"x": PICTURES[:1]}
    trace |= zip(["y", *blocked], bare_session(saved).run(None, trace), strict=True)
    for name, node in blocked.items():
        wrong = trace[name] + np.abs(trace[name]).max() * np.float32(1e-3)
        assert ortgrad.validate(saved, trace=trace | {name: wrong}).first_failure == node.name


@needs_nchwc
def test_blocked_weights_do_not_train_but_the_layers_after_them_do(tmp_path):
    saved = saved_by_ort(convnet(), tmp_path, LEVELS.ORT_ENABLE_ALL)
    with pytest.raises(ortgrad.InputError, match=r"ORT_ENABLE_ALL.* ORT_ENABLE_EXTENDED"):
        ortgrad.Trainer(saved).step(PICTURES, LABELS)
    trainer = ortgrad.Trainer(saved, classes=3, freeze="*")
    assert trainer.step(PICTURES, LABELS) > trainer.step(PICTURES, LABELS)
