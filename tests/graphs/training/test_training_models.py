"""The models that people bring: exported files, fixed batches, new heads and frozen layers."""

import warnings

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad import SGD, InputError, Trainer, TrainingWarning
from support.models import load_exported, parse, run_stock
from support.training import batch, bits, classifier, linear, normal, train

pytestmark = pytest.mark.host_only


def exported(trainer, folder, **options):
    trainer.export(folder / "trained.onnx", **options)
    return onnx.load(folder / "trained.onnx")


def tensors(model):
    return {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}


def interface(model):
    ends = [[(v.name, v.type) for v in each] for each in (model.graph.input, model.graph.output)]
    return ends, {each.domain: each.version for each in model.opset_import}


def relative_error(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "name",
    [
        "mb.dynamo.eval.bf16-op22.onnx",
        "mb.legacy.train.f32.onnx",
        "unet.dynamo.eval.f32-freshinit.onnx",
        "unet.legacy.train.autocast.onnx",
        "unet3d.legacy.train.f32.onnx",
        "unetbil.legacy.train.f32.onnx",
    ],
)
def test_an_exported_model_trains_and_comes_back_as_it_was(name, tmp_path):
    model = load_exported(name, 16 if name.startswith("mb") else 8)
    trainer = Trainer(model, threads=1)

    before, (given,), (wanted,) = trainer.weights(), trainer.inputs, trainer.targets
    x, labels = (
        normal(4, *given.shape[1:]).astype(given.dtype),
        np.ones((4, *wanted.shape[1:]), int),
    )
    losses = [trainer.step(x, labels) for _ in range(4)]
    assert losses[-1] < losses[0] and trainer.steps == 4
    assert all((array != before[key]).any() for key, array in trainer.weights().items())

    result, (y,) = exported(trainer, tmp_path), trainer.evaluate(x)
    assert interface(result) == interface(model)
    assert y.dtype == trainer.outputs[0].dtype
    nodes = [[(each.name, each.op_type) for each in m.graph.node] for m in (model, result)]
    assert [node for node in nodes[0] if node in nodes[1] or node[1] != "Constant"] == nodes[1]
    old, new = tensors(model), tensors(result)
    assert all(new[key].dtype == array.dtype for key, array in old.items())
    assert all(np.array_equal(new[k], a.astype(new[k].dtype)) for k, a in trainer.weights().items())

    # Each of some 30 nodes in a row rounds, and independent errors add up as a square root.
    narrow = y.dtype != np.float32
    wide = exported(trainer, tmp_path, float32=True) if narrow else result
    (stock,) = run_stock(wide, {"x": x.astype(np.float32)})
    assert relative_error(y, stock) < (np.sqrt(30) * 2.0**-8 if narrow else 1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_classifier_learns(precision):
    trainer = Trainer(classifier(), optimizer=SGD(0.1, 0.9), precision=precision)
    feeds, labels = batch(1000, 60)
    assert (trainer.predict(feeds) == labels).mean() < 0.7
    for step in range(60):
        trainer.step(*batch(step, 48))
    assert (trainer.predict(feeds) == labels).mean() > 0.95


def test_bf16_weights_gather_updates_too_small_for_bf16(tmp_path):
    model = parse(
        "(bfloat16[N, 1, 1] x) => (bfloat16[N, 1, 1] y) { y = Conv(x, w) }",
        opset=22,
        w=np.ones((1, 1, 1), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)),
    )
    trainer = Trainer(model, loss="l1", optimizer=SGD(2.0**-12))
    for _ in range(32):
        trainer.step(np.ones((1, 1, 1), trainer.inputs[0].dtype), [[[9]]])
    assert tensors(exported(trainer, tmp_path))["w"] == trainer.weights()["w"] == 1 + 2.0**-7


def test_evaluation_follows_the_steps_and_disturbs_nothing(tmp_path):
    trainer, undisturbed = (Trainer(classifier(), optimizer=SGD(0.5)) for _ in range(2))
    for step, size in enumerate([1, 7, 3]):
        assert train(trainer, [step]) == train(undisturbed, [step])
        feeds, _ = batch(50, size)
        (expected,) = run_stock(exported(trainer, tmp_path), feeds)
        assert relative_error(trainer.evaluate(feeds)[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, ""),
        ({"batch_norm": "frozen"}, "norm_mean norm_var"),
        ({"batch_norm": "file"}, "norm_mean norm_var"),
        ({"freeze": ["conv_w", "*_s*"]}, "conv_w norm_scale norm_shift"),
        ({"freeze": "norm_*"}, "norm_scale norm_shift norm_mean norm_var"),
        ({"freeze": "*", "classes": 3}, "conv_w norm_scale norm_shift norm_mean norm_var"),
    ],
)
def test_what_is_frozen_stays(options, kept):
    trainer = Trainer(classifier(), **options)
    before = bits(trainer.weights())
    train(trainer, range(3))
    after = bits(trainer.weights())
    assert [name for name in before if before[name] == after[name]] == kept.split()


