"""A fixed batch is lifted wherever the examples do not mix, and nowhere else."""

import numpy as np
import onnx
import pytest

from ortgrad import Trainer
from support.data import normal, sizes
from support.models import EXPORTED, parse, run_stock
from support.optimized import assert_close

pytestmark = pytest.mark.host_only

# Both sides round sums of up to some hundred float32 terms, in different orders.
ROUNDING = 2**-16


def model_with(body, batch):
    """`a` holds 3 tokens of 4 features for each example."""
    lists = {
        "zero": [0],
        "one": [1],
        "back": [-1],
        "start": [-99],
        "shift": [1, 0, 0, -1, 0, 0],
        "tokens": [batch, 1, 4],
        "heads": [3, batch * 2, 2],
        "rows": [3 * batch, 4],
        "apart": [3, batch, 4],
        "flat": [batch, -1],
        "larger": [batch, 6, 4],
        "whole": [batch, 3, 4],
    }
    constants = {name: sizes(*items) for name, items in lists.items()}
    constants |= {"first": np.int64(0), "order": np.arange(batch)[::-1].copy()}
    constants |= {"four": np.int64(4), "levels": np.float32([0, 1]), "step": np.float32(0.1)}
    weights = {"w": normal((4, 4)), "token": normal((1, 1, 4)), "own": normal((batch, 3, 4))}
    weights |= {"row": normal((1, 4)), "own_rows": normal((batch, 4))}
    text = f"(float[{batch}, 3, 4] x) => (y) {{ a = MatMul(x, w) {body} }}"
    return parse(text, **constants, **weights)


def assert_lifted(model, batch, freeze=()):
    trainer = Trainer(model, loss="mse", threads=1, freeze=freeze)
    (given,) = trainer.inputs
    assert given.shape[0] == "batch"
    x = normal((3 * batch, *given.shape[1:]))
    expected = np.concatenate([run_stock(model, {"x": part})[0] for part in np.split(x, 3)])
    assert_close(trainer.evaluate(x)[0], expected, ROUNDING)
    return trainer, x, expected


def assert_stays(model, freeze=()):
    x = normal((2, 3, 4))
    trainer = Trainer(model, loss="mse", threads=1, freeze=freeze)
    assert trainer.inputs[0].shape == (2, 3, 4)
    assert_close(trainer.evaluate(x)[0], run_stock(model, {"x": x})[0], ROUNDING)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "body",
    [
        "t = Expand(token, tokens) j = Concat<axis=1>(t, a) y = Softmax<axis=1>(j)",
        """t = Transpose<perm=[1,0,2]>(a) h = Reshape(t, heads) q = Transpose<perm=[1,0,2]>(h)
        k = Transpose<perm=[1,2,0]>(h) s = MatMul(q, k) p = Softmax(s) v = MatMul(p, q)
        u = Transpose<perm=[1,0,2]>(v) r = Reshape(u, rows) g = Gemm(r, w) o = Reshape(g, apart)
        y = Transpose<perm=[1,0,2]>(o)""",
        "c = CumSum(a, one) y = Reshape(c, flat)",
        "r = Resize(a, , , larger) y = Gather<axis=1>(r, first)",
        'e = Einsum<equation="bij,bkj->bik">(x, x) p = Softmax(e) y = MatMul(p, a)',
        "s = Sinh(x) t = Shrink(s) y = Mul(t, a)",
        "v, k = TopK(x, one) y = GatherElements<axis=2>(a, k)",
        "k = ArgMax<axis=2, keepdims=0>(x) h = OneHot(k, four, levels) y = Mul(h, a)",
        "q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) y = Mul(d, a)",
    ],
    ids=["class token", "attention", "flatten", "resize", "einsum", "sinh", "top", "hot", "qdq"],
)
def test_it_is_lifted(body, batch):
    trainer, x, y = assert_lifted(model_with(body, batch), batch)
    assert trainer.step(x, y + 1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "freeze"), [("vit.dynamo.batch1-cubic", "pos"), ("encoder.legacy.batch1", ())]
)
def test_it_is_lifted_from_real_exports(name, freeze):
    assert_lifted(onnx.load(EXPORTED / f"transformers/{name}.onnx"), 1, freeze)


def test_it_is_lifted_with_a_new_head():
    path = EXPORTED / "transformers/vit.dynamo.batch1-cubic.onnx"
    trainer = Trainer(path, classes=5, freeze="pos", threads=1)
    x = normal((4, *trainer.inputs[0].shape[1:]))
    losses = [trainer.step(x, [0, 4, 2, 1]) for _ in range(3)]
    assert trainer.evaluate(x)[0].shape == (4, 5) and losses[2] < losses[0]


