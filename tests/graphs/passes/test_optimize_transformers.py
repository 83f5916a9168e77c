"""What transformers and ConvNeXt are made of, forward and backward."""

import re

import numpy as np
import onnx
import pytest

import ortgrad
from support.data import floats, ints, normal, sizes
from support.models import parse
from support.optimized import assert_close, assert_unchanged, counts, optimized, run, work

pytestmark = pytest.mark.host_only

FEEDS = {"x": normal((2, 17, 16))}


def block(batch=2, between="Softmax"):
    graph = f"""(float[{batch}, 17, 16] x) => (float[{batch}, 17, 16] y) {{
        image = Transpose<perm=[0, 2, 1]>(x)
        mixed = Conv(image, stem)
        tokens = Transpose<perm=[0, 2, 1]>(mixed)
        normed = LayerNormalization<epsilon=1e-6>(tokens, gain, shift)
        raw = MatMul(normed, w)
        qkv = Add(bias, raw)
        cut = Reshape(qkv, heads)
        parts = Transpose<perm=[2, 0, 3, 1, 4]>(cut)
        a, b, c = Split<axis=0, num_outputs=3>(parts)
        q = Squeeze(a, zero)
        k = Squeeze(b, zero)
        v = Squeeze(c, zero)
        turned = Transpose<perm=[0, 1, 3, 2]>(k)
        queries = Mul(scale, q)
        products = MatMul(queries, turned)
        scores = Div(products, divisor)
        weights = {between}(scores)
        mean = MatMul(weights, v)
        back = Transpose<perm=[0, 2, 1, 3]>(mean)
        joined = Reshape(back, flat)
        projected = MatMul(joined, out)
        y = Add(tokens, projected)
    }}"""
    shapes = {"stem": (16, 16, 1), "w": (16, 48), "out": (16, 16), "bias": (48,), "gain": (16,)}
    weights = {name: normal(shape) / 4 for name, shape in shapes.items()}
    return parse(
        graph,
        **weights,
        zero=sizes(0),
        shift=normal((16,), seed=1),
        heads=sizes(-1, 17, 3, 2, 8),
        flat=sizes(-1, 17, 16),
        scale=floats(0.7),
        divisor=floats(1.3),
    )


@pytest.mark.parametrize(
    ("between", "attention"),
    [("Softmax", ["Attention"]), ("Tanh", ["BatchedMatMul", "Pointwise", "BatchedMatMul"])],
)
def test_attention_reads_its_heads_in_place(between, attention):
    after = assert_unchanged(block("n", between), FEEDS, tolerance=1e-5)
    assert work(after) == ["ConvFprop", "LayerNorm", "ConvFprop", *attention, "ConvFprop"]


def test_the_gradients_are_found_by_their_formulas():
    both = ortgrad.gradient(block(), ["x", "gain", "shift", "w"])
    feeds = FEEDS | {"y_grad": normal((2, 17, 16), seed=1)}
    found = counts(assert_unchanged(both, feeds, tolerance=1e-5, training=True))
    assert (found["LayerNormGrad"], found["FusedAttentionGrad"]) == (1, 1)
    assert found["Reduce"] + found["Pointwise"] + found["MatMul"] == 0


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_block_and_its_gradient_validate(precision):
    both = ortgrad.gradient(block(), ["x", "gain", "shift"])
    report = ortgrad.validate(both, FEEDS | {"y_grad": FEEDS["x"]}, precision=precision)
    assert report.ok and {node.verdict for node in report.nodes} == {"pass"}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_narrow_block_has_no_cast_inside(precision):
    after = assert_unchanged(block("n"), FEEDS, tolerance=2**-6, precision=precision)
    layers = [node for node in after.graph if "Conv" in node.op_type or "Att" in node.op_type]
    assert {node.outputs[0].dtype.itemsize for node in layers} == {2}
    assert work(after)[1:-1] == ["ConvFprop", "LayerNorm", "ConvFprop", "Attention", "ConvFprop"]


