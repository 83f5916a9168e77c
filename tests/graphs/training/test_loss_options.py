"""Label smoothing, class weights, soft labels, Dice and Python losses, against NumPy in float64."""

import numpy as np
import pytest

from ortgrad import SGD, InputError, Trainer, TrainingWarning
from support.models import parse
from support.training import batch, bits, classifier, linear, normal, train

pytestmark = pytest.mark.host_only

WEIGHTS = [0.5, 2.0, 1.25]
LABELS = np.array([[0, 2, 2, 1], [1, -100, 0, 0], [-100, -100, 2, -100]])


def logits_model(z, ending="Identity(z)"):
    """Its parameter is added to the logits, so a step of SGD at rate 1 shows the loss's slope."""
    shape = ", ".join(map(str, z.shape))
    graph = (
        f"(float[{shape}] x) => (float[{shape}] y) {{ a = Mul(x, g) z = Add(a, b) y = {ending} }}"
    )
    return parse(graph, g=np.ones((), np.float32), b=z)


def loss_and_slope(z, target, ending="Identity(z)", **options):
    trainer = Trainer(logits_model(z, ending), optimizer=SGD(1.0), threads=1, **options)
    loss = trainer.step(np.zeros_like(z), target)
    return loss, z - trainer.weights()["b"]


def assert_follows(formula, z, target, **options):
    loss, slope = loss_and_slope(z, target, **options)
    wide, numeric = z.astype(np.float64), np.zeros(z.shape)
    for index in np.ndindex(z.shape):
        step = np.zeros(z.shape)
        step[index] = 1e-6
        numeric[index] = (formula(wide + step) - formula(wide - step)) / 2e-6
    assert loss == pytest.approx(formula(wide), rel=1e-5)
    # The slope is read as a difference of float32 logits under 4.
    np.testing.assert_allclose(slope, numeric, atol=5e-7)


def softmax(z):
    return np.exp(z) / np.exp(z).sum(1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def one_hot(labels):
    return (labels[:, None] == np.arange(3)[:, None]).astype(np.float64)


def cross_entropy(z, target, weights, smoothing, count):
    """This is the formula of PyTorch's documentation."""
    smooth = (1 - smoothing) * target + smoothing / 3 * target.sum(1, keepdims=True)
    return -(np.c_[weights] * smooth * np.log(softmax(z))).sum() / count


def dice(p, target):
    return (2 * (p * target).sum(2) + 1) / ((p + target).sum(2) + 1)


@pytest.mark.parametrize(("weights", "smoothing"), [(None, 0.2), (WEIGHTS, 0), (WEIGHTS, 0.2)])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy(weights, smoothing, soft):
    w = np.array(weights or [1, 1, 1])
    dense = softmax(normal(3, 3, 4, seed=1)) if soft else one_hot(LABELS)
    count = 12 if soft else w[LABELS[LABELS >= 0]].sum()
    assert_follows(
        lambda z: cross_entropy(z, dense, w, smoothing, count),
        normal(3, 3, 4),
        dense if soft else LABELS,
        class_weights=weights,
        label_smoothing=smoothing,
    )


@pytest.mark.parametrize(
    ("classes", "weights", "no", "yes"), [(3, WEIGHTS, 1, np.c_[WEIGHTS]), (1, [3, 0.5], 3, 0.5)]
)
def test_binary_cross_entropy(classes, weights, no, yes):
    target = sigmoid(normal(2, classes, 4, seed=1))

    def formula(z):
        t = 0.9 * target + 0.05
        return -(yes * t * np.log(sigmoid(z)) + no * (1 - t) * np.log(sigmoid(-z))).mean()

    options = {"class_weights": weights, "label_smoothing": 0.1}
    assert_follows(formula, normal(2, classes, 4), target, loss="binary_cross_entropy", **options)


@pytest.mark.parametrize("ending", ["Identity(z)", "Softmax<axis = 1>(z)"])
@pytest.mark.parametrize(("loss", "weights"), [("dice", None), ("dice_cross_entropy", WEIGHTS)])
def test_dice_over_classes(loss, weights, ending):
    w, target = np.array(weights or [1, 1, 1]), one_hot(LABELS)
    masses = (target * np.c_[w]).sum((1, 2))

    def formula(z):
        each = 1 - dice(softmax(z) * target.sum(1, keepdims=True), target)
        entropy = 0 if loss == "dice" else cross_entropy(z, target, w, 0, masses.sum())
        return np.average(np.average(each, 1, w), 0, masses) + entropy

    options = {"loss": loss, "class_weights": weights, "ending": ending}
    assert_follows(formula, normal(3, 3, 4), LABELS, **options)


@pytest.mark.parametrize(("classes", "ending"), [(1, "Identity(z)"), (2, "Sigmoid(z)")])
def test_dice_of_separate_masks(classes, ending):
    target, z = normal(2, classes, 5, seed=1) > 0, normal(2, classes, 5)
    options = {"loss": "dice", "ending": ending}
    assert_follows(lambda z: (1 - dice(sigmoid(z), target)).mean(), z, target, **options)


def test_soft_and_hard_labels_can_alternate():
    mixed, hard = (Trainer(classifier(), threads=1) for _ in range(2))
    for step in range(3):
        feeds, labels = batch(step)
        loss = mixed.step(feeds, np.eye(3)[labels] if step % 2 else labels)
        assert loss == pytest.approx(hard.step(feeds, labels), rel=1e-6)


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"class_weights": [1, 2]}, None, r"class_weights has 2 numbers, but .* \[N, 3\]"),
        ({"class_weights": [1, -2, 1]}, None, "each of class_weights"),
        ({"class_weights": "balanced"}, None, "must be a list"),
        ({"label_smoothing": 1}, None, "label_smoothing must be .* under 1"),
        ({"loss": "mse", "label_smoothing": 0.1}, None, "mse takes no label_smoothing"),
        ({"loss": print, "class_weights": WEIGHTS}, None, "takes no class_weights"),
        ({"loss": "dice"}, None, "dice needs axes for"),
        ({}, [[0.5, 0.2, 0.1]], "add up to 0.8"),
        ({}, [[1.5, -0.5, 0]], "must not be negative"),
    ],
)
def test_what_makes_no_sense_is_refused(options, target, message):
    with pytest.raises(InputError, match=message):
        Trainer(linear(), **options).step(normal(1, 5), target)


