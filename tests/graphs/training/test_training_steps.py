"""What a step computes, against float64 formulas and PyTorch, and what it refuses."""

import numpy as np
import pytest

import ortgrad
from ortgrad import SGD, AdamW, InputError, Trainer, TrainingWarning
from ortgrad.graphs.training.run import progress
from ortgrad.graphs.training.run.bound import BoundRunner
from support.models import parse
from support.training import batch, bits, classifier, linear, normal, pixelwise, train

pytestmark = pytest.mark.host_only

X, LABELS = normal(4, 5), np.array([2, 0, 1, 2])
# About a hundred float32 roundings, on values near 1.
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def cross_entropy(z, labels):
    log_p = z - np.logaddexp.reduce(z, axis=1, keepdims=True)
    kept = labels != -100
    return -np.take_along_axis(log_p, np.where(kept, labels, 0)[:, None], 1)[:, 0][kept].mean()


FORMULAS = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": lambda z, t: (np.logaddexp(0, z) - z * t).mean(),
    "mse": lambda y, t: ((y - t) ** 2).mean(),
    "l1": lambda y, t: np.abs(y - t).mean(),
}


def apply_linear(weights, x):
    return x @ weights["w"].T + weights["b"]


def apply_pixelwise(weights, x):
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    return np.einsum("nchwrs,kcrs->nkhw", windows, weights["w"]) + weights["b"][:, None, None]


def wide(weights):
    return {name: array.astype(np.float64) for name, array in weights.items()}


def differences(loss, weights):
    gradients = {name: np.zeros_like(array) for name, array in weights.items()}
    for name, array in weights.items():
        for index in np.ndindex(array.shape):
            nudge = np.zeros_like(array)
            nudge[index] = 1e-6
            sides = [loss(weights | {name: array + sign * nudge}) for sign in (1, -1)]
            gradients[name][index] = (sides[0] - sides[1]) / 2e-6
    return gradients


def check_step(trainer, x, target, loss):
    """The trainer must have plain SGD at a rate of 1, which subtracts the gradient itself."""
    before = wide(trainer.weights())
    np.testing.assert_allclose(trainer.step(x, target), loss(before), **CLOSE)
    for name, gradient in differences(loss, before).items():
        np.testing.assert_allclose(before[name] - trainer.weights()[name], gradient, **CLOSE)


@pytest.mark.parametrize("kind", FORMULAS)
@pytest.mark.parametrize("dense", [False, True], ids=["vector", "pixels"])
def test_a_loss_and_its_gradient(kind, dense):
    model, apply, x = (linear(), apply_linear, X)
    if dense:
        model, apply, x = pixelwise(), apply_pixelwise, normal(2, 2, 5, 6, scale=0.3)
    trainer = Trainer(model, loss=kind, optimizer=SGD(1.0))
    shape, random = apply(trainer.weights(), x).shape, np.random.default_rng(0)
    target = random.uniform(size=shape)
    if kind == "cross_entropy":
        target = random.integers(0, 3, (shape[0], *shape[2:]))
        target.flat[::3] = -100
    check_step(trainer, x, target, lambda w: FORMULAS[kind](apply(w, x), target))


def test_the_ignored_label_may_be_a_class():
    trainer = Trainer(linear(), optimizer=SGD(1.0), ignore_index=2)
    masked = np.where(LABELS == 2, -100, LABELS)
    check_step(
        trainer, X, LABELS.astype(np.uint8), lambda w: cross_entropy(apply_linear(w, X), masked)
    )


@pytest.mark.parametrize(
    ("kind", "ending", "target"),
    [
        ("cross_entropy", "Softmax(z)", LABELS),
        ("cross_entropy", "LogSoftmax(z) ", LABELS),
        ("binary_cross_entropy", "Sigmoid(z)", np.eye(4, 3, dtype=bool)),
    ],
)
def test_the_loss_looks_through_its_own_activation(kind, ending, target):
    x = X * 200  # The probabilities round to 0 and 1.
    plain, ended = (Trainer(model, loss=kind) for model in (linear(), linear(ending)))
    expected = FORMULAS[kind](apply_linear(wide(plain.weights()), x), target)
    assert ended.step(x, target) == plain.step(x, target) == pytest.approx(expected, rel=1e-5)
    assert bits(ended.weights()) == bits(plain.weights())
    (logits,) = plain.evaluate(X)
    assert ended.evaluate(x)[0].max() <= 1 < logits.max()
    decided = logits.argmax(1) if kind == "cross_entropy" else logits > 0
    assert ended.predict(X).tolist() == plain.predict(X).tolist() == decided.tolist()


