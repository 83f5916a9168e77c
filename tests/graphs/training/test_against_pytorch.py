"""The options of the loss and of the update give the weights that PyTorch does in float64."""

import numpy as np
import pytest

from ortgrad import SGD, AdamW, Trainer
from support.training import normal, pixelwise

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.host_only

WEIGHTS = [0.5, 2.0, 1.25]
ROUNDING = 1e-5  # A few float32 updates of weights of about 1.


def examples(step, soft=False):
    x, z = normal(7, 2, 4, 5, seed=step), normal(7, 3, 2, 3, seed=step)
    labels = z.argmax(1)
    labels[1, 0] = labels[5] = -100
    return x, np.exp(z) / np.exp(z).sum(1, keepdims=True) if soft else labels


def parameters_of(trainer):
    return {
        name: torch.tensor(w).double().requires_grad_() for name, w in trainer.weights().items()
    }


def logits(w, x):
    return torch.nn.functional.conv2d(torch.tensor(x).double(), w["w"], w["b"])


def backward(w, x, target, weights=None, smoothing=0.0):
    target = torch.tensor(target if target.dtype.kind == "i" else target.astype(float))
    weight = weights and torch.tensor(weights).double()
    loss = torch.nn.functional.cross_entropy(
        logits(w, x), target, weight, label_smoothing=smoothing
    )
    loss.backward()
    return loss.item()


def assert_same(trainer, w):
    for name, array in trainer.weights().items():
        np.testing.assert_allclose(array, w[name].detach().numpy(), atol=ROUNDING, err_msg=name)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("weights", "smoothing"), [(None, 0.2), (WEIGHTS, 0.0), (WEIGHTS, 0.2)])
def test_smoothing_class_weights_and_soft_labels(weights, smoothing, soft):
    options = {"class_weights": weights and torch.tensor(weights), "label_smoothing": smoothing}
    trainer = Trainer(pixelwise(), optimizer=SGD(0.5), threads=1, **options)
    w, batch = parameters_of(trainer), examples(0, soft)
    assert trainer.step(*batch) == pytest.approx(backward(w, *batch, weights, smoothing), ROUNDING)
    torch.optim.SGD(w.values(), 0.5).step()
    assert_same(trainer, w)


def test_binary_class_weights_are_pos_weight():
    options = {"loss": "binary_cross_entropy", "class_weights": WEIGHTS}
    trainer = Trainer(pixelwise(), optimizer=SGD(0.5), threads=1, **options)
    w, (x, target) = parameters_of(trainer), examples(0, soft=True)
    criterion = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(WEIGHTS).reshape(3, 1, 1))
    loss = criterion(logits(w, x), torch.tensor(target).double())
    assert trainer.step(x, target) == pytest.approx(loss.item(), ROUNDING)
    loss.backward()
    torch.optim.SGD(w.values(), 0.5).step()
    assert_same(trainer, w)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("kind", "more"), [(SGD, {"momentum": 0.9}), (AdamW, {})])
def test_groups_accumulation_clipping_and_averaging_together(kind, more, soft):
    trainer = Trainer(
        pixelwise(),
        optimizer=kind(0.05, weight_decay=0.3, **more),
        class_weights=WEIGHTS,
        label_smoothing=0.1,
        lr_scales={"w": 0.25},
        no_decay="b",
        clip_norm=0.5,
        accumulate=3,
        ema=0.75,
        threads=1,
    )
    w = parameters_of(trainer)
    groups = [{"params": w["w"], "lr": 0.05 * 0.25}, {"params": w["b"], "weight_decay": 0}]
    optimizer = getattr(torch.optim, kind.__name__)(groups, 0.05, weight_decay=0.3, **more)
    average = {name: each.detach().clone() for name, each in w.items()}
    for step in range(4):
        x, target = examples(step, soft)
        for part in (slice(1), slice(1, 3), slice(3, 7)):
            trainer.step(x[part], target[part])
        optimizer.zero_grad()
        backward(w, x, target, WEIGHTS, 0.1)
        norm = torch.nn.utils.clip_grad_norm_(w.values(), 0.5)
        assert trainer.gradient_norm == pytest.approx(norm.item(), ROUNDING) and norm > 0.5
        optimizer.step()
        for name, each in average.items():
            each.lerp_(w[name].detach(), 0.25)
    assert_same(trainer, w)
    np.testing.assert_allclose(trainer.evaluate(x)[0], logits(average, x), atol=ROUNDING)
