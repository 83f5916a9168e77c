"""Batches, targets and other libraries' arrays on their way to a GPU."""

import concurrent.futures
import gc
import threading

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from ortgrad import InferenceSession, InputError, Trainer, TrainingWarning, ops
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.tools.cli import main
from ortgrad.tools.data import feeding
from ortgrad.tools.data.augment import Augmentation
from ortgrad.tools.data.examples import make_examples
from ortgrad.tools.data.feeding import Feeder
from support.data import BF16, ints
from support.foreign import Foreign
from support.models import parse
from support.reading import read_data
from support.train_command import files, train, workplace  # noqa: F401
from support.training import bits, classifier, linear, normal

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("workplace")]

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LABEL = TensorInfo("target", np.dtype(np.int64), ("n",))
PLANAR, INTERLEAVED = ("n", 3, "h", "w"), ("n", "h", "w", 3)
ROWS = np.array([4, 0, 5, 2, 2])


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def seen(simulated):
    """Returns a function that gives the driver's events of one kind since the test began."""
    if not simulated:
        return None
    from simulator import driver

    before = len(driver.events)
    return lambda kind: [event for event in driver.events[before:] if event.kind == kind]


def feeder_of(stored=(9, 11, 3), stored_type="u1", shape=PLANAR, **options):
    """Returns a feeder of random pictures, and the host's way to the same batch."""
    values = np.random.default_rng(0).integers(0, 2**16, (6, *stored))
    np.savez("own.npz", x=values.astype(stored_type), y=np.arange(6) % 2)
    reader, source, _ = read_data("own.npz", shape, **options)
    examples = make_examples(source, None, reader.form, LABEL)
    feeder = Feeder(examples, reader.inputs, 0)
    return feeder, lambda rows, augment=None: examples.batch(rows, reader.inputs, augment)


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "bytes_of_a_picture"),
    [
        ({"normalize": IMAGENET}, 297),
        ({"normalize": IMAGENET, "stored": (3, 9, 11)}, 297),
        ({"normalize": IMAGENET, "shape": INTERLEAVED}, 297),
        ({"normalize": IMAGENET, "stored": (9, 11)}, 99),
        slow({"normalize": IMAGENET, "stored_type": "u2", "dtype": BF16}, 594),
        ({"image_size": (5, 7)}, 105),
        ({"stored": (9, 11, 4)}, 1188),  # The host lays these over white.
        ({"stored_type": "f4", "shape": INTERLEAVED}, 1188),
        slow({"dtype": "u1"}, 297),
        slow({"dtype": "u1", "stored_type": "u2", "stored": (9, 11)}, 198),
        slow({"dtype": "f2", "normalize": ((0.5,), (0.25,))}, 297),
        slow({"dtype": "f8", "normalize": ((0.5,), IMAGENET[1])}, 297),
    ],
)
def test_a_batch_has_the_hosts_bits(options, bytes_of_a_picture, seen, monkeypatch):
    monkeypatch.setattr(feeding, "PIECE_BYTES", 700)
    feeder, on_host = feeder_of(**options)
    orders = [(ROWS, None), (ROWS[:2], None), (ROWS, Augmentation(("flip", "color"), 0, 1))]
    with feeder.batches(orders) as batches:
        for order, (feeds, labels) in zip(orders, batches, strict=True):
            inputs, wanted = on_host(*order)
            expected = inputs["x"]
            assert (feeds["x"].shape, feeds["x"].dtype) == (expected.shape, expected.dtype)
            assert feeds["x"].get().tobytes() == expected.tobytes()
            assert np.array_equal(labels, wanted)
    if seen:
        ahead = [event for event in seen("upload") if event.stream != 0]
        assert sum(event.bytes for event in ahead) == 12 * bytes_of_a_picture
        assert all(event.pinned for event in ahead)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("missing", "fault"),
    [
        (None, None),
        ("the kernel's", r"argument 1 of convert_elements.* does not wait for a write"),
        ("the next upload's", r"this upload on stream \d+ does not wait for a read"),
        ("the host's", "changed pinned memory before its upload had ended"),
    ],
)
def test_each_wait_is_needed(missing, fault, cupy, monkeypatch):
    from ortgrad.kernels.cuda.runtime.arrays import Upload
    from ortgrad.kernels.cuda.runtime.pinned import PinnedStream
    from simulator import driver

    if missing == "the kernel's":
        unrecorded = property(lambda _: cupy.cuda.Event(), lambda *_: None)
        monkeypatch.setattr(Upload, "_ended", unrecorded, raising=False)
    elif missing == "the next upload's":
        monkeypatch.setattr(PinnedStream, "wait_for", lambda *_: None)
    elif missing == "the host's":
        monkeypatch.setattr(cupy.cuda.Event, "done", True)
    feeder, _ = feeder_of(normalize=IMAGENET)
    cupy.cuda.runtime.deviceSynchronize()
    cupy.get_default_memory_pool().free_all_blocks()
    _held = [feeder.batch(rows) for rows in (ROWS, ROWS[::-1])]
    cupy.cuda.runtime.deviceSynchronize()
    if missing:
        with pytest.raises(Exception, match=fault):
            raise driver.take_faults()[0]