def numpy_cross_entropy(outputs, labels):
    p, rows = softmax(outputs["y"].astype(np.float64)), np.arange(len(labels))
    return -np.log(p[rows, labels]).mean(), {"y": (p - np.eye(3)[labels]) / len(labels)}


def test_a_python_loss_follows_the_built_in_one_through_dropout_and_batch_norm():
    options = {"optimizer": SGD(0.1, 0.9), "threads": 1}
    own, built_in = (
        Trainer(classifier(), loss=numpy_cross_entropy, **options),
        Trainer(classifier(), **options),
    )
    np.testing.assert_allclose(train(own, range(3)), train(built_in, range(3)), rtol=1e-5)
    for name, array in built_in.weights().items():
        np.testing.assert_allclose(own.weights()[name], array, atol=1e-6)


def test_a_checkpoint_asks_for_its_python_loss(tmp_path):
    trainer = Trainer(classifier(), loss=numpy_cross_entropy, threads=1)
    train(trainer, [0])
    trainer.save(tmp_path / "run.ckpt")
    with pytest.raises(InputError, match="trained with a Python loss"):
        Trainer.load(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt", loss=numpy_cross_entropy, threads=1)
    assert train(resumed, [1, 2]) == train(trainer, [1, 2])
    assert bits(resumed.weights()) == bits(trainer.weights())


def two_heads():
    return parse(
        "(float[N, 5] x) => (float[N, 3] y, float[N, 2] box, int64[N] label) "
        "{ y = MatMul(x, w) n = RandomNormalLike(x) noisy = Add(x, n) box = MatMul(noisy, v) "
        "label = ArgMax<axis = 1, keepdims = 0>(y) }",
        w=normal(5, 3),
        v=np.eye(5, 2, dtype=np.float32),
    )


@pytest.mark.filterwarnings("ignore:.*ORT's generator")
def test_only_the_outputs_with_a_gradient_train_and_both_passes_see_the_same_noise():
    seen = {}

    def loss(outputs, target):
        seen.update(outputs)
        return 1.0, {target: np.ones_like(outputs[target])}

    trainer = Trainer(two_heads(), loss=loss, optimizer=SGD(1.0, weight_decay=0.5), threads=1)
    before, x = trainer.weights(), normal(4, 5)
    trainer.step(x, "box")
    after = trainer.weights()
    assert np.array_equal(seen["label"], seen["y"].argmax(1))
    assert np.array_equal(after["w"], before["w"])
    # The first rows of the noisy input are the output itself.
    np.testing.assert_allclose((before["v"] / 2 - after["v"])[:2, 0], seen["box"].sum(0), rtol=1e-5)
    trainer.step(x, "y")
    assert np.array_equal(trainer.weights()["v"], after["v"])
    expected = before["w"] / 2 - x.sum(0)[:, None]
    np.testing.assert_allclose(trainer.weights()["w"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, r"must return \(value, gradients\)"),
        ((1.0, {"z": 0}), r"must map some of \['y'\]"),
        ((1.0, {"y": np.zeros(3)}), r"must have shape \[2, 3\], not \[3\]"),
        (([1, 2], {"y": np.zeros((2, 3))}), "one number"),
    ],
)
def test_a_python_loss_that_returns_something_else(result, message):
    trainer = Trainer(linear(), loss=lambda outputs, target: result, threads=1)
    with pytest.raises(InputError, match=message):
        trainer.step(normal(2, 5))
    assert trainer.steps == 0


def test_a_python_loss_that_is_not_finite_skips_the_step():
    trainer = Trainer(linear(), loss=lambda outputs, _: (np.nan, outputs), threads=1)
    with pytest.warns(TrainingWarning, match="the loss is not finite"):
        trainer.step(normal(2, 5))
    assert trainer.skipped and trainer.steps == 0
