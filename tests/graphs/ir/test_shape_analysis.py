"""Shape analysis proves what is true, and nothing else. Stock ORT says what is true."""

import itertools
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgrad
from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.runtime.runner import Runner
from ortgrad.opset.core.sizes import Size, depends_on, exact_quotient
from support.data import floats, ints, normal, sizes
from support.gradients import check_gradient
from support.models import EXPORTED, bare_session, load_exported, parse, run_stock
from support.optimized import assert_unchanged, work

pytestmark = pytest.mark.host_only

CONSTANTS = {
    "w1": ints((2, 2, 1, 1)),
    "w2": ints((2, 2, 2, 2)),
    "w3": ints((2, 2, 3, 3)),
    "zero": sizes(0),
    "one": sizes(1),
    "two": sizes(2),
    "three": sizes(3),
    "back": sizes(-1),
    "end": sizes(2**63 - 1),
    "start": sizes(-(2**63)),
    "twice": floats(1, 1, 2, 2),
    "border": sizes(0, 0, 1, 1, 0, 0, 1, 1),
}
PICK = "s = Shape(x) n = Gather(s, zero) h = Gather(s, two) w = Gather(s, three)"


def graph(body, x="N, 2, H, W", outputs="a, b", opset=21):
    return parse(f"(float[{x}] x) => ({outputs}) {{ {body} }}", opset, **CONSTANTS)


def output_shapes(model):
    model = ir.from_proto(model)
    return list(map(ShapeAnalysis(model).shape, model.graph.outputs))


