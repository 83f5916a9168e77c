"""What a model is given, what it records of that, and what a released run keeps."""

import json
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from ortgrad import InputError
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.tools.data.examples import make_examples
from ortgrad.tools.data.labels import class_names
from ortgrad.tools.data.record import Preprocessing, Record
from support.reading import read_data, reader, save
from support.train_command import pictures, recorded, train, workplace  # noqa: F401

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

RGBA = np.random.default_rng(0).integers(0, 256, (6, 8, 4), np.uint8)
RGB = RGBA[..., :3]
LABEL = TensorInfo("target", np.dtype(np.int64), ("n",))
# This says that the picture is turned, and gives its resolution as text.
BAD_EXIF = b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)


def given(data, *arguments, **options):
    made, source, _ = read_data(data, *arguments, **options)
    return made.form.batch(source.inputs["x"].whole())


def predicted_from(name, record):
    made = reader(record=record)
    with made.read_pictures([Path(name)]) as found:
        return made.form.batch(np.stack([picture.pixels for picture in found]))


def test_a_model_that_takes_bytes_gets_the_files_bytes():
    save(RGB, "set/a/1.png")
    for index, x in enumerate([RGB, RGB / 255, RGB.astype(int), RGB * np.uint16(257)]):
        np.savez(f"{index}.npz", x=x[None], y=[0])
    for data in ("set", "0.npz", "1.npz", "2.npz", "3.npz"):
        batch = given(data, ("n", "h", "w", 3), dtype="u1")
        assert batch.dtype == np.uint8 and np.array_equal(batch[0], RGB), data
    with pytest.raises(InputError, match="the model takes uint8"):
        given("set", dtype="u1", normalize=((0.5,), (0.5,)))


def test_a_fourth_channel_is_data():
    save(RGBA, "set/a/1.png")
    save(RGB, "set/a/2.png")
    first, second = np.rint(given("set", ("n", 6, 8, 4)) * 255)
    assert np.array_equal(first, RGBA) and np.array_equal(second, np.insert(RGB, 3, 255, 2))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiffs_fourth_band_need_not_be_alpha(compression):
    save(Image.frombytes("RGBX", (8, 6), RGBA.tobytes()), "set/a/1.tif", compression=compression)
    for channels in (3, 4):
        assert np.array_equal(
            np.rint(given("set", ("n", 6, 8, channels))[0] * 255), RGBA[..., :channels]
        )