def test_merged_initializers_part_and_constants_stay(tmp_path):
    model = parse(
        """(float[N, 3] x) => (float[N, 3] y) {
            a = BatchNormalization(x, ones, zeros, zeros, ones)
            y = Mul(a, half)
        }""",
        ones=np.ones(3, np.float32),
        zeros=np.zeros(3, np.float32),
        half=np.array(0.5, np.float32),
    )
    trainer, x = Trainer(model, loss="mse", optimizer=SGD(3.0)), normal(8, 3)
    trainer.step(x, np.ones((8, 3)))
    result = exported(trainer, tmp_path)
    arrays = tensors(result)
    expected = [0.5, 1, 0.1 * x.mean(0), 0.9 + 0.1 * x.var(0)]
    for name, value in zip(result.graph.node[0].input[1:], expected, strict=True):
        np.testing.assert_allclose(arrays[name], value, atol=1e-4)  # Epsilon is left out here.
    assert arrays["half"] == 0.5


def test_noise_that_no_checkpoint_can_repeat_is_pointed_out():
    with pytest.warns(TrainingWarning, match="RandomNormalLike node .* ORT's generator"):
        trainer = Trainer(linear("Add(z, noise) noise = RandomNormalLike(z)"))
    assert np.isfinite(trainer.step(normal(2, 5), [0, 1]))


