"""Augmentation, batches that are prepared ahead, and data that stays on disk."""

import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ortgrad import InputError
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.tools.data import rows
from ortgrad.tools.data.augment import Augmentation
from ortgrad.tools.data.examples import make_examples
from ortgrad.tools.data.npz import archive
from ortgrad.tools.data.prefetch import prefetched
from support.reading import read_data, save
from support.train_command import files, train, workplace  # noqa: F401

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

ALL = ("flip", "crop", "rotate", "color")
RANDOM = np.random.default_rng(0)
PHOTOS = RANDOM.integers(0, 256, (6, 12, 16, 3), np.uint8)
LABEL = TensorInfo("target", np.dtype(np.int64), ("n",))


def augmented(kinds, pictures, targets=None, step=0, seed=0):
    numbers = np.arange(len(pictures))
    return Augmentation(kinds, seed, step).apply(
        numbers, pictures, numbers if targets is None else targets
    )


def test_an_examples_change_depends_on_the_seed_the_step_and_itself_alone():
    np.savez("data.npz", x=PHOTOS, y=np.arange(6) % 2)
    made, source, _ = read_data("data.npz")
    examples = make_examples(source, None, made.form, LABEL)

    def batch(chosen, seed=1, step=2):
        return examples.batch(np.array(chosen), made.inputs, Augmentation(ALL, seed, step))[0]["x"]

    whole = batch(range(6))
    assert np.array_equal(batch([4, 1]), whole[[4, 1]])
    for other in (batch(range(6), seed=2), batch(range(6), step=3)):
        assert (other != whole).any((1, 2, 3)).all()
    assert examples.raw_batch(np.arange(2), Augmentation(ALL, 1, 2))[0]["x"].dtype == np.uint8
    assert np.array_equal(source.inputs["x"].whole(), PHOTOS)


def test_about_half_are_flipped_and_nothing_else_happens():
    pictures, _ = augmented(["flip"], PHOTOS[:1].repeat(100, 0))
    same, flipped = ((pictures == each).all((1, 2, 3)) for each in (PHOTOS[0], PHOTOS[0, :, ::-1]))
    assert (same ^ flipped).all() and 35 <= flipped.sum() <= 65


@pytest.mark.parametrize("kinds", [["flip"], ["crop"], ["rotate"], ALL[:3]])
@pytest.mark.parametrize("stride", [1, 2])
def test_masks_move_with_their_pictures(kinds, stride):
    """Each pixel holds its own centre, and each label the number of its cell."""
    height, width = 24 // stride, 40 // stride
    centres = np.moveaxis(np.mgrid[:24, :40] + 0.5, 0, 2)[None].repeat(8, 0)
    cells = np.arange(height * width).reshape(1, height, width).repeat(8, 0)
    pictures, masks = augmented(kinds, centres, cells)
    seen = pictures.reshape(8, height, stride, width, stride, 2).mean((2, 4))
    labelled = (np.stack(np.divmod(masks, width), -1) + 0.5) * stride
    assert np.abs(seen - labelled).max() <= stride / 2 + 1e-4
    assert (masks != cells).any()
    if stride == 1:
        planes = np.moveaxis(centres, 3, 1).astype(np.float32)
        assert np.array_equal(np.moveaxis(augmented(kinds, centres, planes)[1], 1, 3), pictures)


def test_a_turn_keeps_lengths_and_is_at_most_15_degrees():
    centres = np.moveaxis(np.mgrid[:20, :40] + 0.5, 0, 2)[None].repeat(40, 0)
    pictures, _ = augmented(["rotate"], centres)
    down, across = (pictures[:, 10, 21] - pictures[:, 10, 20]).T
    np.testing.assert_allclose(np.hypot(down, across), 1, atol=1e-5)
    angles = np.degrees(np.arctan2(down, across))
    assert -15 <= angles.min() < -10 and 10 < angles.max() <= 15


