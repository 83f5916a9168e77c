"""Quantised files train whole, and are written back so that ORT gives what was trained."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from support.data import normal
from support.models import bare_session, parse
from support.quantized import examples, network, quantize, quantized, run_unfused

pytestmark = pytest.mark.host_only

FORMS = [
    *(("cnn", form) for form in ("qdq", "qdq float weights", "qdq int4", "operators")),
    *(("attention", form) for form in ("qdq", "operators", "dynamic", "4 bits", "4 bits qdq")),
]


def trainer_of(model, lr=2e-2, **options):
    return ortgrad.Trainer(model, optimizer=ortgrad.AdamW(lr=lr), threads=1, **options)


def trained(kind, form, steps=30, **options):
    trainer, (x, y) = trainer_of(quantized(kind, form), **options), examples(kind)
    return trainer, [trainer.step(x, y) for _ in range(steps)]


def exported(trainer, folder, **options):
    trainer.export(folder / "tuned.onnx", **options)
    return onnx.load(folder / "tuned.onnx")


def tensors(model):
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}


def outline(model):
    nodes = {(n.op_type, *n.input, *n.output) for n in model.graph.node}
    return nodes, {name: (each.dtype, each.shape) for name, each in tensors(model).items()}


def assert_agrees(trainer, model, x):
    """A tie may flip a step, so a few elements may differ by a little."""
    (ours,), (stock,) = trainer.evaluate(x), ortgrad.InferenceSession(model).run(None, {"x": x})
    assert np.linalg.norm(ours - stock) <= 0.01 * np.linalg.norm(stock)
    assert np.median(np.abs(ours - stock)) <= 1e-4 * np.abs(stock).max()


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_every_weight_trains_and_is_written_back(kind, form, tmp_path):
    before, (x, y) = quantized(kind, form), examples(kind)
    trainer = trainer_of(before)
    assert len(trainer.trained) == len(network(kind).graph.initializer)
    assert "not trained" not in trainer.summary
    untrained = tensors(exported(trainer, tmp_path))
    assert all(np.array_equal(untrained[name], each) for name, each in tensors(before).items())

    losses = [trainer.step(x, y) for _ in range(30)]
    assert losses[-1] < 0.8 * losses[0]
    after = exported(trainer, tmp_path)
    assert outline(after) == outline(before)
    assert {n.name for n in before.graph.node if n.name} <= {n.name for n in after.graph.node}
    assert not any(np.array_equal(tensors(after)[n], untrained[n]) for n in trainer.trained)
    assert_agrees(trainer, after, x)


def test_a_master_holds_what_the_codes_stand_for():
    model = quantized("cnn", "qdq per channel")
    stored, master = tensors(model), trainer_of(model).weights()["w1_quantized"]
    assert np.array_equal(master, stored["w1_quantized"] * stored["w1_scale"].reshape(-1, 1, 1, 1))


@pytest.mark.parametrize(("form", "largest"), [("qdq per channel", 127), ("qdq reduced", 64)])
def test_a_scale_grows_with_its_weights_and_the_bias_follows(form, largest, tmp_path):
    model = quantized("cnn", form)
    trainer, before = trainer_of(model), tensors(model)
    weights = trainer.weights()
    weights["w1_quantized"][0] *= 20
    trainer.set_weights(weights)
    after = tensors(exported(trainer, tmp_path))
    for name, scale in (("w1", "w1_scale"), ("b1", "b1_quantized_scale")):
        codes, master = after[f"{name}_quantized"], weights[f"{name}_quantized"]
        step = after[scale].reshape(-1, *[1] * (codes.ndim - 1))
        assert (np.abs(codes * step - master) <= 0.501 * step).all()
    assert np.abs(after["w1_quantized"].astype(int)).max() == largest
    assert np.array_equal(after["w1_scale"].ravel()[1:], before["w1_scale"].ravel()[1:])
    assert np.allclose(after["b1_quantized_scale"], after["w1_scale"] * after["x_scale"], 1e-6, 0)


def test_a_float_weight_that_outgrows_its_range_is_not_clipped(tmp_path):
    trainer = trainer_of(quantized("cnn", "qdq float weights"))
    trainer.set_weights({"w1": 3 * trainer.weights()["w1"]})
    after = tensors(exported(trainer, tmp_path))
    assert np.abs(after["w1"]).max() / after["w1_scale"] == pytest.approx(127, abs=0.5)


def test_a_tensor_of_zeros_gets_a_scale_that_can_hold_small_weights(tmp_path):
    text = """(float[n, 3] x) => (float[n, 3] y) {
        b = DequantizeLinear(q, s)
        m = MatMul(x, w)
        y = Add(m, b)
    }"""
    model = parse(
        text, q=np.zeros(3, np.int8), s=np.float32(1), w=np.eye(3, dtype=np.float32) * 0.7
    )
    trainer, bias = trainer_of(model, loss="mse"), np.float32([0.01, -0.02, 0.003])
    trainer.set_weights({"q": bias})
    after = tensors(exported(trainer, tmp_path))
    assert np.allclose(after["q"] * after["s"], bias, 0, 1e-4)


def range_after(batches, **options):
    """Returns the top of a range that was calibrated to 6, after steps on these peaks."""
    text = """(float[n, 2] x) => (float[n, 2] y) {
        m = MatMul(x, w)
        q = QuantizeLinear(m, s)
        y = DequantizeLinear(q, s)
    }"""
    model = parse(text, w=np.float32([[1, 0.1], [0.2, 0.3]]), s=np.float32(6 / 255))
    trainer = trainer_of(model, 0, loss="mse", **options)
    for peak in batches:
        trainer.step(np.float32([[peak, 0], [-100, 0]]), np.zeros((2, 2), np.float32))
    return trainer.evaluate(np.float32([[1e4, 0]]))[0][0, 0]


@pytest.mark.parametrize(
    ("batches", "top"),
    [
        ([5, 6.05, 1], 6),  # It never shrinks, and ignores what a Relu removes.
        ([5, *[12] * 80], 12),
        ([18] * 5, 6),  # What saturated from the start is meant to.
        ([18, *[36] * 80], 12),
        ([5, 1e9, 1e9], 6),  # A mask.
    ],
)
def test_a_range_follows_its_activation(batches, top):
    assert range_after(batches) == pytest.approx(top, rel=1e-3)


def test_a_frozen_range_stays():
    assert range_after([5, 12, 12], freeze="*.range") == pytest.approx(6)


@pytest.mark.parametrize("form", ["qdq per channel", "dynamic"])
def test_a_folded_batch_norm_is_put_back_around_the_rounding(form, tmp_path):
    model, (x, y) = network("cnn"), examples("cnn")
    next(each for each in model.graph.initializer if each.name == "b2").name = "c.weight_bias"
    model.graph.node[3].input[2] = "c.weight_bias"
    before = quantize(model, form, [{"x": x}])
    trainer = trainer_of(before)
    assert trainer.restored_norms == ("w2_quantized",)
    trainer.calibrate([x])
    assert_agrees(trainer, before, x)
    losses = [trainer.step(x, y) for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0]
    after = exported(trainer, tmp_path)
    assert outline(after) == outline(before)
    assert_agrees(trainer, after, x)


def test_a_checkpoint_resumes_and_exports_alike(tmp_path):
    (trainer, _), (x, y) = trained("cnn", "operators", 2), examples("cnn")
    trainer.save(tmp_path / "run.ckpt")
    resumed = ortgrad.Trainer.load(tmp_path / "run.ckpt", threads=1)
    assert resumed.step(x, y) == trainer.step(x, y)
    assert exported(resumed, tmp_path) == exported(trainer, tmp_path)


@pytest.mark.parametrize(
    ("kind", "form"),
    [("cnn", "qdq"), ("cnn Softmax", "operators"), ("cnn", "dynamic"), ("attention", "4 bits")],
)
def test_a_new_head_is_a_float_layer_on_the_quantised_rest(kind, form, tmp_path):
    trainer, losses = trained(kind, form, classes=5)
    assert losses[-1] < 0.8 * losses[0]
    after, (x, _) = exported(trainer, tmp_path), examples(kind)
    heads = [each for each in tensors(after).values() if 5 in each.shape]
    assert [each.dtype for each in heads] == [np.float32] * 2
    assert tensors(after)["w1_Q4" if form == "4 bits" else "w1_quantized"].itemsize == 1
    assert_agrees(trainer, after, x)


def test_the_loss_takes_the_logits_behind_a_quantised_softmax():
    trainer, (x, y) = trainer_of(quantized("cnn Softmax", "qdq")), examples("cnn")
    (p,) = trainer.evaluate(x)
    assert trainer.step(x, y) == pytest.approx(-np.log(p[np.arange(len(y)), y]).mean(), rel=5e-3)


def test_a_sigmoid_gives_way_to_the_softmax_that_is_trained(tmp_path):
    with pytest.warns(ortgrad.TrainingWarning, match="takes its place"):
        trainer = trainer_of(quantized("cnn Sigmoid", "operators"))
    (p,) = ortgrad.InferenceSession(exported(trainer, tmp_path)).run(
        None, {"x": examples("cnn")[0]}
    )
    assert np.allclose(p.sum(1), 1)


def test_a_file_for_one_example_trains_on_batches():
    trainer, (x, y) = trainer_of(quantized("cnn", "operators", 1)), examples("cnn")
    assert trainer.step(x, y) > [trainer.step(x, y) for _ in range(5)][-1]


def test_weights_in_constant_nodes_stay_there(tmp_path):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        q = Constant<value = int8[2, 2] {100, -27, 3, 127}>()
        s = Constant<value = float {0.01}>()
        c = Cast<to = 3>(q)
        w = DequantizeLinear(c, s)
        y = MatMul(x, w)
    }"""
    trainer, x = trainer_of(parse(text, 13), loss="mse"), np.eye(2, dtype=np.float32)
    for _ in range(5):
        trainer.step(x, 3 * x)
    after = exported(trainer, tmp_path)
    assert not after.graph.initializer and after.opset_import[0].version == 13
    assert np.array_equal(run_unfused(after, {"x": x})[0], trainer.evaluate(x)[0])
    assert trainer.evaluate(x)[0][1, 1] > 1.3