@pytest.mark.slow
def test_a_narrow_step_is_narrow_on_the_way_back_too(monkeypatch, tmp_path):
    monkeypatch.setenv("ORTGRAD_DUMP_PASSES", str(tmp_path))
    changes = []
    for precision in (None, "bf16"):
        trainer = ortgrad.Trainer(
            block("n"), loss="mse", optimizer=ortgrad.SGD(1.0), precision=precision, threads=1
        )
        before = trainer.weights()["w"].copy()
        trainer.step(FEEDS["x"], normal((2, 17, 16), seed=1))
        changes.append(trainer.weights()["w"] - before)
    assert_close(*changes, 2**-5)
    lines = max(tmp_path.glob("*/*.txt")).read_text().splitlines()
    layers = [line for line in lines if re.search(r"= \w*(Fprop|Dgrad|AttentionGrad)<", line)]
    assert len(layers) == 6 and all(": bf16[" in line for line in layers)


@pytest.mark.parametrize(("depth", "narrow"), [(3, False), (8, True)])
def test_a_product_of_few_terms_stays_in_float32(depth, narrow):
    graph = f"(float[n, 5, {depth}] x) => (y) {{ a = MatMul(x, w) y = Neg(a) }}"
    model, x = parse(graph, w=np.eye(depth, dtype="f")), np.full((1, 5, depth), 1.001, "f")
    (y,) = ortgrad.InferenceSession(model, precision="bf16").run(None, {"x": x})
    np.testing.assert_array_equal(y, -np.ones_like(x) if narrow else -x)


def encoder(opset, norm):
    """A layer of BERT, without any convolution and with two dynamic sizes."""
    graph = f"""(float[n, t, 16] x) => (float[n, t, 16] y) {{
        raw = MatMul(x, w) biased = Add(bias, raw) turned = Transpose<perm=[0, 2, 1]>(x)
        scores = MatMul(biased, turned) weights = Softmax<axis=2>(scores) mean = MatMul(weights, x)
        projected = MatMul(mean, w) sum = Add(projected, x) {norm}
    }}"""
    numbers = {name: np.array(value, "f") for name, value in (("two", 2), ("tiny", 1e-5))}
    return parse(graph, opset, w=normal((16, 16)) / 4, bias=normal((16,)), **numbers)


SPELLED_NORM = """
    centre = ReduceMean<axes=[-1]>(sum) d = Sub(sum, centre) squares = Pow(d, two)
    variance = ReduceMean<axes=[-1]>(squares) floor = Add(variance, tiny) std = Sqrt(floor)
    n = Div(d, std) scaled = Mul(n, bias) y = Add(scaled, bias)
"""


def test_an_old_encoder_of_any_length_runs_on_our_kernels():
    feeds = [{"x": normal((2, tokens, 16))} for tokens in (1, 19)]
    after = assert_unchanged(encoder(11, SPELLED_NORM), *feeds, tolerance=1e-5)
    assert work(after) == ["ConvFprop", "Attention", "ConvFprop", "LayerNorm"]
    assert run(after, {"x": normal((2, 0, 16))})[0].shape == (2, 0, 16)
    assert ortgrad.validate(encoder(11, SPELLED_NORM), feeds[1]).ok


@pytest.mark.parametrize(
    ("old", "new"), [("d, two", "d, tiny"), ("Div(d,", "Div(sum,"), ("[-1]>(sq", "[1]>(sq")]
)
def test_only_the_formula_of_a_layer_norm_becomes_one(old, new):
    model = encoder(11, SPELLED_NORM.replace(old, new))
    assert counts(optimized(model))["LayerNorm"] == 0


def test_a_convolution_between_tokens_needs_no_transpose():
    graph = """(float[n, 20, 8] x) => (float[n, 20, 8] y) {
        first = Transpose<perm=[0, 2, 1]>(x) image = Reshape(first, cut)
        near = Conv<group=8, pads=[1, 1, 1, 1]>(image, w) line = Reshape(near, flat)
        tokens = Transpose<perm=[0, 2, 1]>(line) sum = Add(tokens, x) y = Gelu(sum)
    }"""
    model = parse(graph, w=normal((8, 1, 3, 3)), cut=sizes(-1, 8, 4, 5), flat=sizes(-1, 8, 20))
    feeds = {"x": normal((2, 20, 8))}
    assert work(assert_unchanged(model, feeds, tolerance=1e-5)) == ["ConvFprop"]
    assert ortgrad.validate(model, feeds).ok


