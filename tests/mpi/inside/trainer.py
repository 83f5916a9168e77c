"""A trainer with `comm` follows a single process on the whole batch."""

import os
import signal
import warnings

import numpy as np
import pytest

from ortgrad import SGD, AdamW, InputError, OrtGradError, Trainer, TrainingWarning
from ortgrad.graphs.training.parallel.group import group_of
from support.data import wide_ranging
from support.jobs import same_everywhere
from support.models import parse
from support.optimized import assert_close
from support.quantized import examples, quantized
from support.training import batch, bits, classifier, linear, normal, pixelwise, saved

# Both sides round sums of up to some hundred float32 terms in different orders, over a few steps.
ROUNDING = 2**-16
SHARES = {2: [(5, 2), (0, 7), (6, 1), (7, 0)], 3: [(1, 4, 2), (0, 7, 0), (3, 0, 4), (2, 2, 3)]}


def make(model, comm=None, **options):
    return Trainer(model, threads=1, comm=comm, **{"optimizer": SGD(0.1, 0.9), **options})


def own(comm, step, *arrays):
    """Cuts a batch of 7 unevenly, in another way at each step."""
    ends = np.cumsum([0, *SHARES[comm.size][step % 4]])
    return [each[ends[comm.rank] : ends[comm.rank + 1]] for each in arrays]


def assert_follows(comm, folder, model, batches, **options):
    alone, shared = make(model, **options), make(model, comm, **options)
    for step, (x, target) in enumerate(batches):
        loss = shared.step(*own(comm, step, x, target))
        assert loss == pytest.approx(alone.step(x, target), rel=ROUNDING)
        assert (shared.steps, shared.skipped) == (alone.steps, alone.skipped)
        assert (shared.gradient_norm or 0) == pytest.approx(alone.gradient_norm or 0, rel=ROUNDING)
        assert same_everywhere(comm, (loss, saved(shared, folder)))
    assert alone.steps
    for name, expected in alone.weights().items():
        assert_close(shared.weights()[name], expected, ROUNDING)
    for got, expected in zip(shared.evaluate(x), alone.evaluate(x), strict=True):
        assert_close(got, expected, ROUNDING)


def labelled(steps=4):
    return [(feeds["x"], labels) for feeds, labels in (batch(step, 7) for step in range(steps))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": AdamW(1e-2, eps=1e-3), "clip_norm": 0.1, "ema": 0.5},
        {"accumulate": 2, "class_weights": [1, 3, 0.5], "freeze": "conv_w"},
    ],
)
def test_frozen_norms_follow_one_process(comm, tmp_path, options):
    assert_follows(comm, tmp_path, classifier(0), labelled(), batch_norm="frozen", **options)


def test_the_mean_is_over_the_labels_that_count(comm, tmp_path):
    batches = []
    for step in range(4):
        labels = np.random.default_rng(step).integers(0, 3, (7, 3, 3))
        labels[labels == step % 3] = labels[:1] = labels[5:] = -100  # Some shares have none left.
        batches.append((normal(7, 2, 5, 5, seed=step), labels))
    assert_follows(comm, tmp_path, pixelwise(), batches, loss="dice_cross_entropy")


def test_a_share_without_weight_still_adds_its_smoothed_labels(comm, tmp_path):
    batches = [(normal(7, 5, seed=step), np.array([0, 1, 2, 1, 2, 0, 0])) for step in range(4)]
    options = {"class_weights": [0, 1, 2], "label_smoothing": 0.2}
    assert_follows(comm, tmp_path, linear(), batches, **options)


def test_a_loss_from_a_file_and_a_scalar_parameter(comm, tmp_path):
    text = '(float[N, 5] x) => (float[N, 3] y) { z = MatMul(x, w) y = Mul(z, "a.gamma") }'
    model = parse(text, w=normal(5, 3), **{"a.gamma": np.float32(0.3)})
    loss = parse(
        "(float[N, 3] y, float[N, 3] t) => (float l) { d = Sub(y, t) s = Mul(d, d) "
        "l = ReduceMean<keepdims = 0>(s) }"
    )
    batches = [(normal(7, 5, seed=step), normal(7, 3, seed=step)) for step in range(4)]
    assert "a.gamma" in make(model, loss=loss).trained
    assert_follows(comm, tmp_path, model, batches, loss=loss)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_python_loss_may_reach_other_parameters_in_each_process(comm, tmp_path, accumulate):
    text = "(float[N, 5] x) => (float[N, 3] a, float[N, 3] b, float[N, 3] c) {"
    text += "a = MatMul(x, u) b = MatMul(x, v) c = MatMul(x, w) }"
    model = parse(text, **{name: normal(5, 3, seed=ord(name)) for name in "uvw"})

    def loss(outputs, heads):
        errors = {name: outputs[name] * (heads == name)[:, None] for name in set(heads)}
        value = sum(np.square(each).sum() for each in errors.values()) / len(heads)
        return value, {name: 2 * each / len(heads) for name, each in errors.items()}

    heads = ["aaaaabb", "ccccccc", "aaaaaab", "bbbbbbb"]
    batches = [(normal(7, 5, seed=n), np.array(list(each))) for n, each in enumerate(heads)]
    assert_follows(comm, tmp_path, model, batches, loss=loss, accumulate=accumulate)