def test_another_activation_is_pointed_out():
    with pytest.warns(TrainingWarning, match="ends in Sigmoid"):
        Trainer(linear("Sigmoid(z)"))


def test_a_loss_of_the_users_own():
    loss = parse(
        """(float[B, 3] goal, float[B, 3] y, float[B, 1] weight) => (float[B, 3] z) {
            error = Sub(y, goal)
            square = Mul(error, error)
            weighted = Mul(square, weight)
            z = Mul(weighted, w)
        }""",
        opset=22,
        w=np.array([1, 2, 0.5], np.float32),
    )
    trainer = Trainer(linear(), loss=loss, optimizer=SGD(1.0))
    targets = {"goal": normal(4, 3), "weight": normal(4, 1) ** 2}

    def formula(weights):
        squares = (apply_linear(weights, X) - targets["goal"]) ** 2
        return (squares * targets["weight"] * [1, 2, 0.5]).mean()

    check_step(trainer, X, targets, formula)
    assert trainer.trained == ("w", "b")
    with pytest.raises(InputError, match=r"'weight' must have shape \[4, 1\], not \[1, 1\]"):
        trainer.step(X, targets | {"weight": normal(1, 1)})
    with pytest.raises(InputError, match=r"a mapping of \['goal', 'weight'\]"):
        trainer.step(X, targets["goal"])


def sgd_rule(sgd):
    def rule(p, g, state, lr, _step):
        g = g + sgd.weight_decay * p
        state["v"] = sgd.momentum * state.get("v", 0) + g
        return p - lr * (g + sgd.momentum * state["v"] if sgd.nesterov else state["v"])

    return rule


def adamw_rule(adam):
    def rule(p, g, state, lr, step):
        first, second = adam.betas
        state["m"] = first * state.get("m", 0) + (1 - first) * g
        state["v"] = second * state.get("v", 0) + (1 - second) * g * g
        m, v = state["m"] / (1 - first**step), state["v"] / (1 - second**step)
        return p * (1 - lr * adam.weight_decay) - lr * m / (np.sqrt(v) + adam.eps)

    return rule