def test_every_depth_changes_alike_and_the_fourth_channel_keeps_its_values():
    pictures = np.concatenate([PHOTOS // 2 + 50, PHOTOS[..., :1]], 3)
    expected = augmented(ALL, pictures / 255)[0]
    for deep in (pictures, pictures * np.uint16(257)):
        white, (result, _) = np.iinfo(deep.dtype).max, augmented(ALL, deep)
        # Pillow truncates a turned byte, the colour's gain is under 2, and the result is rounded.
        np.testing.assert_allclose(result / white, expected.clip(0, 1), atol=2.5 / white + 1e-6)
    recoloured, targets = augmented(["color"], pictures, pictures)
    assert np.array_equal(recoloured[..., 3], pictures[..., 3]) and (targets == pictures).all()
    assert (recoloured != pictures).any((1, 2, 3)).all()


def test_targets_that_are_no_map_are_not_moved_silently():
    with pytest.raises(InputError, match="no map of pictures of 12x16"):
        augmented(["flip"], PHOTOS, np.zeros((6, 10, 4)))


def test_an_augmented_run_resumes_to_the_same_bits():
    flags = "--augment color,rotate,crop,flip --schedule constant --batch-size 8"
    train(f"{flags} --steps 6 -o whole.onnx")
    train(f"{flags} --steps 3")
    train("--resume --steps 6 --threads 2")
    train("--schedule constant --batch-size 8 --steps 6 -o plain.onnx")
    assert files("out.onnx") == files("whole.onnx") != files("plain.onnx")
    assert "but this run began with" in train("--resume --augment flip", 2).stderr
    assert "'blur' is not one of flip" in train("--augment blur", 2).stderr


def test_results_are_prepared_ahead_in_order_and_within_bounds():
    started = [threading.Event() for _ in range(100)]

    def prepare(item):
        started[item].set()
        assert threading.current_thread() is not threading.main_thread()
        return 10 // (5 - item)

    with prefetched(prepare, range(100), threads=2) as results:
        assert next(results) == 2
        assert started[3].wait(30) and not started[4].is_set()
        assert [next(results) for _ in range(4)] == [2, 3, 5, 10]
        with pytest.raises(ZeroDivisionError):
            next(results)
    assert not started[9].is_set()
    assert not any(thread.name.startswith("ortgrad-data") for thread in threading.enumerate())


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(rows, "machine_memory", lambda: 2**12)
    monkeypatch.setattr(archive, "_TRANSPOSED_BYTES", 2**12)
    for module in (rows, archive):
        monkeypatch.setattr(module, "CHUNK_BYTES", 2**12)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_an_array_on_disk_equals_one_in_memory(write, order, request):
    write("data.npz", y=np.arange(6) % 2, x=np.asarray(PHOTOS * np.uint16(9), ">u2", order=order))

    def read():
        made, source, _ = read_data("data.npz")
        examples = make_examples(source, None, made.form, LABEL)
        return examples.batch(np.array([5, 0, 1, 1, 3]), made.inputs)[0]["x"], examples.checksum()

    expected = read()
    request.getfixturevalue("little_memory")
    np.testing.assert_equal(read(), expected)


@pytest.mark.parametrize("data", ["stored.npz", "compressed.npz", "set"])
def test_memory_holds_only_a_small_part_of_the_data(data, little_memory):
    x, y = np.zeros((200, 128, 128, 3), np.uint8), np.zeros((200, 128, 128), np.uint8)
    np.savez("stored.npz", x=x, y=y)
    np.savez_compressed("compressed.npz", x=x, y=y)
    for index in range(200 if data == "set" else 0):
        save(x[0, :2, :2], f"set/{index % 2}/{index}.png")
    target = LABEL if data == "set" else TensorInfo("target", LABEL.dtype, ("n", "h", "w"))

    def read():
        made, source, _ = read_data(data, image_size=(128, 128))
        examples = make_examples(source, ["0", "1"], made.form, target)
        return source, examples.checksum(), examples.batch(np.array([7, 199]), made.inputs)

    _first = read()  # This imports modules and interns names, which are no part of the data.
    tracemalloc.start()
    try:
        read()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 5
    finally:
        tracemalloc.stop()


def test_a_large_array_that_is_damaged_or_changes_is_refused(little_memory):
    np.savez("data.npz", x=PHOTOS, y=np.arange(6))
    pictures, content = read_data("data.npz")[1].inputs["x"], Path("data.npz").read_bytes()
    Path("data.npz").write_bytes(content.replace(PHOTOS[5].tobytes(), PHOTOS[0].tobytes()))
    os.utime("data.npz", (0, 0))
    with pytest.raises(InputError, match="changed while in use"):
        pictures.whole()
    with pytest.raises(InputError, match=r"array 'x': .* damaged"):
        read_data("data.npz")