HEADS = {
    "gemm": ("f = Flatten(x) y = Gemm(f, w, b)", "N, 7", {"w": (4, 7), "b": (7,)}),
    "matmul": (
        "f = Flatten(x) t = Transpose(w) m = MatMul(f, t) z = Add(b, m) y = Softmax(z)",
        "N, 7",
        {"w": (7, 4), "b": (7,)},
    ),
    "conv": (
        "c = Conv(x, w, b) s = Constant<value = int64[2] {-1, 7}>() y = Reshape(c, s)",
        "N, 7",
        {"w": (7, 4, 1, 1), "b": (7,)},
    ),
    "pixels": (
        "c = ConvTranspose(x, w) y = Add(c, b)",
        "N, 7, 7, 7",
        {"w": (4, 7, 7, 7), "b": (7, 1, 1)},
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_new_head(head, tmp_path):
    nodes, shape, shapes = HEADS[head]
    weights = {name: normal(*sizes) for name, sizes in shapes.items()}
    model = parse(f"(float[N, 4, 1, 1] x) => (float[{shape}] y) {{ {nodes} }}", **weights)
    trainer, x = Trainer(model, classes=5), normal(2, 4, 1, 1)
    pixels = (7, 7) if head == "pixels" else ()
    assert trainer.outputs[0].shape == ("N", 5, *pixels) and set(trainer.trained) == {"w", "b"}
    assert bits(trainer.weights()) == bits(Trainer(model, classes=5).weights())
    assert bits(trainer.weights()) != bits(Trainer(model, classes=5, seed=1).weights())
    labels = np.full((2, *pixels), 4)
    assert trainer.step(x, labels) > trainer.step(x, labels)
    result = exported(trainer, tmp_path)
    onnx.checker.check_model(result, full_check=True)
    assert relative_error(trainer.evaluate(x)[0], run_stock(result, {"x": x})[0]) < 1e-5


def test_a_model_for_one_image_trains_on_batches(tmp_path):
    def model(size, declared):
        return parse(
            f"""(float[{declared}, 2, 2, 2] x) => (float[{declared}, 3] y) {{
                c = Conv(x, k)
                up = Resize(c, "", "", sizes)
                flat = Reshape<allowzero = 1>(up, shape)
                y = MatMul(flat, w)
            }}""",
            k=normal(2, 2, 1, 1),
            w=normal(32, 3),
            sizes=np.array([size, 2, 4, 4]),
            shape=np.array([size, -1]),
        )

    trainer, twin = Trainer(model(1, 1)), Trainer(model(4, "N"))
    x, labels = normal(4, 2, 2, 2), [0, 1, 2, 1]
    assert trainer.inputs[0].shape == ("batch", 2, 2, 2)
    for _ in range(2):
        assert trainer.step(x, labels) == pytest.approx(twin.step(x, labels), rel=1e-6)
    result = exported(trainer, tmp_path)
    assert result.graph.input == model(1, 1).graph.input
    assert relative_error(trainer.evaluate(x)[0][1:2], run_stock(result, {"x": x[1:2]})[0]) < 1e-5


def test_a_batch_size_that_is_built_in_is_kept():
    trainer = Trainer(linear("Sub(z, mean) mean = ReduceMean(z)", batch=1))
    assert np.isfinite(trainer.step(normal(1, 5), [0]))
    with pytest.raises(InputError, match="export it with a dynamic batch axis"):
        trainer.step(normal(2, 5), [0, 1])


def test_the_loss_takes_one_output_of_several():
    model = parse(
        "(float[N, 5] x) => (float[N, 3] y, float[N, 3] aux) "
        "{ y = MatMul(x, w) aux = MatMul(x, v) }",
        w=normal(5, 3),
        v=normal(5, 3, seed=1),
    )
    with pytest.warns(TrainingWarning, match="receives only 'y'"):
        assert Trainer(model).trained == ("w",)
    trainer, x = Trainer(model, output="aux"), normal(2, 5)
    before = trainer.evaluate(x)
    trainer.step(x, [0, 1])
    assert [np.array_equal(*pair) for pair in zip(before, trainer.evaluate(x), strict=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("style", ["inputs", "constants", "converted", "opset 11"])
def test_other_ways_to_write_a_model(style, tmp_path):
    model, x = classifier(dropout=0), batch(0)[0]
    graph, plain = model.graph, Trainer(model)
    if style == "inputs":
        declare = onnx.helper.make_tensor_value_info
        graph.input.extend(declare(t.name, t.data_type, t.dims) for t in graph.initializer)
    elif style == "constants":
        graph.node.extend(
            onnx.helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer
        )
        del graph.initializer[:]
    elif style == "converted":
        model = ortgrad.convert(model)
    else:
        model.opset_import[0].version = 11
        del graph.node[5].input[1:]
    trainer = Trainer(model)
    assert train(trainer, range(3)) == pytest.approx(train(plain, range(3)), rel=1e-6)
    (stock,) = run_stock(exported(trainer, tmp_path), x)
    assert relative_error(trainer.evaluate(x)[0], stock) < 1e-5


@pytest.mark.parametrize("opset", [7, 21])
def test_a_file_whose_inputs_were_made_dynamic_by_hand(opset):
    """It still declares the old sizes everywhere else, and the mean must not divide by those."""
    text = "(float[1, 1, 2] x) => (float[1, 1, 1] y) { c = Conv(x, w) y = GlobalAveragePool(c) }"
    model = onnx.shape_inference.infer_shapes(parse(text, opset, w=np.ones((1, 1, 1), np.float32)))
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    sizes[2].dim_param, x = "L", np.ones((1, 1, 4), np.float32)
    session = ortgrad.InferenceSession(ortgrad.gradient(model))
    assert session.run(["w_grad"], {"x": x, "y_grad": x[..., :1]})[0].item() == 1
    sizes[0].dim_param = "N"
    trainer = Trainer(model, loss="mse", optimizer=SGD(0.25))
    assert trainer.step(x.repeat(2, 0), np.zeros((2, 1, 1))) == 1
    assert trainer.weights()["w"].item() == 0.5


@pytest.mark.parametrize(
    ("ending", "axis"),
    [
        ("y = Identity(c)", 1),
        ("p = Softmax<axis=1>(c) y = Transpose<perm=[0, 2, 1]>(p)", 2),
        ("t = Transpose<perm=[0, 2, 1]>(c) p = Softmax(t) y = Transpose<perm=[0, 2, 1]>(p)", 1),
        ("t = Transpose<perm=[0, 2, 1]>(c) f = Flatten<axis=2>(t) p = Softmax(f) {}", 2),
    ],
)
def test_the_class_axis_follows_the_softmax(ending, axis):
    """Every size is 3, so no shape would give away the wrong axis."""
    ending = ending.format("s = Constant<value = int64[3] {-1, 3, 3}>() y = Reshape(p, s)")
    text = f"(float[N, 3, 3] x) => (float[N, A, B] y) {{ c = Conv(x, w) {ending} }}"
    w, x, labels = normal(3, 3, 1), normal(2, 3, 3), np.array([[0, 1, 1], [2, 0, 2]])
    trainer, z = Trainer(parse(text, w=w)), w[..., 0].astype(float) @ x
    assert trainer.predict(x).tolist() == trainer.evaluate(x)[0].argmax(axis).tolist()
    losses = np.logaddexp.reduce(z, 1) - np.take_along_axis(z, labels[:, None], 1)[:, 0]
    assert trainer.step(x, labels) == pytest.approx(losses.mean(), rel=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape(a, rows) c = Reshape(r, whole) d = Softmax(c) y = Reshape(d, rows)",
        "c = Concat<axis=0>(a, x) y = Reshape(c, rows)",
        "c = Softmax<axis=-3>(a) y = Reshape(c, rows)",
    ],
)
def test_a_fixed_batch_stays_where_a_larger_one_would_compute_something_else(body):
    text = f"(float[1, 2, 4] x) => (float[R, 4] y) {{ a = MatMul(x, w) {body} }}"
    model = parse(text, rows=np.array([-1, 4]), whole=np.array([1, 2, -1]), w=np.eye(4, dtype="f"))
    trainer, feeds = Trainer(model, loss="mse"), {"x": normal(1, 2, 4)}
    assert trainer.inputs[0].shape == (1, 2, 4)
    np.testing.assert_allclose(trainer.evaluate(feeds)[0], run_stock(model, feeds)[0], rtol=1e-5)


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(("size", "windows"), [(4, 3), (5, 3), (6, 4)])
def test_a_mean_counts_the_windows_that_a_pool_really_has(opset, size, windows):
    text = f"""(float[N, 1, {size}] x) => (float[N, 1, 1] y) {{
        p = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)
        c = Conv(p, w) y = GlobalAveragePool(c)
    }}"""
    model = parse(text, opset, w=np.ones((1, 1, 1), np.float32))
    feeds = {"x": np.ones((1, 1, size), np.float32), "y_grad": np.float32([[[windows]]])}
    _, dx = ortgrad.InferenceSession(ortgrad.gradient(model, ["x"])).run(None, feeds)
    assert np.count_nonzero(dx == 1) == dx.sum() == windows
    trainer = Trainer(model, loss="mse", optimizer=SGD(0.25))
    trainer.step(feeds["x"], np.zeros((1, 1, 1)))
    assert trainer.weights()["w"].item() == pytest.approx(0.5)


def test_a_cast_to_no_type_is_refused():
    model = parse("(float[N, 2] x) => (float[N, 2] y) { a = Mul(x, w) y = Cast(a) }", w=normal(2))
    model.graph.node[1].attribute.append(onnx.helper.make_attribute("to", "float"))
    with pytest.raises(InputError, match="Cast"):
        Trainer(model, loss="mse")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("pool", ["AveragePool", "MaxPool"])
def test_a_pool_between_narrow_layers_and_a_float32_head_trains(pool, precision):
    """All numbers are small multiples of a power of two, so no type rounds them."""
    body = f"a = Conv(x, w) p = {pool}<kernel_shape=[2, 2]>(a) y = Flatten(p)"
    w = np.ones((1, 1, 1, 1), np.float32)
    model = parse(f"(float[N, 1, 2, 2] x) => (float[N, 1] y) {{ {body} }}", w=w)
    x = np.float32([[[[1, 2], [1, 4]]]]) / 16
    trainer = Trainer(model, loss="l1", optimizer=SGD(1), precision=precision)
    for _ in range(2 if precision == "fp16" else 1):  # The first loss scale overflows fp16.
        with warnings.catch_warnings(action="ignore", category=TrainingWarning):
            trainer.step(x, np.zeros((1, 1), np.float32))
    assert trainer.weights()["w"].item() == 1 - (x.max() if pool == "MaxPool" else x.mean())


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose"])
def test_a_model_with_an_integer_input_trains_in_bf16(layer):
    body = f"f = Cast<to=1>(x) a = {layer}(f, w) y = Relu(a)"
    w = np.ones((1, 1, 1, 1), np.float32)
    model = parse(f"(uint8[N, 1, 2, 2] x) => (float[N, 1, 2, 2] y) {{ {body} }}", w=w)
    x = np.uint8([[[[1, 2], [1, 4]]]])
    trainer = Trainer(model, loss="l1", optimizer=SGD(1), precision="bf16")
    trainer.step(x, np.zeros(x.shape, np.float32))
    assert trainer.weights()["w"].item() == 1 - x.mean()