def test_the_gradient_passes_the_rounding_but_not_a_saturation():
    text = """(float[6] x) => (float[6] y) {
        q = QuantizeLinear(x, s, z)
        y = DequantizeLinear(q, s, z)
    }"""
    model = ortgrad.gradient(parse(text, s=np.float32(0.5), z=np.uint8(10)), ["x"])
    x = np.float32([-5.3, -5.2, 0.1, 0.26, 122.7, 122.8])
    feeds = {"x": x, "y_grad": np.full(6, 3, np.float32)}
    y, dx = bare_session(model, ours=True).run(None, feeds)
    assert y.tolist() == [-5, -5, 0, 0.5, 122.5, 122.5] and dx.tolist() == [0, 3, 3, 3, 3, 0]


@pytest.mark.parametrize("form", ["qdq per channel", "dynamic"])
def test_the_estimator_raises_no_alarm_against_finite_differences(form):
    w, x = normal((4, 3)), normal((5, 4))
    model = parse("(float[5, 4] x) => (float[5, 3] y) {y = MatMul(x, w)}", 17, w=w)
    # Calibrated on half the data's size, some results saturate.
    report = ortgrad.validate(quantize(model, form, [{"x": x / 2}]), {"x": x}, backward=True)
    assert report.ok and {node.verdict for node in report.nodes} == {"pass"}
    assert not any("not checked" in note for note in report.notes)