@pytest.mark.parametrize(
    "body",
    [
        "y = CumSum(a, first)",
        "y = Slice(a, back, start, zero, back)",
        "y = Pad(a, shift)",
        "y = Gather(a, order)",
        "y = Add(a, own)",
        "y = LayerNormalization<axis=0>(a, own)",
        "t = Transpose<perm=[1,2,0]>(a) s = Softmax(t) y = Transpose<perm=[2,0,1]>(s)",
        "s = Shape(x) n = Gather(s, zero) f = Cast<to=1>(n) y = Div(a, f)",
        "s = Shape(x) n = Gather(s, zero) f = Cast<to=1>(n) r = Sqrt(f) y = Div(a, r)",
        "s = Shape(x) n = Gather(s, zero) y = Gather<axis=1>(a, n)",
        "f = Reshape(a, flat) g = Gemm<transB=1>(f, f) y = MatMul(g, f)",
        "t = Reshape(a, apart) y = ReduceSum<keepdims=0>(t, zero)",
        "k = ArgMax<axis=2>(x) g = GatherElements<axis=2>(own, k) y = Add(g, a)",
        """k = ArgMax<axis=2>(x) t = Transpose<perm=[2,1,0]>(a) g = GatherElements(t, k)
        y = Add(g, a)""",
    ],
)
def test_it_stays_where_examples_mix(body):
    assert_stays(model_with(body, 2))


LAYERS = [
    "y = Gemm(f, w, {})",
    "y = PRelu(f, {})",
    "y = LayerNormalization(f, {})",
    "y = LayerNormalization(f, row, {})",
]


@pytest.mark.parametrize("layer", LAYERS)
def test_it_is_lifted_past_an_operand_that_all_examples_share(layer):
    assert_lifted(model_with("f = Gather<axis=1>(a, first) " + layer.format("row"), 2), 2)


@pytest.mark.parametrize(
    "layer",
    [
        *(layer.format("own_rows") for layer in LAYERS),
        "t = Transpose(f) c = Transpose(own_rows) g = Gemm(w, t, c) y = Transpose(g)",
    ],
)
def test_it_stays_where_an_operand_has_a_row_for_each_example(layer):
    assert_stays(model_with("f = Gather<axis=1>(a, first) " + layer, 2))


@pytest.mark.parametrize("equation", ["bij,bkj->bik", "...ij,...kj->...ik"])
def test_an_einsum_is_lifted_only_if_its_constant_serves_all_examples(equation):
    body = f'e = Einsum<equation="{equation}">(x, token) y = Mul(e, a)'
    assert_lifted(model_with(body, 2), 2, freeze="token")
    body = f'e = Einsum<equation="{equation}">(x, own) y = MatMul(e, a)'
    assert_stays(model_with(body, 2), freeze="own")


def recurrent(batch, ports, before="", **constants):
    """A bidirectional GRU over the 3 tokens, as PyTorch exports it with `batch_first`."""
    text = f"""(float[{batch}, 3, 4] x) => (y) {{
        t = Transpose<perm = [1, 0, 2]>(x)
        {before}
        "", last = GRU<hidden_size = 2, direction = "bidirectional">(t, w, r, b, {ports})
        y = Transpose<perm = [1, 0, 2]>(last)
    }}"""
    return parse(text, w=normal((2, 6, 4)), r=normal((2, 6, 2)), b=normal((2, 12)), **constants)


@pytest.mark.parametrize("state", [np.zeros((2, 2, 2), np.float32), normal((2, 1, 2))])
def test_a_recurrent_layer_starts_every_example_in_its_one_state(state):
    batch = state.shape[1]
    trainer, x, y = assert_lifted(recurrent(batch, ", h", h=state), batch)
    assert set(trainer.trained) == {"w", "r", "b"} | ({"h"} if state.any() else set())
    assert trainer.step(x, -y) > trainer.step(x, -y)


def test_the_zeros_of_a_traced_batch_serve_any():
    before = "n = Shape<end=1>(x) s = Concat<axis=0>(two, n, two) h = Expand(zeros, s)"
    zeros = np.zeros((2, 2, 2), np.float32)
    assert_lifted(recurrent(2, ", h", before, zeros=zeros, two=sizes(2)), 2)


def test_a_state_or_a_length_for_each_example_fixes_the_batch():
    assert_stays(recurrent(2, ", h", h=normal((2, 2, 2))))
    assert_stays(recurrent(2, "lengths", lengths=np.int32([3, 2])))


def branching(condition, other, batch):
    """No analysis can decide a condition that depends on a weight or on the data."""
    branches = f"""then_branch = yes () => (p) {{ p = Softmax(a) }},
        else_branch = no () => (q) {{ q = {other} }}"""
    body = f"s = ReduceSum<keepdims=0>({condition}) c = Less(s, step) y = If(c) <{branches}>"
    return model_with(body, batch)


def test_the_batch_is_followed_through_both_branches():
    assert_lifted(branching("w", "Reshape(a, whole)", 1), 1)
    assert_stays(branching("w", "Softmax<axis=0>(a)", 2))
    assert_stays(branching("a", "Neg(a)", 2))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "body", ["y = GatherND(a, pairs)", "r = Reshape(a, rows) y = Gather(r, places)"]
)
def test_it_is_lifted_past_a_gather_of_everything_in_order(body, batch):
    def gathering(step):
        model, places = model_with(body, batch), np.arange(3 * batch).reshape(batch, 3)[::step]
        for name, array in {"places": places, "pairs": np.stack(np.divmod(places, 3), -1)}.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model

    assert_lifted(gathering(1), batch)
    if batch > 1:
        assert_stays(gathering(-1))