def test_running_statistics_are_averaged_by_the_examples(comm, tmp_path):
    shared, alone, size = make(classifier(), comm), make(classifier()), 2 + 3 * comm.rank
    for trainer in (shared, alone):
        trainer.step(*batch(comm.rank, size))
    sizes, weights = comm.allgather(size), comm.allgather(alone.weights())
    for name in ("norm_mean", "norm_var"):
        expected = np.average([each[name] for each in weights], 0, sizes)
        assert_close(shared.weights()[name], expected, 2**-23)
    shared.update_statistics([batch(comm.rank, 4)[0]] * comm.rank)
    alone.set_weights(shared.weights())
    alone.update_statistics([batch(rank, 4)[0] for rank in range(comm.size) for _ in range(rank)])
    assert_close(shared.weights()["norm_var"], alone.weights()["norm_var"], 2**-23)
    assert same_everywhere(comm, saved(shared, tmp_path))


def test_restored_norms_are_calibrated_on_all_the_shares(comm, tmp_path):
    text = """(float[N, 2, H, W] x) => (float[N, 3] y) { getitem = Conv(x, w, b) r = Relu(getitem)
        p = GlobalAveragePool(r) f = Flatten(p) y = MatMul(f, head) }"""
    model = parse(text, w=normal(8, 2, 3, 3), b=normal(8), head=normal(8, 3))
    shared, alone = make(model, comm, ema=0.5), make(model, ema=0.5)
    assert shared.restored_norms == ("w",)
    shared.lr = 0
    shared.step(*batch(comm.rank, 2))  # No share is large enough by itself, so the norms rest.
    alone.calibrate([batch(rank, 2)[0] for rank in range(comm.size)])
    for name in ("w", "train/restored/variance/w"):
        got, expected = (each._engine.state.held.weights(name) for each in (shared, alone))
        np.testing.assert_array_equal(got, expected)
    assert same_everywhere(comm, saved(shared, tmp_path))


def test_a_quantised_model_keeps_one_set_of_ranges(comm, tmp_path):
    trainer, (x, labels) = make(quantized("cnn", "qdq"), comm), examples("cnn")
    for gain in (1, 2 + comm.rank):
        trainer.step(gain * x[comm.rank :: comm.size], labels[comm.rank :: comm.size])
    assert trainer.steps == 2
    assert same_everywhere(comm, saved(trainer, tmp_path))


def test_dropout_masks_differ(comm):
    def loss(outputs, _):
        masks.append((outputs["y"] == 0).tobytes())
        return 0.0, {"y": np.zeros_like(outputs["y"])}

    text = "(float[N, 5] x) => (float[N, 64] y) { z = MatMul(x, w) y = Dropout(z, ratio, on) }"
    model, masks = parse(text, w=normal(5, 64), ratio=np.float32(0.5), on=np.array(True)), []
    trainer = make(model, comm, loss=loss)
    for _ in range(2):
        trainer.step(normal(2, 5))
    assert len({mask for each in comm.allgather(masks) for mask in each}) == 2 * comm.size


def test_a_step_is_skipped_together(comm):
    trainer, last = make(classifier(), comm, precision="fp16"), comm.rank == comm.size - 1
    (feeds, labels), before = batch(0), bits(trainer.weights())
    with pytest.warns(TrainingWarning, match="the loss is not finite"):
        assert np.isnan(trainer.step(feeds["x"] * (np.float32("nan") if last else 1), labels))
    with pytest.warns(TrainingWarning, match="all its labels are ignored"):
        trainer.step(feeds, np.full(6, -100))
    assert (trainer.skipped, trainer.steps, trainer.loss_scale) == (True, 0, 2**16)
    assert bits(trainer.weights()) == before

    trainer, x = make(pixelwise(), comm, precision="fp16", loss="mse"), np.zeros((1, 2, 3, 3), "f4")
    bias = normal(3).reshape(1, 3, 1, 1)
    with pytest.warns(TrainingWarning, match="the loss scale is now 32768"):
        trainer.step(x, bias + (10 if last else 0))
    with warnings.catch_warnings(action="error"):
        trainer.step(x, bias + 0.1)
    assert trainer.steps == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 7}, "seed: process 0 has 0, but process 1 has 7"),
        ({"optimizer": SGD(0.1, 0.5)}, "optimizer's momentum: process 0 has 0.9, but process 1"),
        ({"freeze": "b"}, r"freeze: process 0 has \[\], but process 1 has \['b'\]"),
        ({"model": linear("Tanh(z)")}, "their model: .* process 1 has"),
        ({"model": "other weights"}, "weight 'b': .* process 1 has"),
    ],
)
def test_processes_that_start_differently_are_told_how(comm, options, message):
    other = linear()
    other.graph.initializer[1].raw_data = normal(3, seed=1).tobytes()
    options = {"model": other} if options.get("model") == "other weights" else options
    with pytest.raises(InputError, match=message):
        make(**{"model": linear(), "comm": comm, **(options if comm.rank == 1 else {})})