def test_both_layouts_are_normalised_alike():
    save(RGB, "set/a/1.png")
    mean, std = (0.1, 0.2, 0.3), (0.5, 1.0, 2.0)
    last, first = (given("set", s, normalize=(mean, std)) for s in (("n", 6, 8, 3), ("n", 3, 6, 8)))
    assert np.array_equal(last, first.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(last[0], (RGB / 255 - mean) / std, atol=1e-6)


def test_float_files_keep_their_values_but_do_not_mix_with_another_scale():
    values = RGB[..., 0] * np.float32(7) - 900
    save(values, "set/a/1.tif")
    assert np.array_equal(given("set", ("n", 1, 6, 8))[0, 0], values)
    save(RGB, "set/a/2.png")
    with pytest.raises(InputError, match=r"1\.tif: its values lie outside 0 to 1, but .*2\.png"):
        given("set")


def test_a_picture_with_bad_exif_is_kept_and_turned():
    save(np.rot90(RGB), "set/a/1.png", exif=BAD_EXIF)
    assert np.array_equal(np.rint(given("set", ("n", 6, 8, 3))[0] * 255), RGB)


def test_a_tuned_model_keeps_its_preprocessing_unless_a_flag_replaces_it():
    train("--steps 1 --normalize imagenet --image-size 6x4 -o first.onnx")
    Path("first.onnx").replace("model.onnx")
    before = recorded("pictures", "model.onnx")
    train("--steps 1")
    assert recorded("pictures") == before and before["size"] == [6, 4]
    train("--steps 1 --normalize 0/1")
    assert recorded("pictures") == {"size": [6, 4], "mean": [0], "std": [1]}


def test_files_are_put_on_the_scale_that_the_model_was_trained_on():
    (x, y), expected = pictures(40), RGB.transpose(2, 0, 1)[None]
    save(RGB, "photo.png")
    records = {}
    for white, values in {255: x.astype(float), 1: x / 255, None: x / 64 - 2}.items():
        np.savez(f"{white}.npz", x=values, y=y)
        made = read_data(f"{white}.npz", image_size=(6, 8))[0]
        made.record(None).write(metadata := {})
        records[white] = Record.read(metadata)
        assert json.loads(metadata["ortgrad.pictures"]).get("white", 1) == white
    assert np.array_equal(predicted_from("photo.png", records[255]), expected)
    assert np.array_equal(predicted_from("photo.png", records[1]), expected / np.float32(255))
    with pytest.raises(InputError, match=r"photo\.png: .* cannot be scaled"):
        predicted_from("photo.png", records[None])
    with pytest.raises(InputError, match="the model records pictures from 0 to 1"):
        reader(record=records[1]).read_held_out(Path("255.npz"))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("classes", '"cat"'),
        ("classes", "[1]"),
        ("pictures", "{"),
        ("pictures", '{"size": [2, 0], "mean": [0], "std": [1]}'),
        ("pictures", '{"size": [2, 2], "mean": [NaN], "std": [1]}'),
        ("masks", '{"values": [0, 3], "void": null, "palette": ["#000000"]}'),
    ],
)
def test_a_damaged_record_is_refused(key, text):
    model = onnx.load("model.onnx")
    onnx.helper.set_model_props(model, {f"ortgrad.{key}": text})
    onnx.save(model, "model.onnx")
    assert f"entry 'ortgrad.{key}' is damaged" in train(status=2).stderr


def test_one_hot_maps_become_labels_and_probabilities_stay():
    labels, x = RGB[None, ..., 0] % 3, RGB[None]
    maps = TensorInfo("target", LABEL.dtype, ("n", "h", "w"))
    for y, wanted, expected in [
        (np.eye(3)[labels], maps, labels),
        (np.eye(3)[labels].transpose(0, 3, 1, 2), maps, labels),
        ([[0.25, 0.75]], LABEL, [[0.25, 0.75]]),
    ]:
        np.savez("data.npz", x=x, y=y)
        made, source, _ = read_data("data.npz")
        assert np.array_equal(
            make_examples(source, None, made.form, wanted).targets.whole(), expected
        )


def test_an_arrays_masks_are_resized_with_its_pictures():
    np.savez("data.npz", x=RGB[None], y=RGB[None, ..., 0] % 3)
    made, source, _ = read_data("data.npz", image_size=(12, 16))
    maps = TensorInfo("target", LABEL.dtype, ("n", "h", "w"))
    (labels,) = make_examples(source, None, made.form, maps, output_size=(12, 16)).targets.whole()
    assert np.array_equal(labels, (RGB[..., 0] % 3).repeat(2, 0).repeat(2, 1))


def test_a_released_run_keeps_its_examples_their_order_and_their_checksum():
    split = unicodedata.normalize("NFD", "été")
    save(RGB, f"set/{split}/1.png")
    save(RGB[::-1], "set/hiver/1.png")
    save(RGB, "set/hiver/exif.png", exif=BAD_EXIF)
    save(np.float32(RGB[..., 0]), "set/hiver/range.tif")
    made, source, _ = read_data("set", first_edition=True)
    examples = make_examples(source, class_names(source), made.form, LABEL)
    stored = np.stack([RGB, RGB[::-1]]) * np.uint16(257), np.arange(2), np.arange(2)
    assert examples.checksum() == zlib.crc32(b"".join(each.tobytes() for each in stored))


def test_a_recorded_size_yields_to_one_that_the_model_fixes():
    save(RGB, "set/a/1.png")
    record = Record(pictures=Preprocessing((2, 2), None, 1))
    assert given("set", ("n", 3, 5, "w"), record=record).shape == (1, 3, 5, 2)