@pytest.mark.parametrize(
    ("optimizer", "clip_norm"),
    [
        (SGD(0.1, 0.9), None),
        (SGD(0.1, 0.8, weight_decay=0.1, nesterov=True), 0.5),
        (AdamW(0.1), None),
        (AdamW(0.1, betas=(0.5, 0.9), eps=0.1, weight_decay=0.3), 0.5),
    ],
    ids=str,
)
def test_updates_follow_their_formulas_as_the_rate_changes(optimizer, clip_norm):
    trainer = Trainer(linear(), optimizer=optimizer, clip_norm=clip_norm)
    rule = (sgd_rule if isinstance(optimizer, SGD) else adamw_rule)(optimizer)
    weights, states = wide(trainer.weights()), {"w": {}, "b": {}}
    for step in range(1, 6):
        gradients = differences(lambda w: cross_entropy(apply_linear(w, X), LABELS), weights)
        norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
        shrink = min(1, clip_norm / (norm + 1e-6)) if clip_norm else 1
        trainer.step(X, LABELS)
        assert trainer.gradient_norm == pytest.approx(norm, rel=1e-5) and trainer.steps == step
        for name, p in weights.items():
            weights[name] = rule(p, gradients[name] * shrink, states[name], trainer.lr, step)
            np.testing.assert_allclose(trainer.weights()[name], weights[name], **CLOSE)
        trainer.lr *= 0.7


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_twenty_steps_follow_pytorch(kind):
    torch = pytest.importorskip("torch")
    functional, options = torch.nn.functional, {"momentum": 0.9} if kind == "SGD" else {}
    trainer = Trainer(classifier(dropout=0), optimizer=getattr(ortgrad, kind)(0.02, **options))
    w = {name: torch.tensor(array) for name, array in wide(trainer.weights()).items()}
    parameters = [w[name].requires_grad_() for name in trainer.trained]
    optimizer = getattr(torch.optim, kind)(parameters, 0.02, **options)
    for step in range(20):
        feeds, labels = batch(step)
        y = functional.conv2d(torch.tensor(feeds["x"]).double(), w["conv_w"], padding=1)
        norm = [w[f"norm_{part}"] for part in ("mean", "var", "scale", "shift")]
        y = functional.batch_norm(y, *norm, training=True).tanh().mean((2, 3))
        y = functional.linear(y, w["head_w"], w["head_b"])
        loss = functional.cross_entropy(y, torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        np.testing.assert_allclose(trainer.step(feeds, labels), loss.item(), **CLOSE)
    for name in (*trainer.trained, "norm_mean"):  # PyTorch's running variance is unbiased.
        np.testing.assert_allclose(trainer.weights()[name], w[name].detach(), **CLOSE)


def test_dropout_masks_depend_on_seed_and_step_alone():
    def losses(seed):
        trainer = Trainer(classifier(), optimizer=SGD(0.0), seed=seed)
        return train(trainer, [0, 0, 0])

    first = losses(1)
    assert len(set(first)) == 3 and first == losses(1) and set(first).isdisjoint(losses(2))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x, labels: (x * np.nan, labels), "the loss is not finite"),
        (lambda x, labels: (x * 1e25, labels), "not finite"),  # Only the variance overflows.
        (lambda x, labels: (x, labels * 0 - 100), "all its labels are ignored"),
    ],
    ids=["nan", "huge", "ignored"],
)
def test_a_skipped_step_leaves_no_trace(spoil, reason):
    trainer, undisturbed = Trainer(classifier()), Trainer(classifier())
    losses, (feeds, labels) = train(trainer, [0]), batch(9)
    with pytest.warns(TrainingWarning, match=f"step 2 was skipped: .*{reason}"):
        trainer.step(*spoil(feeds["x"], labels))
    assert trainer.skipped and trainer.steps == 1
    assert losses + train(trainer, [1, 2]) == train(undisturbed, [0, 1, 2])
    assert not trainer.skipped and bits(trainer.weights()) == bits(undisturbed.weights())


def test_an_interrupt_after_the_run_leaves_no_trace(monkeypatch):
    trainer, undisturbed, run = Trainer(classifier()), Trainer(classifier()), BoundRunner.run_on

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BoundRunner, "run_on", interrupted)
        train(trainer, [5])
    assert train(trainer, [0, 1]) == train(undisturbed, [0, 1])


def test_fp16_scales_the_loss_down_on_overflow_and_up_again(monkeypatch):
    monkeypatch.setattr(progress, "GROWTH_INTERVAL", 2)
    options = {"loss": "mse", "optimizer": SGD(1.0)}
    trainer, exact = (
        Trainer(pixelwise(), precision="fp16", **options),
        Trainer(pixelwise(), **options),
    )
    x, target, before = normal(1, 2, 3, 3), normal(1, 3, 1, 1) + 30, trainer.weights()
    assert (trainer.loss_scale, exact.loss_scale) == (2**16, None)
    with pytest.warns(TrainingWarning, match="the loss scale is now"):
        for _ in range(16):
            if trainer.steps == 0:
                assert bits(trainer.weights()) == bits(before)
                trainer.step(x, target)
    exact.step(x, target)
    scale = trainer.loss_scale
    assert trainer.steps == 1 and scale < 2**16
    for name, array in before.items():  # Four roundings to fp16: X, W, Y and dY.
        moved = exact.weights()[name] - array
        np.testing.assert_allclose(trainer.weights()[name] - array, moved, rtol=4 * 2.0**-11)
    trainer.step(x, trainer.evaluate(x)[0])
    assert trainer.loss_scale == 2 * scale


def test_fp16_keeps_gradients_that_would_underflow():
    trainer = Trainer(pixelwise(), loss="mse", precision="fp16")
    x = np.zeros((64, 2, 34, 34), np.float32)
    trainer.step(x, trainer.evaluate(x)[0] + 1e-3)  # Each element of dY is 1e-8.
    assert trainer.gradient_norm == pytest.approx(2e-3 / np.sqrt(3), rel=2e-3)