def test_sizes_that_compare_equal_are_equal_for_all_numbers():
    """Random expressions are computed on symbols and on numbers side by side."""
    rng, points = random.Random(0), np.array(list(itertools.product(range(25), repeat=2)), object)
    pool = [(Size.of_input(), points[:, 0]), (Size.of_input(), points[:, 1])]
    seen, matches = {}, 0
    for _ in range(3000):
        (a, at_a), (b, at_b), k = rng.choice(pool[:60]), rng.choice(pool[:9]), rng.randint(1, 4)
        size, values = rng.choice(
            [
                (a + b, at_a + at_b),
                (a - b, at_a - at_b),
                (a * b, at_a * at_b),
                (a - k, at_a - k),
                (a * k, at_a * k),
                ((a + 1) // k, (at_a + 1) // k),
                (a // k, at_a // k),
            ]
        )
        if isinstance(size, int):
            assert (values == size).all()
        elif size in seen:
            matches += 1
            assert (values == seen[size]).all()
        else:
            seen[size] = values
            pool.append((size, values))
    assert matches > 500


def test_the_normal_form():
    n, h = Size.of_input(), Size.of_input()
    assert (h + 1) // 2 == (h - 1) // 2 + 1 != h // 2
    assert ((h + 1) // 2 + 1) // 2 == (h + 3) // 4
    assert (6 * h + 4) // 4 == (3 * h) // 2 + 1
    assert exact_quotient(n * (h + 1) * 12, (h + 1) * 4) == 3 * n
    assert exact_quotient(n * h + 1, h) is None
    assert depends_on(n * h // 3, n) and not depends_on((n + h) - n, n)


@pytest.mark.parametrize(
    ("body", "equal"),
    [
        ("a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w3) b = Conv<strides=[2,2]>(x, w1)", True),
        ("a = Conv<strides=[2,2]>(x, w2) b = Conv<strides=[2,2]>(x, w1)", False),
        (
            "a = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x) "
            'b = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, w3)',
            True,
        ),
        (
            "a = AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x) "
            "b = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w2)",
            True,
        ),
        ("a = Resize(x, , twice) b = ConvTranspose<strides=[2,2]>(x, w2)", True),
        ("p = Conv<strides=[2,2]>(x, w2) a = Resize(p, , twice) b = Relu(x)", False),
        ("p = Pad(x, border) a = Conv(p, w3) b = Relu(x)", True),
        (
            "p = Slice(x, zero, one, two) q = Slice(x, one, end, two) "
            "a = Concat<axis=2>(q, p) b = Slice(x, back, start, three, back)",
            True,
        ),
        ("a = Slice(x, zero, end, two, two) b = Slice(x, one, end, two, two)", False),
        ("p, q = Split<axis=3, num_outputs=2>(x) a = Concat<axis=3>(q, p) b = Relu(x)", True),
        ("a, b = Split<axis=3, num_outputs=2>(x)", False),
        (
            f"{PICK} m = Mul(n, two) t = Concat<axis=0>(m, back, w) r = Reshape(x, t) "
            "u = Concat<axis=0>(n, back, h, w) a = Reshape(r, u) b = Relu(x)",
            True,
        ),
        (
            f"{PICK} t = Concat<axis=0>(n, back, h, w) e = Equal(t, back) u = Where(e, two, t) "
            "a = Expand(one, u) b = Relu(x)",
            True,
        ),
        (
            "q = SplitToSequence<axis=1>(x) i = Squeeze(zero) a = SequenceAt(q, i) "
            "b = ReduceMax(x, one)",
            True,
        ),
    ],
)
def test_what_is_proved_holds_in_every_run(body, equal):
    a, b = output_shapes(graph(body))
    assert (a == b) == equal and a is not None
    session, same = bare_session(graph(body)), []
    for height, width in ((4, 4), (5, 6), (6, 7), (7, 5)):
        found = [y.shape for y in session.run(None, {"x": ints((3, 2, height, width))})]
        assert output_shapes(graph(body, f"3, 2, {height}, {width}")) == found
        same.append(found[0] == found[1])
    assert all(same) == equal


@pytest.mark.parametrize("name", ["N", "?", "-1"])
def test_a_shared_name_proves_nothing(name):
    model = parse("(float[N, 2] x, float[N, 2] z) => (float[N, 2] y) { y = Mul(x, z) }")
    for value in (*model.graph.input, *model.graph.output):
        dim = value.type.tensor_type.shape.dim[0]
        setattr(dim, *(("dim_value", -1) if name == "-1" else ("dim_param", name)))
    x, z, dy = ints((3, 2)), ints((1, 2)), ints((3, 2)) + 1
    session = ortgrad.InferenceSession(ortgrad.gradient(model, ["x", "z"]))
    _, dx, dz = session.run(None, {"x": x, "z": z, "y_grad": dy})
    assert dx.tolist() == (dy * z).tolist() and dz.tolist() == [(dy * x).sum(0).tolist()]


def test_a_converted_file_has_shapes_and_the_users_names():
    body = "c = Conv<strides=[2,2]>(x, w1) r = Relu(c) a = Conv(r, w1)"
    model = graph(body, outputs="float[N, 2, rows, columns] a")
    converted = ortgrad.convert(model)
    assert converted.graph.input == model.graph.input
    assert converted.graph.output == model.graph.output
    c, r = (list(node.outputs[0].shape) for node in list(ir.from_proto(converted).graph)[:2])
    assert c == r and c[:2] == ["N", 2] and len({*map(str, c[2:]), "H", "W", "None"}) == 5


@pytest.mark.parametrize(
    "other",
    [
        "p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        "p = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)",
    ],
)
def test_what_fuses_with_static_sizes_fuses_with_dynamic_ones(other):
    body = f"{other} c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w3) s = Add(p, c) a = Relu(s)"
    feeds = [{"x": ints(shape)} for shape in ((2, 2, 6, 7), (1, 2, 1, 4))]
    dynamic = assert_unchanged(graph(body, outputs="a"), *feeds)
    static = assert_unchanged(graph(body, "2, 2, 6, 7", "a"), feeds[0])
    assert work(dynamic) == work(static) and not {"Pointwise", "Add", "Relu"} & {*work(dynamic)}


def test_a_unets_step_fuses_as_well_with_dynamic_sizes(monkeypatch):
    steps, start = [], Runner.__init__
    monkeypatch.setattr(
        Runner,
        "__init__",
        lambda self, model, *rest: steps.append(model) or start(self, model, *rest),
    )
    model = load_exported("unet.legacy.train.f32.onnx")
    ortgrad.Trainer(model, threads=1)
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "HW", strict=True):
        dim.dim_param = name
    ortgrad.Trainer(model, threads=1)
    static, dynamic = (sorted(n.op_type for n in step.graph if n.domain) for step in steps)
    assert dynamic == static and "Add" not in work(steps[0])


def test_a_pool_may_overhang_an_axis_that_is_shorter_than_its_window():
    body = """c = Conv(x, w1) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        d = Conv<pads=[1,1,1,1]>(p, w1) a = Conv(d, w1)"""
    model, x = graph(body, outputs="float[N, 2, A, B] a"), ints((1, 2, 1, 4))
    (y,) = run_stock(model, {"x": x})
    assert y.shape == (1, 2, 3, 4) and ortgrad.Trainer(model, loss="mse").step(x, y + 1) == 1


def test_pytorchs_encoder_layer_differentiates():
    model = onnx.load(EXPORTED / "transformers/encoder.legacy.eval.onnx")
    check_gradient(model, {"x": normal((3, 7, 32))}, together=True)


def test_the_factors_of_computed_scales_are_not_trained():
    """At opset 10, a Resize rounds down on an axis that grows, and up on one that shrinks."""
    body = """c = Conv(x, w1) s = Shape(c) f = Cast<to=1>(s) m = Mul(f, factors) k = Div(m, f)
        a = Resize(c, k)"""
    model, x = graph(body, outputs="float[N, 2, A, B] a", opset=10), ints((2, 2, 8, 4))
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(1, 1, 0.75, 1.5), "factors"))
    trainer, (y,) = ortgrad.Trainer(model, loss="mse"), run_stock(model, {"x": x})
    assert trainer.trained == ("w1",) and np.array_equal(trainer.evaluate(x)[0], y)
    assert trainer.step(x, y + 2) == 4


@pytest.mark.parametrize("style", ["IR version 3", "saved by ORT", "fp16 batch norm"])
def test_files_of_unusual_make_train(style):
    dtype, name = (np.float16, "float16") if "fp16" in style else (np.float32, "float")
    text = f"""({name}[N, 2, 4] x) => ({name}[N, 2, 4] y) {{
        y = BatchNormalization<epsilon=0.0>(x, one, zero, zero, one) }}"""
    model = parse(text, 9, one=np.ones(2, dtype), zero=np.zeros(2, dtype))
    if style == "IR version 3":
        model.ir_version, declare = 3, onnx.helper.make_tensor_value_info
        model.graph.input.extend(declare(t.name, 1, t.dims) for t in model.graph.initializer)
    elif style == "saved by ORT":
        model.opset_import.append(onnx.helper.make_opsetid("ai.ortgrad", 1000))
    trainer = ortgrad.Trainer(model, loss="mse", batch_norm="frozen", optimizer=ortgrad.SGD(0.5))
    x = np.zeros((4, 2, 4), dtype)
    assert trainer.step(x, x + 2**-4) == 2**-8
    assert trainer.weights()["zero"].tolist() == [2**-5] * 2
