"""Groups of parameters, accumulation, moving averages and `set_weights`."""

import numpy as np
import onnx
import pytest

from ortgrad import SGD, AdamW, InputError, Trainer, TrainingWarning
from support.models import run_stock
from support.training import batch, bits, classifier, linear, normal, pixelwise, train


def assert_same_weights(first, second):
    for name, array in second.items():
        np.testing.assert_allclose(first[name], array, atol=2e-6, err_msg=name)


@pytest.mark.host_only
@pytest.mark.parametrize("make", [SGD, AdamW])
def test_each_group_steps_as_an_optimizer_of_its_own_would(make):
    def after_a_step(optimizer, **options):
        trainer = Trainer(classifier(), optimizer=optimizer, threads=1, **options)
        train(trainer, [0])
        return trainer.weights()

    scales = {"head_w": 2.0, "*": 0.5, "head_*": 1.0}
    found = after_a_step(make(0.1, weight_decay=0.3), lr_scales=scales, no_decay="*_b")
    for name, lr, decay in [("conv_w", 0.05, 0.3), ("head_w", 0.2, 0.3), ("head_b", 0.1, 0)]:
        expected = after_a_step(make(lr, weight_decay=decay))
        assert_same_weights(found, {name: expected[name]})


@pytest.mark.parametrize(
    "options",
    [
        {"class_weights": [1, 3, 0.5], "clip_norm": 0.05},
        pytest.param({"loss": "dice_cross_entropy", "ema": 0.5}, marks=pytest.mark.host_only),
        pytest.param({"loss": "mse"}, marks=pytest.mark.host_only),
    ],
)
def test_accumulation_is_a_step_on_all_the_examples(options):
    options = options | {"optimizer": SGD(0.5, 0.9), "threads": 1}
    parts, whole = Trainer(pixelwise(), accumulate=3, **options), Trainer(pixelwise(), **options)
    for step in range(2):
        x, labels = normal(7, 2, 4, 5, seed=step), np.arange(42).reshape(7, 2, 3) % 4 % 3
        labels[1, 0] = labels[5] = -100
        target = normal(7, 3, 2, 3) if options.get("loss") == "mse" else labels
        before = bits(parts.weights())
        for part in (slice(1), slice(1, 3), slice(3, 7)):
            assert parts.steps == step and bits(parts.weights()) == before
            parts.step(x[part], target[part])
        whole.step(x, target)
        assert parts.gradient_norm == pytest.approx(whole.gradient_norm, rel=1e-5)
    assert_same_weights(parts.weights(), whole.weights())
    np.testing.assert_allclose(parts.evaluate(x)[0], whole.evaluate(x)[0], atol=1e-5)


@pytest.mark.host_only
def test_a_skipped_batch_adds_nothing_but_takes_its_turn():
    parts, whole = (Trainer(linear(), optimizer=SGD(1.0), accumulate=n) for n in (3, 1))
    x, labels = normal(4, 5), np.array([0, 1, 2, 1])
    with pytest.warns(TrainingWarning, match="a batch of step 1 was skipped"):
        parts.step(x * np.nan, labels)
        parts.step(x, labels)
        parts.step(x, labels * 0 - 100)
    whole.step(x, labels)
    assert parts.steps == 1
    assert_same_weights(parts.weights(), whole.weights())


@pytest.mark.host_only
def test_evaluation_and_export_use_the_moving_average(tmp_path):
    averaging, plain = (Trainer(classifier(), optimizer=SGD(0.5), ema=d) for d in (0.75, None))
    average = plain.weights()
    for step in range(3):
        assert train(averaging, [step]) == train(plain, [step])
        average = {name: 0.75 * average[name] + 0.25 * w for name, w in plain.weights().items()}
    assert bits(averaging.weights()) == bits(plain.weights())
    averaging.export(tmp_path / "averaged.onnx")
    model, (feeds, _) = onnx.load(tmp_path / "averaged.onnx"), batch(9)
    assert_same_weights(
        {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}, average
    )
    np.testing.assert_allclose(averaging.evaluate(feeds)[0], run_stock(model, feeds)[0], atol=1e-5)


@pytest.mark.host_only
def test_every_option_survives_a_checkpoint_in_the_middle_of_an_update(tmp_path):
    groups = {"lr_scales": {"conv*": 0.1}, "no_decay": ["norm*"], "accumulate": 2, "ema": 0.9}
    trainer = Trainer(
        classifier(), label_smoothing=0.1, class_weights=np.array([1, 2, 3]), **groups
    )
    train(trainer, range(3))
    trainer.save(tmp_path / "run.ckpt")
    resumed, (feeds, _) = Trainer.load(tmp_path / "run.ckpt"), batch(9)
    assert train(resumed, range(3, 6)) == train(trainer, range(3, 6))
    assert resumed.steps == 3 and bits(resumed.weights()) == bits(trainer.weights())
    assert np.array_equal(resumed.evaluate(feeds)[0], trainer.evaluate(feeds)[0])


@pytest.mark.host_only
def test_the_batches_of_one_update_get_different_dropout_masks():
    trainer = Trainer(classifier(0.5), accumulate=2, batch_norm="frozen")
    assert train(trainer, [0]) != train(trainer, [0])


def test_set_weights_reaches_steps_averages_and_frozen_weights():
    options = {"optimizer": SGD(0.5), "freeze": ["norm_*"], "ema": 0.5}
    trainer, source = Trainer(classifier(0), **options), Trainer(classifier(0), optimizer=SGD(0.5))
    train(trainer, [4])
    train(source, range(3))
    trainer.set_weights(source.weights())
    assert bits(trainer.weights()) == bits(source.weights())
    feeds, _ = batch(9)
    assert np.array_equal(trainer.evaluate(feeds)[0], source.evaluate(feeds)[0])

    model = classifier(0)
    for tensor in model.graph.initializer:
        if (array := source.weights().get(tensor.name)) is not None:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    assert train(trainer, [5, 6]) == train(Trainer(model, **options), [5, 6])


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"bias": [0, 0, 0]}, "'bias' is no weight of the model, such as 'w'"),
        ({"b": [0]}, r"must have shape \[3\], not \[1\]"),
        ({"b": [0, 1e60, 0]}, "must be finite"),
        ({"b": "abc"}, "must hold real numbers"),
    ],
)
def test_set_weights_changes_nothing_if_one_is_wrong(weights, message):
    trainer = Trainer(linear())
    before = bits(trainer.weights())
    with pytest.raises(InputError, match=message):
        trainer.set_weights({"w": np.zeros((3, 5))} | weights)
    assert bits(trainer.weights()) == before
