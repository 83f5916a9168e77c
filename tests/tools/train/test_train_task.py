"""`ortgrad train` chooses the output, the loss and the head that model and data call for."""

import ast

import numpy as np
import onnx
import pytest

from support.data import normal
from support.models import parse, run_stock
from support.reading import save
from support.train_command import pictures, recorded, train, workplace  # noqa: F401

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

X, LEVELS = pictures(24)
BRIGHT = (LEVELS > 0).astype(int)
FEEDS = {"x": np.repeat(X[:, None], 3, 1) / np.float32(255)}
POOLED = "g = GlobalAveragePool(h) f = Flatten(g)"


def write_model(nodes, outputs, width=1, **metadata):
    model = parse(
        f"(float[N, 3, 5, 5] x) => ({outputs}) {{ c = Conv(x, k, b) h = Tanh(c) {nodes} }}",
        k=normal((6, 3, 1, 1)),
        b=normal((6,)),
        **({"w": normal((6, width))} if "w)" in nodes else {}),
    )
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "model.onnx")


def tuned(targets, flags=""):
    """Trains on these targets, and returns the outputs of the written model."""
    np.savez("data.npz", x=X, y=targets)
    train(f"--lr 0.1 --steps 40 --val-split 0 {flags}")
    return run_stock(onnx.load("out.onnx"), FEEDS)


@pytest.mark.parametrize("named", [False, True])
def test_two_classes_stay_on_one_unit(named):
    write_model(f"{POOLED} z = MatMul(f, w) y = Sigmoid(z)", "float[N, 1] y")
    (p,) = tuned(np.array(["a", "b"])[BRIGHT] if named else BRIGHT)
    assert p.shape == (24, 1) and np.array_equal(p[:, 0] > 0.5, BRIGHT)
    assert recorded("classes") == (["a", "b"] if named else None)


def test_three_classes_make_a_softmax_of_one_sigmoid_unit():
    write_model(f"{POOLED} z = MatMul(f, w) y = Sigmoid(z)", "float[N, 1] y")
    (p,) = tuned(LEVELS)
    assert np.array_equal(p.argmax(1), LEVELS) and np.allclose(p.sum(1), 1)


def test_the_binary_loss_gets_one_unit_and_keeps_both_names():
    write_model(f"{POOLED} y = MatMul(f, w)", "float[N, 9] y", 9)
    (z,) = tuned(np.array(["a", "b"])[BRIGHT], "--loss binary_cross_entropy")
    assert z.shape == (24, 1) and recorded("classes") == ["a", "b"]


def test_a_sigmoid_for_each_label_gets_the_binary_loss():
    write_model(f"{POOLED} z = MatMul(f, w) y = Sigmoid(z)", "float[N, 2] y", 2)
    labels = np.stack([LEVELS > 0, LEVELS > 1], 1)
    assert np.array_equal(tuned(labels)[0] > 0.5, labels)


@pytest.mark.parametrize("width", [2, 9])
def test_a_label_output_and_the_exporters_names_follow(width):
    nodes = f"{POOLED} z = MatMul(f, w) label = ArgMax<axis=1, keepdims=0>(z) p = Softmax(z)"
    old = str(dict(enumerate("rstuvwxyz"[:width])))
    write_model(nodes, f"int64[N] label, float[N, {width}] p", width, names=old)
    label, p = tuned(np.array(["a", "b"])[BRIGHT])
    assert p.shape == (24, 2) and np.array_equal(label, BRIGHT)
    metadata = {each.key: each.value for each in onnx.load("out.onnx").metadata_props}
    assert ast.literal_eval(metadata["names"]) == {0: "a", 1: "b"}


@pytest.mark.parametrize("targets", [LEVELS, np.eye(3)[LEVELS]], ids=["numbers", "one-hot"])
def test_a_backbone_gets_a_head_for_unnamed_classes(targets):
    write_model("y = Identity(h)", "float[N, 6, 5, 5] y")
    (z,) = tuned(targets)
    assert z.shape == (24, 3) and np.array_equal(z.argmax(1), LEVELS)


def test_a_backbone_gets_a_dense_head_for_masks():
    write_model("y = Identity(h)", "float[N, 6, 5, 5] y")
    masks = np.random.default_rng(0).integers(0, 2, (8, 5, 5), np.uint8)
    for number, mask in enumerate(masks):
        save(mask * 255, f"set/images/{number}.png")
        save(mask, f"set/masks/{number}.png")
    train("--data set --lr 0.1 --steps 40 --val-split 0")
    x = np.repeat(masks[:, None], 3, 1).astype(np.float32)
    assert np.array_equal(run_stock(onnx.load("out.onnx"), {"x": x})[0].argmax(1), masks)


def test_the_ignored_label_is_no_class():
    write_model("y = Identity(h)", "float[N, 6, 5, 5] y")
    masks = np.where(X % 7 == 0, 255, BRIGHT[:, None, None]).astype(np.uint8)
    assert tuned(masks, "--ignore-index 255 --steps 1")[0].shape == (24, 2, 5, 5)
    assert "has label 255" in train(status=2).stderr


def test_a_squeezed_map_of_one_unit_takes_binary_masks():
    model = parse(
        "(float[N, 3, 5, 5] x) => (float[N, 5, 5] y) { z = Conv(x, k, b) y = Squeeze(z, axes) }",
        k=normal((1, 3, 1, 1)),
        b=normal((1,)),
        axes=np.array([1]),
    )
    onnx.save(model, "model.onnx")
    np.savez("data.npz", x=X, y=X > 75)
    assert "binary_cross_entropy" in train("--lr 0.5 --steps 60").output
    assert np.array_equal(run_stock(onnx.load("out.onnx"), FEEDS)[0] > 0, X > 75)