@pytest.mark.parametrize(
    ("body", "codes", "message"),
    [
        ("w = DequantizeLinear(q, s) y = MatMul(x, w)", ml_dtypes.float8_e4m3fn, "Deq.*float8"),
        (
            "y = com.microsoft.MatMulBnb4<K = 4, N = 8, block_size = 32, quant_type = 1>(x, q, s)",
            np.uint8,
            "MatMulBnb4 node .* cannot be trained",
        ),
        (
            "a = QuantizeLinear(x, s) b = MatMulInteger(a, q) c = Abs(b) y = Cast<to = 1>(c)",
            np.uint8,
            "MatMulInteger node .* cannot be trained",
        ),
        (
            "m = MatMul(x, f) a = QuantizeLinear(m, s) b = Add(a, a) y = DequantizeLinear(b, s)",
            np.uint8,
            "Add node .* computes with quantised values",
        ),
    ],
)
def test_what_cannot_train_is_named(body, codes, message):
    weights = {"q": np.ones((4, 4), codes), "f": np.eye(4, dtype=np.float32), "s": np.float32(1)}
    model = parse(f"(float[n, 4] x) => (float[n, k] y) {{{body}}}", **weights)
    with pytest.raises(ortgrad.InputError, match=message):
        trainer_of(model, loss="mse")