def test_another_instruction_set_is_refused(comm, monkeypatch):
    monkeypatch.setattr(
        "ortgrad.graphs.training.run.replicas.instruction_set", lambda: f"set {comm.rank}"
    )
    with pytest.raises(InputError, match="ORTGRAD_ISA"):
        make(linear(), comm, device="cpu")


def test_an_error_in_one_is_raised_in_all_and_changes_nothing(comm, tmp_path):
    odd, (x, labels) = comm.rank == 1, (normal(2, 5), np.array([0, 1]))
    with pytest.raises(InputError, match=r"absent\.onnx"):
        make("absent.onnx" if odd else linear(), comm)
    trainer, other = make(linear(), comm), make(linear(), comm)
    before, prefix = saved(trainer, tmp_path), "^" if odd else "^process 1: "
    with pytest.raises(InputError, match=f"{prefix}label 9 is out of range"):
        trainer.step(x, labels + 9 * odd)
    with pytest.raises(InputError, match="the batch is empty"):
        trainer.step(None)
    with pytest.raises(InputError, match="0 is making a step, but process 1 is setting weights"):
        trainer.set_weights({"b": normal(3)}) if odd else trainer.step(x, labels)
    with pytest.raises(InputError, match="differ in weight 'b'"):
        trainer.set_weights({"b": normal(3, seed=comm.rank)})
    with pytest.raises(InputError, match="differ in the trainer that they step"):
        (other if odd else trainer).step(x, labels)
    trainer.lr = 0.2 if odd else 0.1
    with pytest.raises(InputError, match=r"lr: process 0 has 0\.1, but process 1 has 0\.2"):
        trainer.step(x, labels)
    trainer.lr = 0.1
    assert saved(trainer, tmp_path) == before
    assert np.isfinite(trainer.step(x, labels))


def test_an_exception_or_an_interrupt_in_a_python_loss_reaches_all(comm):
    def loss(outputs, action):
        action()
        return 1.0, dict(outputs)

    trainer, odd, x = make(linear(), comm, loss=loss), comm.rank == 1, normal(2, 5)
    with pytest.raises(ZeroDivisionError if odd else OrtGradError, match="division by zero"):
        trainer.step(x, lambda: 1 / (not odd))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(x, lambda: odd and os.kill(os.getpid(), signal.SIGINT))
    signal.signal(signal.SIGINT, before)
    assert trainer.steps == 0


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_resume_gives_the_same_bits_and_any_number_opens_it(comm, folder, tmp_path, accumulate):
    def go_on(trainer, steps):
        for step in steps:
            trainer.step(*batch(10 * step + comm.rank, 3))
        return saved(trainer, tmp_path)

    first = make(classifier(), comm, accumulate=accumulate, ema=0.5, optimizer=AdamW())
    go_on(first, range(4))
    if comm.rank == 0:
        first.save("run.ckpt")
    resumed = Trainer.load("run.ckpt" if comm.rank != 1 else "absent.ckpt", threads=1, comm=comm)
    alone = Trainer.load("run.ckpt", threads=1)
    assert saved(alone, tmp_path) == saved(first, tmp_path)
    assert go_on(resumed, range(4, 7)) == go_on(first, range(4, 7))

    go_on(alone, range(2))
    with pytest.raises(InputError, match="differ in weight"):
        Trainer.load(tmp_path / "state.ckpt", threads=1, comm=comm)
    comm.Barrier()
    if comm.rank == 0:
        alone.save("run.ckpt")
    assert same_everywhere(comm, go_on(Trainer.load("run.ckpt", threads=1, comm=comm), range(1)))


def test_the_training_graph_is_that_of_one_process(comm, tmp_path):
    for name, group in (("shared", comm), ("alone", None)):
        make(linear(), group).export_training_graph(tmp_path / name)
    assert (tmp_path / "shared").read_bytes() == (tmp_path / "alone").read_bytes()


@pytest.mark.parametrize("length", [0, 1, 7, 2**21 + 5])
def test_sums_are_taken_in_the_order_of_the_ranks(comm, length):
    terms = [wide_ranging((length,), 10, seed=rank) for rank in range(comm.size)]
    group, expected = group_of(comm), sum(terms)
    with group.meeting("testing"):
        group.add_up(terms[comm.rank])
    np.testing.assert_array_equal(terms[comm.rank], expected)


def test_the_processes_share_the_machine(comm):
    from ortgrad.opset.core.machine import default_threads

    assert list(group_of(comm).machine) == list(range(comm.size))
    threads = Trainer(linear(), comm=comm)._engine._placement.threads
    assert threads == max(default_threads() // comm.size, 1)