@pytest.mark.parametrize(
    ("loss", "feeds", "target", "message"),
    [
        ("cross_entropy", {}, [[[0]]], r"inputs are \['x'\], but the feeds have \[\]"),
        ("cross_entropy", np.zeros((1, 2, 3, 3)), [[[0]]], "must be float32, not float64"),
        ("cross_entropy", normal(1, 3, 3, 3), [[[0]]], r"must have shape \[N, 2, H, W\]"),
        ("cross_entropy", normal(1, 2, 3, 3), [[[3]]], "label 3 is out of range"),
        ("cross_entropy", normal(1, 2, 3, 3), [[[-1]]], "label -1 is out of range"),
        ("cross_entropy", normal(1, 2, 3, 3), [[[1.0]]], "must hold integers, not float64"),
        ("cross_entropy", normal(1, 2, 3, 3), None, "the loss takes a target"),
        ("cross_entropy", normal(2, 2, 3, 3), [[[0]]], r"shape \[2, 1, 1\], not \[1, 1, 1\]"),
        ("mse", normal(0, 2, 3, 3), normal(0, 3, 1, 1), "the batch is empty"),
        (
            "mse",
            normal(1, 2, 3, 3),
            normal(1, 1, 1, 1),
            r"shape \[1, 3, 1, 1\], not \[1, 1, 1, 1\]",
        ),
        (
            "mse",
            normal(1, 2, 4, 4),
            normal(1, 3, 1, 2),
            r"shape \[1, 3, 2, 2\], not \[1, 3, 1, 2\]",
        ),
        (
            "mse",
            normal(1, 2, 3, 3),
            normal(1, 3, 3, 3),
            r"shape \[1, 3, 1, 1\], not \[1, 3, 3, 3\]",
        ),
        (
            "mse",
            normal(1, 2, 4, 4),
            normal(1, 3, 4, 4),
            r"shape \[1, 3, 2, 2\], not \[1, 3, 4, 4\]",
        ),
        ("binary_cross_entropy", normal(1, 2, 3, 3), np.full((1, 3, 1, 1), 255), r"in \[0, 1\]"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(loss, feeds, target, message):
    trainer = Trainer(pixelwise(), loss=loss)
    before = bits(trainer.weights())
    with pytest.raises(InputError, match=message):
        trainer.step(feeds, target)
    assert trainer.steps == 0 and bits(trainer.weights()) == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Trainer(linear(), loss="hinge"), "loss must be one of"),
        (lambda: Trainer(linear(), loss="absent.onnx"), "the loss: absent.onnx: cannot read"),
        (lambda: Trainer(linear(), optimizer="adam"), "optimizer must be"),
        (lambda: Trainer(linear(), batch_norm="on"), "batch_norm must be one of"),
        (lambda: Trainer(linear(), precision="int8"), "precision must be one of"),
        (lambda: Trainer(linear(), freeze=["layer*"]), "'layer\\*' matches no weight"),
        (lambda: Trainer(linear(), freeze="*"), "every parameter is frozen"),
        (lambda: Trainer(linear(), classes=0), "classes must be an integer"),
        (lambda: Trainer(linear(), classes=1), "use binary_cross_entropy"),
        (lambda: Trainer(linear(), clip_norm=0), "clip_norm must be above 0"),
        (lambda: Trainer(linear(), seed=-1), "seed must be an integer"),
        (lambda: Trainer(linear(), output="z"), r"output must be one of \['y'\]"),
        (lambda: Trainer(parse("(float[N] x) => (float[N] y) { y = Relu(x) }")), "no parameter"),
        (lambda: setattr(Trainer(linear()), "lr", float("nan")), "lr must be a number"),
        (lambda: SGD(-1), "lr must be a number"),
        (lambda: SGD(nesterov=True), "needs a momentum"),
        (lambda: AdamW(betas=(0.9, 1)), "under 1"),
        (lambda: AdamW(eps=0), "eps must be above 0"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(InputError, match=message):
        make()
