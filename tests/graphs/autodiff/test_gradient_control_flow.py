"""Gradients through If, Scan and Loop."""

import numpy as np
import onnx
import pytest

import ortgrad
from support.control_flow import BACKWARDS, appending, loop, narrowed, nested_if, scan, weights
from support.data import BF16, F32, normal
from support.gradients import check_gradient, run
from support.models import all_nodes, parse, run_stock

pytestmark = pytest.mark.host_only


def check(model, feeds, wrt, **options):
    """Also holds ORT's run of the gradient graph to the float64 one."""
    result, _, got, exact = check_gradient(model, feeds, wrt, **options)
    for name, array in exact.items():
        np.testing.assert_allclose(got[name], array, atol=1e-5 * np.abs(array).max(initial=0))
    return result


@pytest.mark.parametrize(("outer", "inner"), [(True, True), (True, False), (False, True)])
def test_nested_branches(outer, inner):
    check(*nested_if(outer, inner), ["x", "w"])


def test_initializers_of_branches_are_parameters():
    model, feeds = nested_if(False, False)
    gradient = ortgrad.gradient(model)
    got = run(gradient, feeds | {"y_grad": np.ones((2, 3), F32)})
    assert list(got) == ["y", "w_grad", "gain_grad", "gain_1_grad"]
    b = got["y"] - np.tanh(feeds["x"])
    np.testing.assert_allclose(got["gain_1_grad"], (b * (1 - b)).sum(0), rtol=1e-5)
    assert not got["gain_grad"].any() and not got["w_grad"].any()


@pytest.mark.parametrize("width", [1, 3])
def test_a_branch_that_would_be_invalid_is_not_run_backwards(width):
    """One branch fails on a wide input, and the other is NaN on the narrow one."""
    text = """(float[2, k] x) => (float[2] y) {
        size = Shape<start = 1>(x)
        thin = Equal(size, one)
        y = If(thin) <
            then_branch = yes () => (a) { a = Squeeze(x, one) },
            else_branch = no () => (b) { r = Sqrt(x)  b = ReduceSum<keepdims = 0>(r, one) }>
    }"""
    x = np.abs(normal((2, width))) * F32.type(-1 if width == 1 else 1)
    check(parse(text, one=np.array([1])), {"x": x}, ["x"])


def test_a_branch_that_shapes_decide_is_inlined():
    text = """(float[n, 3, 1] x) => (float[n, 3] y) {
        size = Shape<start = 2>(x)
        thin = Equal(size, one)
        s = If(thin) <
            then_branch = yes () => (a) { a = Squeeze(x, two) },
            else_branch = no () => (b) { b = Identity(x) }>
        y = MatMul(s, w)
    }"""
    model = parse(text, one=np.array([1]), two=np.array([2]), w=weights(3, 3))
    result = check(model, {"x": normal((2, 3, 1))}, ["x", "w"])
    assert "If" not in {node.op_type for node in all_nodes(result)}


def test_a_branch_that_a_weight_decides_stays():
    text = """(float[2] x) => (float[2] y) {
        on = Greater(gate, zero)
        y = If(on) <then_branch = yes () => (a) { a = Mul(x, gate) },
                    else_branch = no () => (b) { b = Neg(x) }>
    }"""
    model = parse(text, gate=np.ones(1, F32), zero=np.zeros(1, F32))
    assert "If" in {node.op_type for node in all_nodes(ortgrad.gradient(model, ["gate"]))}


def test_a_random_node_in_a_branch_is_refused():
    text = """(float[2] x, bool c) => (float[2] y) {
        [choice] y = If(c) <
            then_branch = yes () => (a) { [noise] r = RandomNormalLike(x)  a = Mul(x, r) },
            else_branch = no () => (b) { b = Neg(x) }>
    }"""
    with pytest.raises(ortgrad.InputError, match=r"If node 'choice'.*'noise'.*draw anew"):
        ortgrad.gradient(parse(text), ["x"])


@pytest.mark.parametrize("attributes", ["", BACKWARDS])
@pytest.mark.parametrize("wrt", [["h", "x", "u", "w"], ["u"]])
def test_scan(attributes, wrt):
    check(*scan(attributes=attributes), wrt)


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_loop(trips):
    check(*loop(trips), ["x", "w"])


@pytest.mark.parametrize("join", ["axis = 1, new_axis = 1", "axis = 0", "axis = -1"])
def test_a_list_that_a_loop_appends_to(join):
    check(*appending(3, join), None)


