"""The .npz files and folders of pictures that people bring to `ortgrad train`."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

from ortgrad.tools.data.folders.decoding import typical_size
from ortgrad.tools.data.pictures import PictureFormat, channel_axis
from support.reading import read_data, save
from support.train_command import files, pictures, recorded, train, workplace  # noqa: F401
from support.training import classifier

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

X, Y = pictures(40)
COLOURED = X[..., None].repeat(3, 3)
RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = RGB[..., 0]


def read(channels=3, size=(4, 6)):
    """What the model would be given, with the channels last."""
    reader, source, _ = read_data("set", ("n", channels, *size))
    return reader.form.batch(source.inputs["x"].whole()).transpose(0, 2, 3, 1)


def test_every_way_to_write_an_npz_trains_alike():
    names = np.array(["ant", "bee", "cat"])
    variants = [
        {"images": COLOURED, "labels": Y[:, None].astype(np.uint8), "comment": "unused"},
        {"train_images": COLOURED.transpose(0, 3, 1, 2), "train_labels": np.eye(3)[Y]},
        {"X": np.asfortranarray(X / np.float32(255)), "Y": Y.astype(">f8")},
        {"x": (X.astype(np.uint16) * 257).astype(">u2")[:, None], "y": Y.astype(np.int16)},
        {"x": np.insert(COLOURED, 3, 255, 3), "y": Y},
    ]
    train("--steps 1 -o plain.onnx")
    for arrays in variants:
        np.savez_compressed("data.npz", **arrays)
        train("--steps 1")
        assert files("out.onnx") == files("plain.onnx"), list(arrays)

    np.savez("data.npz", x=X, y=Y, class_names=names)
    train("--steps 1 -o plain.onnx")
    np.savez("data.npz", x=X, y=names[Y].astype("S"))
    train("--steps 1")
    assert files("out.onnx") == files("plain.onnx") and recorded("classes") == names.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "must hold the arrays x and y, but has 'a', 'b'"),
        ({"x": X, "y": Y[1:]}, "'x': it has 40 examples, but there are 39 targets"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": np.where(X.max() == X, np.nan, X), "y": Y}, "'x': it holds NaN"),
        ({"x": X, "y": Y.astype(object)}, "pickled objects"),
        ({"x": X.astype(str), "y": Y}, "must hold real numbers"),
        ({"x": X.reshape(40, 25), "y": Y}, "pictures must have shape"),
        ({"x": np.zeros((40, 5, 5, 5)), "y": Y}, "the model takes 3 channel(s)"),
        ({"x": X, "y": Y + 0.5}, "whole numbers"),
        ({"x": X, "y": np.ones((40, 3))}, "one-hot rows"),
        ({"x": X, "y": np.append(Y[1:], 6)}, "--classes 7 would fit"),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y - 1}, "label -1 is out of range"),
        ({"x": X, "y": Y, "x_val": X}, "'x_val' has no targets"),
        ({"x": X, "y": ["a"] * 40}, "only one class"),
        ({"x": X, "y": Y.astype(str), "x_val": X, "y_val": ["z"] * 40}, "no class named 'z'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_npz_is_refused(arrays, message):
    np.savez("data.npz", **arrays)
    error = train(status=2).stderr
    assert error.startswith("Error: data.npz: ") and message in error


def test_colour_modes_depths_and_rotations():
    palette, turned = Image.fromarray(GREY % 2).convert("P"), Image.Exif()
    palette.putpalette([255, 0, 0, 0, 0, 255])
    turned[ExifTags.Base.Orientation] = 6
    odd, deep = (GREY % 2)[..., None], GREY.astype(np.uint16) * 16 + 1
    holes = np.dstack([RGB, 255 * odd])
    cases = {
        "rgb.PNG": (RGB, {}, RGB / 255),
        "misnamed.jpg": (RGB, {"format": "BMP"}, RGB / 255),
        "grey.png": (GREY, {}, GREY[..., None] / 255),
        "bits.png": (GREY % 2 == 1, {}, odd),
        "rgba.png": (holes, {}, np.where(odd, RGB / 255, 1)),
        "la.png": (holes[..., 2:].copy(), {}, np.where(odd, RGB[..., 2:] / 255, 1)),
        "palette.gif": (palette, {}, np.where(odd, [0, 0, 1], [1, 0, 0])),
        "clear.png": (palette, {"transparency": 0}, np.where(odd, [0, 0, 1], 1)),
        "deep.png": (deep, {}, deep[..., None] / 65535),
        "deep.pgm": (deep, {}, deep[..., None] / 65535),
        "deep.tif": (deep.astype(">u2"), {}, deep[..., None] / 65535),
        "float.tif": (GREY / np.float32(255), {}, GREY[..., None] / 255),
        "cmyk.tif": (Image.fromarray(RGB).convert("CMYK"), {}, RGB / 255),
        "turned.webp": (np.rot90(RGB), {"exif": turned, "lossless": True}, RGB / 255),
    }
    for name, (image, options, _) in cases.items():
        save(image, f"set/a/{name}", **options)
    for name, colour, grey in zip(sorted(cases), read(), read(channels=1), strict=True):
        expected = np.broadcast_to(cases[name][2], RGB.shape)
        np.testing.assert_allclose(colour, expected, atol=1e-7, err_msg=name)
        luma = expected @ [0.299, 0.587, 0.114]  # Kept in 16 bits.
        np.testing.assert_allclose(grey[..., 0], luma, atol=2.0**-16, err_msg=name)


def test_float_transparency_on_another_scale_is_refused():
    form = PictureFormat(3, (1, 1), channels_last=True, normalize=None)
    assert form.batch(np.full((1, 1, 1, 4), 0.5)).tolist() == [[[[0.75] * 3]]]
    with pytest.raises(ValueError, match="transparency"):
        form.batch(np.full((1, 1, 1, 4), 255.0))


def test_files_and_arrays_are_resized_as_pillow_does():
    save(RGB, "set/a/1.png")
    expected = np.asarray(Image.fromarray(RGB).resize((9, 3), Image.Resampling.BILINEAR)) / 255
    form = PictureFormat(3, (3, 9), True, None)
    for result in (read(size=(3, 9)), form.batch(RGB[None])):
        np.testing.assert_allclose(result[0], expected, atol=1e-7)
    # In 8 bits each of the two passes rounds.
    np.testing.assert_allclose(form.batch(RGB[None] / 255)[0], expected, atol=1 / 255)
    save(np.zeros((448, 672), np.uint8), "large/a/1.png")
    assert typical_size([Path("set/a/1.png")]) == (4, 6)
    assert typical_size([Path("large/a/1.png")]) == (224, 336)


@pytest.mark.parametrize(
    ("shape", "channels_last", "result"),
    [
        ((2, 3, 9, 1), False, (2, 9, 1, 3)),
        ((2, 3, 9, 3), False, (2, 9, 3, 3)),
        ((2, 3, 9, 3), True, (2, 3, 9, 3)),
        ((2, 1, 9, 8), True, (2, 9, 8, 1)),
    ],
)
def test_where_the_channels_are_taken_to_be(shape, channels_last, result):
    assert np.moveaxis(np.zeros(shape), channel_axis(shape, 3, channels_last), 3).shape == result


def test_a_folder_with_all_that_does_not_belong_in_it():
    for index, (x, y) in enumerate(zip(*pictures(12), strict=True)):
        name = ["dark", "dark/deeper", "très clair"][y]
        save(np.kron(x, np.ones((1 + index % 2, 2), np.uint8)), f"set/{name}/{index}.jpg")
    save(RGB, "set/.thumbnails/1.png")
    save(RGB, "set/cover.png")
    save(np.full((4, 6), np.nan, np.float32), "set/dark/range.tif")
    Path("set/empty").mkdir()
    Path("set/dark/cut.jpg").write_bytes(next(Path("set/dark").glob("*.jpg")).read_bytes()[:-9])
    Path("set/dark/notes.txt").write_text("not a picture")
    Path("set/dark/.DS_Store").touch()
    Path("set/dark/nothing.png").touch()
    Path("set/dark/loop").symlink_to(".")
    Path("set/dark/gone.png").symlink_to("absent")
    os.mkfifo("set/dark/pipe.png")

    told = train("--data set --steps 1 --val-split 0.25 --image-size 6").stderr.splitlines()
    assert told[: told.index("Training 250 weights in 5 tensors.")] == [
        "Warning: set: skipped 1 file (outside any class's folder): cover.png",
        "Warning: set: skipped 1 file (damaged or too large): dark/cut.jpg",
        "Warning: set: skipped 2 files (not a regular file): dark/gone.png, dark/pipe.png",
        "Warning: set: skipped 2 files (not a picture of a known format): "
        "dark/notes.txt, dark/nothing.png",
        "Warning: set: skipped 1 file (it holds NaN or infinity): dark/range.tif",
        "Warning: set/empty holds no picture, so it is not a class",
        "Replacing the model's last layer, because set has 2 classes.",
        "Training on 9 examples at 6x6 for 1 step of 9; 3 held out.",
    ]
    assert recorded("classes") == ["dark", "très clair"]
    assert "Resuming after step 1" in train("--data set --resume --steps 2").stderr
    assert "--classes is 3, but set has 2 classes" in train("--data set --classes 3", 2).stderr


def test_validation_classes_are_matched_by_name():
    for name, shade in {"train/a": 0, "train/b": 255, "train/c": 128, "val/b": 255}.items():
        save(np.full((3, 3), shade, np.uint8), f"set/{name}/1.png")
    assert "accuracy 100.00%" in train("--data set --steps 60 --lr 0.05").stdout.splitlines()[-2]
    assert recorded("classes") == ["a", "b", "c"]
    for name in ("train", "bus"):
        save(RGB, f"vehicles/{name}/1.png")
    assert read_data("vehicles")[1].targets.whole().tolist() == ["bus", "train"]


def test_pictures_that_cannot_be_made_are_refused(monkeypatch):
    save(RGB, "set/a/1.png")
    monkeypatch.setattr("ortgrad.opset.core.memory.machine_memory", lambda: 2**20)
    assert "preparing 1 picture of 999x999" in train("--data set --image-size 999", status=2).output
    onnx.save(classifier(channels=4), "model.onnx")
    assert "its pictures are grey or RGB" in train("--data set", status=2).output