@pytest.mark.parametrize("shape", [(2, 8, 8), (2, 8, 11), (2, 8, 8, 8), (1, 8, 9, 9, 9)])
def test_a_product_between_convolutions_keeps_its_axes(shape):
    """Where all sizes are equal, a product along the wrong axes would raise no error."""
    rank = len(shape)
    graph = f"""(float{list(shape)} x) => (y) {{
        a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) d = Conv(c, w)
        product = MatMul({"square" if rank == 3 else "c"}, d)
        e = Conv(product, w) f = Conv(e, w) y = Conv(f, w)
    }}"""
    w, x = ints((8, 8, *[1] * (rank - 2))), ints(shape, seed=1)
    model = parse(graph, w=w, square=ints((1, 8, 8), seed=2))
    assert counts(assert_unchanged(model, {"x": x}, tolerance=1e-5))["BatchedMatMul"] == 1


def test_a_bias_gradient_joins_the_weight_gradient():
    graph = """(float[2, 5, 3] x, float[4, 3] w, float[4] b) => (float[2, 5, 4] y) {
        turned = Transpose(w) raw = MatMul(x, turned) y = Add(b, raw)
    }"""
    feeds = {"x": normal((2, 5, 3)), "w": normal((4, 3)), "b": normal((4,))}
    both = ortgrad.gradient(parse(graph), ["w", "b"])
    after = assert_unchanged(
        both, feeds | {"y_grad": normal((2, 5, 4))}, tolerance=1e-5, training=True
    )
    assert sorted(work(after)) == ["ConvFprop", "ConvWgrad"]


@pytest.mark.parametrize(("shape", "folds"), [((16,), True), ((), True), ((17, 1), False)])
def test_a_layer_scale_is_folded_so_that_the_residual_fuses(shape, folds):
    graph = """(float[n, 16, 17] x) => (float[n, 17, 16] y) {
        mixed = Conv(x, stem) tokens = Transpose<perm=[0, 2, 1]>(mixed)
        raw = MatMul(tokens, w) biased = Add(raw, bias) scaled = Mul(gain, biased)
        y = Add(scaled, tokens)
    }"""
    shapes = {"stem": (16, 16, 1), "w": (16, 16), "bias": (16,), "gain": shape}
    model = parse(graph, **{name: np.asarray(normal(each)) for name, each in shapes.items()})
    feeds = {"x": normal((2, 16, 17))}
    assert counts(assert_unchanged(model, feeds, tolerance=1e-5))["Pointwise"] == (not folds)
    assert ortgrad.validate(model, feeds).ok


@pytest.mark.parametrize(
    ("axis", "second", "fused"), [(-1, "y", 1), (1, "y", 1), (0, "y", 0), (1, "d", 0)]
)
def test_only_the_formula_of_a_softmax_gradient_becomes_one(axis, second, fused):
    graph = f"""(float[16, 16] d, float[16, 16] y) => (float[16, 16] z) {{
        terms = Mul(d, {second})
        dot = ReduceSum(terms, axes)
        rest = Sub(d, dot)
        z = Mul(rest, y)
    }}"""
    feeds = {"d": normal((16, 16)), "y": normal((16, 16), seed=1)}
    after = assert_unchanged(parse(graph, axes=sizes(axis)), feeds, tolerance=1e-5, training=True)
    assert counts(after)["RowSoftmaxGrad"] == fused


def test_a_convnext_block_has_transposes_only_at_its_ends():
    graph = """(float[n, 16, 5, 5] x) => (float[n, 16, 5, 5] y) {
        near = Conv<group=16, pads=[1, 1, 1, 1]>(x, depthwise)
        last = Transpose<perm=[0, 2, 3, 1]>(near)
        normed = LayerNormalization(last, gain)
        first = Transpose<perm=[0, 3, 1, 2]>(normed)
        y = Conv(first, w)
    }"""
    shapes = {"depthwise": (16, 1, 3, 3), "gain": (16,), "w": (16, 16, 1, 1)}
    model = parse(graph, **{name: normal(shape) for name, shape in shapes.items()})
    after = assert_unchanged(model, {"x": normal((2, 16, 5, 5))}, tolerance=1e-5)
    assert work(after) == ["Transpose", "ConvFprop", "LayerNorm", "ConvFprop", "Transpose"]


@pytest.mark.parametrize(("step", "pad", "left"), [(1, 0, []), (-1, 1, ["Slice", "Pad"])])
def test_only_a_pad_or_a_slice_that_changes_nothing_is_removed(step, pad, left):
    graph = """(float[n, 4] x) => (float[n, 4] y) {
        cut = Slice(x, start, end, axis, step)
        y = Pad(cut, pads)
    }"""
    lists = {"start": -9 * step, "end": 9 * step, "axis": 1, "step": step}
    model = parse(graph, pads=sizes(0, pad, 0, -pad), **{k: sizes(v) for k, v in lists.items()})
    assert work(assert_unchanged(model, {"x": normal((2, 4))}, training=True)) == left