@pytest.mark.parametrize("width", ["5", "k"])
@pytest.mark.parametrize("position", ["last", "fed"])
@pytest.mark.parametrize(
    "split", ["keepdims = 0>(e)", "keepdims = 1>(e)", ">(e, two)", ">(e, parts)"]
)
def test_a_piece_of_a_split(split, position, width):
    text = f"""(float[2, {width}] x, int64 fed) => (y) {{
        e = Sin(x)
        pieces = SplitToSequence<axis = -1{", " * (split[0] != ">")}{split}
        y = SequenceAt(pieces, {position})
    }}"""
    model = parse(text, two=np.array(2), parts=np.array([1, 1, 3]), last=np.array(-1))
    check(model, {"x": normal((2, 5)), "fed": np.array(1)}, ["x"])


def test_a_list_that_is_built_outside_loops():
    text = """(float[2, 3] x) => (y) {
        a = Sin(x)
        b = Cos(x)
        first = SequenceConstruct(x, a)
        second = SequenceInsert(first, b, back)
        third = SequenceInsert(second, b)
        fourth = SequenceErase(third, zero)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(fourth)
    }"""
    check(parse(text, back=np.array(-1), zero=np.array(0)), {"x": normal((2, 3))}, ["x"])


def test_any_other_sequence_in_a_loop_is_refused():
    model, _ = appending(3, more=", zero")
    with pytest.raises(ortgrad.InputError, match=r"ConcatFromSequence node.*has no rule"):
        ortgrad.gradient(model, ["w"])


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("case", [nested_if(True, False), scan(3), loop(2)])
def test_the_backward_pass_validates(case, dtype):
    report = ortgrad.validate(*narrowed(*case, dtype), backward=True, device="cpu")
    assert report.ok and {node.verdict for node in report.nodes} == {"pass"}
    assert all("is random" in note for note in report.notes)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_branch_trains_with_its_norm_and_dropout(precision, tmp_path):
    text = """(float[n, 2, h] x) => (float[n, 2, h] y) {
        size = Shape<start = 2>(x)
        long = Greater(size, four)
        y = If(long) <
            then_branch = yes () => (a) <float[2, 2, 1] w = {1.13, 0.57, -0.49, 1.91}> {
                c = Conv(x, w)
                b = BatchNormalization(c, scale, bias, mean, var)
                a = Dropout(b, ratio, on)
            },
            else_branch = no () => (b) { b = Neg(x) }>
    }"""
    vectors = {name: np.array([1, 2], F32) for name in ("scale", "bias", "mean", "var")}
    model = parse(text, four=np.array([4]), ratio=np.array(0.1, F32), on=np.array(True), **vectors)
    options = {"loss": "mse", "batch_norm": "batch", "precision": precision, "threads": 1}
    trainer = ortgrad.Trainer(model, optimizer=ortgrad.AdamW(0.05), **options)
    assert set(trainer.trained) == {"w", "scale", "bias"}
    x = normal((4, 2, 8))
    trainer.step(x[..., :3], x[..., :3])
    np.testing.assert_array_equal(trainer.weights()["mean"], vectors["mean"])
    losses = [trainer.step(x, x) for _ in range(30)]
    assert losses[-1] < losses[0] / 2 and (trainer.weights()["mean"] < vectors["mean"] / 1.5).all()
    trainer.export(tmp_path / "tuned.onnx")
    (y,) = run_stock(onnx.load(tmp_path / "tuned.onnx"), {"x": x})
    np.testing.assert_allclose(y, trainer.evaluate(x)[0], atol=0.05 if precision else 1e-5)


def test_a_loop_trains_its_weights_and_keeps_its_statistics():
    text = """(float[n, 2, 4] x) => (float[n, 2, 4] y) {
        y = Loop(twice, , x) <body = step (
            int64 i, bool on, float[n, 2, 4] old
        ) => (bool go, float[n, 2, 4] new) {
            go = Identity(on)
            c = Conv(old, w)
            new, m, v = BatchNormalization<training_mode = 1>(c, scale, bias, mean, var)
        }>
    }"""
    vectors = {name: np.array([1, 2], F32) for name in ("scale", "bias", "mean", "var")}
    model, x = parse(text, twice=np.array(2), w=weights(2, 2, 1), **vectors), normal((4, 2, 4))
    trainer = ortgrad.Trainer(model, loss="mse", optimizer=ortgrad.AdamW(0.01), threads=1)
    assert set(trainer.trained) == {"w", "scale", "bias"}
    before = np.mean((trainer.evaluate(x)[0] - x) ** 2)
    assert trainer.step(x, x) == pytest.approx(before, rel=1e-5)
    assert trainer.step(x, x) < before