@pytest.mark.simulated
def test_training_uploads_bytes_during_the_previous_step(seen, monkeypatch):
    """The first step is held back until a later batch is going up, and the model is the same."""
    from ortgrad.kernels.cuda.runtime.provider import get_device

    stepping, uploaded = threading.Event(), threading.Event()
    step, start = Trainer.step, Feeder._start

    def waiting_step(*arguments):
        stepping.set()
        assert uploaded.wait(60)
        return step(*arguments)

    def late_start(self, order):
        is_later = order[1] is not None and order[1].step > 0
        assert not is_later or stepping.wait(60)
        finish = start(self, order)
        if is_later:
            uploaded.set()
        return finish

    text = (
        "(float[N, 3, 5, 5] x) => (float[N, 3] y) { f = Flatten(x) y = Gemm<transB = 1>(f, w, b) }"
    )
    onnx.save(parse(text, w=normal(3, 75), b=normal(3)), "model.onnx")
    flags = "--device cuda --steps 3 --batch-size 8 --normalize imagenet --augment flip"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", waiting_step)
        patch.setattr(Feeder, "_start", late_start)
        train(flags)
    (kernels,) = {each.stream for each in seen("launch") if "convert" not in each.expression}
    ahead = [each for each in seen("upload") if each.stream == get_device(0).ahead.stream.ptr]
    assert kernels not in {each.stream for each in ahead} and all(each.pinned for each in ahead)
    assert [each.bytes for each in ahead].count(8 * 5 * 5) >= 3

    def on_the_host(self, examples, inputs, gpu, make=Feeder.__init__, **options):
        make(self, examples, inputs, None, **options)

    monkeypatch.setattr(Feeder, "__init__", on_the_host)
    train(f"{flags} -o host.onnx")
    assert files("out.onnx") == files("host.onnx")


@pytest.mark.slow
def test_masks_are_uploaded_too_and_the_other_commands_agree_with_the_cpu(seen):
    random = np.random.default_rng(0)
    np.savez(
        "data.npz",
        x=random.integers(0, 256, (8, 5, 7, 3), "u1"),
        y=random.integers(0, 3, (8, 5, 7)),
    )
    text = "(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Conv(x, w) }"
    onnx.save(parse(text, w=normal(3, 3, 1, 1)), "model.onnx")
    train("--device cuda --steps 2 --batch-size 4")
    assert not seen or 4 * 5 * 7 * 8 not in {each.bytes for each in seen("download")}
    for command in ("evaluate out.onnx --data data.npz", "predict out.onnx data.npz"):
        results = [
            CliRunner().invoke(main, f"{command} --device {device}") for device in ("cuda", "cpu")
        ]
        assert results[0].exit_code == 0
        assert results[0].stdout == results[1].stdout.replace("predicted-2", "predicted")
    assert files("predicted/data-7.png") == files("predicted-2/data-7.png")


@pytest.mark.parametrize("pinned", [False, True])
def test_the_source_of_a_large_upload_may_change_at_once(pinned, cupy, seen, monkeypatch):
    from ortgrad.kernels.cuda.runtime import pinned as module

    monkeypatch.setattr(module, "CHUNK_BYTES", 512)
    monkeypatch.setattr(module, "MOST_BYTES_UNDER_WAY", 1024)
    line, values = module.PinnedStream(0), np.arange(1000, dtype=np.int32)
    source = line.pinned([1000], np.int32) if pinned else np.empty(1000, np.int32)
    source[:] = values
    with line.stream:
        target = cupy.empty(1000, np.int32)
        line.upload(target.data.ptr, source.ctypes.data, source.nbytes)
        source[:] = 0
        if seen:
            assert [each.bytes for each in seen("upload")] == (
                [4000] if pinned else [512] * 7 + [416]
            )
            assert len(seen("synchronize")) == (1 if pinned else 6)
        assert np.array_equal(target.get(), values)