def test_the_gradient_of_a_transposed_weight_needs_no_transpose():
    graph = """(float[n, 5, 3] x, float[4, 3] w) => (float[n, 5, 4] y) {
        turned = Transpose(w)
        y = MatMul(x, turned)
    }"""
    feeds = {"x": normal((2, 5, 3)), "w": normal((4, 3)), "y_grad": normal((2, 5, 4))}
    both = ortgrad.gradient(parse(graph), ["x", "w"])
    after = assert_unchanged(both, feeds, tolerance=1e-5, training=True)
    assert sorted(work(after)) == ["ConvDgrad", "ConvFprop", "ConvWgrad"]


@pytest.mark.parametrize(("ratio", "draws"), [(0, False), (0.5, True)])
def test_a_dropout_that_drops_nothing_draws_nothing(ratio, draws, monkeypatch, tmp_path):
    graph = """(float[n, 3] x) => (float[n, 2] y) {
        h = MatMul(x, w)
        y = Dropout(h, ratio, training)
    }"""
    model = parse(graph, w=normal((3, 2)), ratio=np.array(ratio, "f"), training=np.array(True))
    monkeypatch.setenv("ORTGRAD_DUMP_PASSES", str(tmp_path))
    trainer = ortgrad.Trainer(model, loss="mse", threads=1)
    trainer.step(normal((4, 3)), normal((4, 2)))
    assert any("Noise" in path.read_text() for path in tmp_path.rglob("*input.txt")) == draws
    trainer.export_training_graph(tmp_path / "step.onnx")
    assert "train/dropout_key" in [
        each.name for each in onnx.load(tmp_path / "step.onnx").graph.input
    ]


def chain(first_shape, *steps):
    """A model of Transposes, given as tuples, and of Reshapes, given as lists."""
    lines, shapes = [], {}
    for i, step in enumerate(steps):
        if isinstance(step, tuple):
            lines.append(f"v{i + 1} = Transpose<perm={list(step)}>(v{i})")
        else:
            lines.append(f"v{i + 1} = Reshape(v{i}, s{i})")
            shapes[f"s{i}"] = sizes(*step)
    signature = f"(float[n, {str(first_shape)[1:-1]}] v0) => (float[] v{len(steps)})"
    model = parse(f"{signature} {{ {' '.join(lines)} }}", **shapes)
    return assert_unchanged(model, {"v0": normal((3, *first_shape))}, training=True)


def test_cutting_an_image_into_patches_takes_one_transpose():
    steps = (0, 3, 1, 2), [-1, 2, 3, 2], (0, 2, 1, 3), [-1, 8, 6, 4], (0, 3, 2, 1)
    assert work(chain([4, 6, 8], *steps)) == ["Transpose"]
    assert work(chain([4, 6, 8], (0, 3, 1, 2), [-1, 8, 24], (0, 2, 1))) == []


def test_transposes_stay_around_a_reshape_whose_axes_do_not_nest():
    steps = (0, 2, 1, 3), [-1, 4, 6, 8], (0, 2, 1, 3)
    assert work(chain([4, 6, 8], *steps)) == ["Transpose"] * 2


def test_random_chains_move_the_same_elements():
    random = np.random.default_rng(0)
    for _ in range(25):
        shape, steps = [4, 6, 8], []
        for _ in range(3):
            order = [*random.permutation(len(shape) - 1).tolist(), len(shape) - 1]
            steps.append((0, *(axis + 1 for axis in order)))
            factors = random.permutation([2, 2, 2, 3, 1]).tolist()
            shape = [factors[0] * factors[1], factors[2], factors[3] * factors[4], 8]
            steps.append([-1, *shape])
        chain([4, 6, 8], *steps)


def test_an_encoder_whose_weights_are_all_rounded_runs_on_our_kernels():
    model, feeds = encoder(14, SPELLED_NORM), {"x": normal((2, 19, 16))}
    after = assert_unchanged(model, feeds, tolerance=2**-7, precision="fp16")
    assert {"ConvFprop", "Attention"} <= set(work(after))
