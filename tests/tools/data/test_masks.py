"""The ways in which a mask's file stands for classes."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

from ortgrad import InputError
from ortgrad.tools.data.masks import VOID, nearest
from ortgrad.tools.data.record import Record
from support.models import parse, run_stock
from support.reading import SEGMENTER, read_data, reader, save
from support.train_command import recorded, train, workplace  # noqa: F401
from support.training import normal

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

DOWN, ACROSS = np.mgrid[:32, :48]
DISC = (DOWN - 15) ** 2 + (ACROSS - 17) ** 2 < 120
THREE = np.where(ACROSS > 36, 2, DISC).astype(np.uint8)
EDGED = np.where(DOWN < 3, VOID, THREE.astype(int))
SPECKS = np.where((DOWN % 8 < 3) & (ACROSS % 8 < 3), ACROSS // 8 % 5, 0)
COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [200, 0, 0]])


def paletted(indices, colours=COLOURS):
    image = Image.fromarray(np.asarray(indices).astype(np.uint8))
    image.putpalette(np.resize(colours, (256, 3)).tobytes())
    return image


def as_jpeg(array):
    Image.fromarray(array).save(file := io.BytesIO(), "JPEG")
    return Image.open(file)


def smoothed(array):
    large = Image.fromarray(array).resize((61, 41), Image.Resampling.BILINEAR)
    return large.resize(array.shape[::-1], Image.Resampling.BILINEAR)


def write(*masks, suffix="png", folder="set"):
    for index, mask in enumerate(masks):
        save(THREE * 100, f"{folder}/images/{index}.png")
        save(mask, f"{folder}/masks/{index}.{suffix}")


def read(**options):
    return read_data("set", ("n", 3, 32, 48), SEGMENTER, **options)[1]


@pytest.mark.parametrize(
    ("mask", "labels"),
    [
        (THREE, THREE),
        (THREE + 1, THREE + 1),
        (EDGED.astype(np.uint8), EDGED),
        (EDGED.astype(np.uint16), EDGED),
        (np.uint8(DISC) * 255, DISC),
        (np.uint16(DISC) * 65535, DISC),
        (DISC, DISC),
        (np.uint8([0, 128, 255])[THREE], THREE),
        (np.uint8([0, 38, 75])[THREE], THREE),
        (THREE[..., None].repeat(3, 2), THREE),
        (COLOURS[THREE], THREE),
        (paletted(EDGED, COLOURS[::-1]), EDGED),
        (paletted(~DISC, np.uint8([[255] * 3, [0] * 3])), DISC),
        (np.dstack([0 * THREE, np.uint8(DISC) * 255]), DISC),
        (np.dstack([COLOURS[np.maximum(THREE, 1)], np.uint8(THREE > 0) * 255]), THREE),
        (np.uint8([0, 64, 128, 192, 255])[SPECKS], SPECKS),
        (THREE.repeat(3, 0).repeat(3, 1), THREE),
    ],
)
def test_a_mask_is_read_and_written_back(mask, labels):
    write(mask)
    source = read()
    assert np.array_equal(source.targets.whole()[0], labels)
    assert len(source.class_names) == labels.max() + 1

    Record(masks=source.masks).write(metadata := {})
    form, known = Record.read(metadata).masks, labels != VOID
    assert form == source.masks
    written, original = form.image(np.maximum(labels, 0), (32, 48)), Image.open("set/masks/0.png")
    if original.mode in ("L", "I;16", "P") and form.values != (0, 255) and original.height == 32:
        assert written.mode == original.mode or original.mode == "I;16"
        assert np.array_equal(np.asarray(written)[known], np.asarray(original)[known])
    write(written, folder="again")
    again = reader(("n", 3, 32, 48), SEGMENTER, Record(masks=form)).read_held_out(Path("again"))
    assert np.array_equal(again.targets.whole()[0][known], labels[known])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("blend", [as_jpeg, smoothed])
def test_blends_of_black_and_white_are_two_classes(blend, suffix):
    write(blend(np.uint8(DISC) * 255).convert("RGB"), 0 * THREE, suffix=suffix)
    source = read()
    assert source.masks.values == (0, 255) and not source.targets.whole()[1].any()
    assert (
        source.targets.whole()[0] != DISC
    ).sum() <= 4  # The disc's four tips are one pixel each.


def test_files_with_palettes_of_their_own_are_read_by_colour():
    write(paletted(THREE), paletted(2 - THREE, COLOURS[::-1]), COLOURS[THREE])
    source = read()
    assert (source.targets.whole() == THREE).all()
    assert source.class_names == ["#000000", "#008000", "#c80000"]


@pytest.mark.parametrize(
    ("masks", "suffix", "message"),
    [
        ([THREE], "jpg", "JPEG has blended"),
        ([np.uint8([0, 128, 255])[THREE]], "jpg", "JPEG has blended"),
        ([smoothed(np.uint8([0, 128, 255])[THREE])], "png", "smoothing has blended"),
        ([COLOURS[THREE]], "jpg", "0.jpg: its colours are blended"),
        ([np.uint8(DISC), np.uint8(DISC) * 255], "png", "some of its masks have 1 and others"),
        ([0 * THREE], "png", "every pixel of its masks is 0"),
        ([np.float32(THREE) / 3], "tif", "whole numbers"),
        ([THREE.T], "png", "none of its pictures and masks can be read"),
    ],
)
def test_unclear_masks_are_refused(masks, suffix, message):
    write(*masks, suffix=suffix)
    with pytest.raises(InputError, match=message):
        read()


def test_validation_masks_follow_the_training_masks():
    write(np.uint8([0, 128, 255])[THREE], folder="set/train")
    write(np.uint8(DISC) * 255, folder="set/val")
    assert np.array_equal(read_data("set", output=SEGMENTER)[2].targets.whole()[0], 2 * DISC)
    write(np.uint8(DISC) * 7, folder="set/val")
    with pytest.raises(InputError, match=r"val/masks/0\.png: 7 is none of the classes 0, 128, 255"):
        read()


def test_the_ignored_index_is_void_whatever_else_it_might_be():
    write(np.uint8([0, 128, 255])[THREE])
    labels = read(ignore_index=128).targets.whole()[0]
    assert np.array_equal(labels, np.array([0, VOID, 1])[THREE])


def test_a_mask_is_turned_with_its_picture_if_only_that_fits():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write(THREE, np.rot90(THREE))
    for index in (0, 1):
        save(np.rot90(THREE * 100), f"set/images/{index}.png", exif=exif)
    assert (read().targets.whole() == THREE).all()


def test_a_list_names_the_classes():
    write(THREE)
    Path("set/classes.txt").write_text("__ignore__\r\nsky\r\n sun \r\n\r\nwall\r\n", "utf-8-sig")
    assert read().class_names == ["sky", "sun", "wall"]
    write(paletted(THREE))
    Path("set/classes.txt").write_text("sky\nsun\nwall\nmoon")
    assert read().masks.image(np.array([[3, 1]])).tobytes() == bytes([3, 1])
    Path("set/classes.txt").write_text("sun\nwall")
    with pytest.raises(InputError, match="it has 2 names, but the masks have 3"):
        read()


@pytest.mark.parametrize("size", [(5, 7), (32, 48), (77, 50)])
def test_resizing_takes_the_pixel_under_each_centre(size):
    centres = [(np.arange(new) + 0.5) * old // new for new, old in zip(size, (32, 48), strict=True)]
    assert np.array_equal(
        nearest(THREE, size), THREE[np.ix_(*(each.astype(int) for each in centres))]
    )


@pytest.mark.parametrize(
    ("body", "width", "flags"),
    [
        ("y = Conv(x, w, b)", 3, "--augment flip,crop"),
        ("y = Conv<strides = [2, 2]>(x, w, b)", 3, ""),
        ("y = Conv(x, w, b)", 1, "--loss binary_cross_entropy"),
    ],
)
def test_a_segmenter_learns_from_folders(body, width, flags):
    text = f"(float[N, 3, H, W] x) => (float[N, {width}, A, B] y) {{ {body} }}"
    onnx.save(parse(text, w=normal(width, 3, 1, 1), b=normal(width)), "model.onnx")
    labels = THREE if width == 3 else np.uint8(DISC)
    for index in range(2):
        save(np.eye(3, dtype=np.uint8)[labels] * 255, f"set/images/{index}.png")
        save(EDGED.astype(np.uint8) if width == 3 else labels * 255, f"set/masks/{index}.png")
    train(f"--data set --steps 40 --lr 0.3 --val-split 0 {flags}")
    x = np.eye(3, dtype=np.float32)[labels].transpose(2, 0, 1)[None]
    (y,) = run_stock(onnx.load("out.onnx"), {"x": x})[0]
    stride = 2 if "strides" in body else 1
    assert np.array_equal(y.argmax(0) if width == 3 else y[0] > 0, labels[::stride, ::stride])
    assert recorded("masks")["values"] == ([0, 1, 2] if width == 3 else [0, 255])