def test_arrays_on_the_gpu_come_in_by_dlpack_and_in_any_order(cupy, seen):
    x, w = ints((2, 3, 6, 6)), ints((3, 3, 3, 3))
    with cupy.cuda.Stream(non_blocking=True):
        there, filters = cupy.asarray(x), Foreign(cupy.asarray(w))
        for view in (lambda a: a, lambda a: a.transpose(0, 1, 3, 2), lambda a: a[::-1, :, 1:]):
            y = ops.conv_fprop(Foreign(view(there)), filters)
            assert np.array_equal(y.get(), ops.conv_fprop(view(x), w, device="cpu"))
    assert not seen or len(seen("download")) == 3
    with pytest.raises(InputError, match="'x' is on a GPU, but the session runs on the CPU"):
        InferenceSession(linear(), device="cpu").run(
            None, {"x": Foreign(cupy.asarray(normal(2, 5)))}
        )


def test_a_new_thread_can_convert_an_array_with_a_kernel_that_is_loaded(cupy):
    from ortgrad.kernels.cuda.runtime.arrays import converted

    x = ints((13, 17))
    there = cupy.asarray(x)
    converted(there[:2].T, x.dtype)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert np.array_equal(pool.submit(converted, there.T, x.dtype).result().get(), x.T)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "command",
    [
        "evaluate model.onnx --data data.npz",
        slow("train model.onnx --data data.npz -o out.onnx --steps 2"),
        slow("validate --precision fp32"),
    ],
)
def test_a_command_on_the_second_gpu_opens_no_context_on_the_first(command, cupy, monkeypatch):
    from ortgrad.tools.validate import suite
    from simulator import driver

    text = "(float[N, 3, 5, 5] x) => (float[N, 75] y) { r = Relu(x) y = Flatten(r) }"
    onnx.save(parse(text) if "train" not in command else classifier(channels=3), "model.onnx")
    monkeypatch.setattr(suite, "BUILTIN_MODELS", {})
    monkeypatch.setattr(suite, "kernel_tour", lambda: linear())
    gc.collect()
    with cupy.cuda.Device(0):  # This undoes the command's choice.
        driver.opened.clear()
        result = CliRunner().invoke(main, f"{command} --device cuda:1", catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert driver.opened == {1}


@pytest.mark.simulated
def test_listing_the_gpus_opens_no_context(cupy, monkeypatch):
    from simulator import driver

    monkeypatch.delattr(cupy.cuda, "Device")  # It would answer from its cache.
    gc.collect()
    driver.opened.clear()
    assert "cuda:1 (sm_" in CliRunner().invoke(main, "info", catch_exceptions=False).output
    assert not driver.opened


LABELS = np.array([2, -100, 0, 1, 1, 2])
SOFT = np.eye(3, dtype=np.float32)[LABELS % 3] * (LABELS >= 0)[:, None]


@pytest.mark.parametrize(
    ("options", "target", "wrong", "message"),
    [
        ({}, LABELS, 3, "label 3 is out of range"),
        slow({"accumulate": 2, "class_weights": [1, 2, 4]}, LABELS.astype("i4"), -1, "label -1 is"),
        slow({"accumulate": 2}, LABELS, 2**40, "is out of range"),
        slow({"accumulate": 2}, SOFT, 0.5, "some add up to 1.5"),
        slow({"loss": "binary_cross_entropy"}, SOFT.astype("u1"), 2, r"spans \[0, 2\]"),
    ],
)
def test_a_target_on_the_gpu_is_checked_there(options, target, wrong, message, cupy, seen):
    x, there = normal(6, 5), cupy.asarray(target)
    ours, hosts = (Trainer(linear(), device="cuda", **options) for _ in range(2))
    for size in (6, 3):
        expected = hosts.step(x[:size], target[:size])
        up, down = (len(seen(kind)) if seen else 0 for kind in ("upload", "download"))
        assert ours.step(x[:size], Foreign(there[:size])) == expected
        if seen and size == 3:  # The first step also builds sessions.
            assert {each.bytes for each in seen("download")[down:]} <= {4, 8}
            assert sum(each.bytes for each in seen("upload")[up:]) < x[:3].nbytes + 12
    assert bits(ours.weights()) == bits(hosts.weights())
    damaged = target.copy()
    damaged.flat[0] = wrong
    with pytest.raises(InputError, match=message):
        ours.step(x, cupy.asarray(damaged))


def test_a_batch_of_ignored_labels_on_the_gpu_is_skipped(cupy):
    with pytest.warns(TrainingWarning, match="all its labels are ignored"):
        Trainer(linear(), device="cuda").step(normal(6, 5), cupy.asarray(np.full(6, -100)))
