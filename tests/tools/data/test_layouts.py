"""The ways in which people lay out folders, and name the arrays of an .npz file."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest

from ortgrad import InputError
from ortgrad.tools.data.labels import class_names
from support.reading import CLASSIFIER, SEGMENTER, read_data, reader, save
from support.train_command import workplace  # noqa: F401

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

X, Y = np.zeros((6, 4, 4), np.uint8), np.arange(6) % 2


def write(*names):
    for name in names:
        save(np.eye(4, dtype=np.uint8), f"set/{name}", format="PNG")


def listed(source):
    return source and [str(path.relative_to("set")) for path in source.files]


@pytest.mark.parametrize(
    ("training", "held_out", "aside"),
    [
        ("train/a/1.png train/b/1.png", "eval/a/1.png", "test/a/1.png"),
        ("Training Set/a/1.png Training Set/b/1.png", "TestSet/b/1.PNG", ""),
        ("zip/data/a/1.png zip/data/b/1.png", "", "__MACOSX/zip/._1.png zip/data/a/Thumbs.db"),
        (
            "zip/seg_train/seg_train/a/1.png zip/seg_train/seg_train/b/1.png",
            "zip/seg_test/seg_test/a/1.png",
            "zip/seg_pred/seg_pred/1.png",
        ),
        ("train/a/1.png train/b/1.png", "", "test/1.png"),
        ("train/a/1.png train/b/1.png", "", "test/unknown/1.png"),
        ("train/a/1.png train/b/1.png", "test/a/1.png", "val/images/1.png"),
        ("a/1.png b/1.png", "test/a/1.png", ""),
        ("bus/1.png train/1.png train/more/2.png", "", ""),
        ("invalid/1.png other/1.png valid/1.png", "", ""),
        ("face/1.png mask/1.png no_mask/1.png", "", ""),
        ("with_mask/mask_1.png without_mask/1.png", "", ""),
        ("a/1.png b/1.png", "", "a/1_mask.png b/1_mask.png b/1_mask_2.png"),
        ("a/images/1.png b/images/1.png", "", "a/masks/1.png b/masks/1.png"),
    ],
)
def test_folders_of_classes(training, held_out, aside):
    training, held_out, aside = (
        [name.replace("~", " ") for name in each.replace(" Set", "~Set").split()]
        for each in (training, held_out, aside)
    )
    write(*training, *held_out, *aside)
    _, main, held = read_data("set")
    assert (listed(main), listed(held) or []) == (training, held_out)


@pytest.mark.parametrize(
    ("names", "output", "message"),
    [
        ("train/1.png test/1.png", CLASSIFIER, "needs a subfolder of pictures for each class"),
        ("test/a/1.png test/b/1.png", CLASSIFIER, "only held-out data"),
        ("train/a/1.png train/b/1.png extra/a/1.png", CLASSIFIER, "whether train/ is a class"),
        ("a/1.png b/1.png test/1.png", CLASSIFIER, "a class or held-out data"),
        ("images/1.png masks/1.png", CLASSIFIER, "one class to a whole picture"),
        ("train/img/1.png train/ann/1.png", CLASSIFIER, "one class to a whole picture"),
        ("images/1.png masks/2.png", SEGMENTER, "must have its picture's name"),
        ("images/1.png labels/1.txt", SEGMENTER, "masks must be pictures"),
        ("images/1.png masks/1.png labels/1.png", SEGMENTER, "both go with set/images/1.png"),
        ("test/images/1.png test/masks/1.png", SEGMENTER, "only held-out data"),
    ],
)
def test_an_unclear_folder_is_refused(names, output, message):
    write(*names.split())
    with pytest.raises(InputError, match=message):
        read_data("set", output=output)


def test_a_backbone_may_have_a_class_called_mask():
    write("bus/1.png", "car/1.png", "ski mask/1.png")
    assert class_names(read_data("set", output=SEGMENTER)[1]) == ["bus", "car", "ski mask"]


def test_an_outlier_is_not_another_scale():
    x = np.ones((6, 3))
    np.savez("data.npz", x=x, y=Y, x_val=np.where(np.eye(6, 3, 2), 1e6, x), y_val=Y)
    assert read_data("data.npz", ("n", 3))[2].key == "x_val"


def test_validation_data_inside_the_training_data_is_refused():
    write("a/1.png", "b/1.png", "mine/a/1.png", "mine/b/1.png")
    with pytest.raises(InputError, match="inside the training data"):
        read_data("set", val="set/mine")


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{part}/images/{}.JPG", "{part}/masks/{}.png"),
        ("zip/img/{part}/{}.png", "zip/ann/{part}/{}_mask.PNG"),
        ("{part}_images/img_{}.png", "{part}_masks/mask_{}.png"),
        ("{part}/{}.png", "{part}_labels/{}_L.png"),
        ("seg_data/{part}/{}_sat.jpg", "seg_data/{part}/{}-mask.png"),
        ("{part}/case{}/image.png", "{part}/case{}/mask.png"),
        ("{part}/scans/{}.png", "{part}/GroundTruth/{}.png"),
        ("images/{part}/town{}/a.png", "annotations/{part}/town{}/a.png"),
    ],
)
def test_each_picture_finds_its_own_mask(picture, mask):
    parts = {1: "train", 2: "train", 10: "train", 11: "val", 12: "test"}
    for number, part in parts.items():
        marked = np.arange(16).reshape(4, 4) == number
        for name in (picture, mask):
            save(np.uint8(marked) * 255, "set/" + name.format(number, part=part), format="PNG")
    made, main, held_out = read_data("set", output=SEGMENTER)
    assert not made.reporter
    for source, numbers in ((main, [1, 2, 10]), (held_out, [11])):
        labels = source.targets.whole()
        assert np.array_equal(source.inputs["x"].whole()[..., 0], labels * 255)
        assert sorted(labels.reshape(-1, 16).argmax(1)) == numbers


@pytest.mark.parametrize(
    "line", ["{}\n", "\r\n {} \r\n", "JPEGImages\\{}.jpg other.png\n", "{},7\n"]
)
def test_the_lists_of_pascal_voc_decide_the_parts(line):
    for folder in ("JPEGImages", "SegmentationClass", "SegmentationObject"):
        write(*(f"{folder}/{name}.png" for name in "abcde"))
    write("JPEGImages/f.png", "SegmentationClass/g.png")
    lists = Path("set/ImageSets/Segmentation")
    lists.mkdir(parents=True)
    for name, members in {"train": "ab", "trainval": "abc", "val": "c", "test": "d"}.items():
        (lists / f"{name}.txt").write_text("".join(map(line.format, members)), "utf-8-sig")
    made, main, held_out = read_data("set", output=SEGMENTER)
    assert listed(main) == ["JPEGImages/a.png", "JPEGImages/b.png"]
    assert listed(held_out) == ["JPEGImages/c.png"]
    assert made.reporter[:3] == [
        "set: skipped 1 file (it has no mask): JPEGImages/f.png",
        "set: skipped 1 file (a mask that has no picture): SegmentationClass/g.png",
        "set: skipped 1 file (no list of a part names it): JPEGImages/e.png",
    ]


def test_both_unicode_forms_give_the_same_classes_in_the_same_order():
    split = unicodedata.normalize("NFD", "été")
    write(f"train/{split}/1.png", "train/hiver/1.png", "val/été/1.png")
    _, main, held_out = read_data("set")
    assert class_names(main) == ["hiver", "été"] == main.targets.whole().tolist()
    assert class_names(held_out) == ["été"]
    np.savez("data.npz", x=X[:2], y=[split, "été"])
    assert class_names(read_data("data.npz")[1]) == ["été"]


@pytest.mark.parametrize(
    ("keys", "training", "held_out"),
    [
        ("Xtr Ytr x_test y_test", "Xtr", "x_test"),
        ("trainX trainY testX testY validX validY", "trainX", "validX"),
        ("train_set_x train_set_y x_test", "train_set_x", None),
        ("x y x_train y_train x-test y-test", "x_train", "x-test"),
        ("x y data labels", "x", None),
    ],
)
def test_the_names_of_arrays(keys, training, held_out):
    arrays = {key: X if "x" in key.lower() else Y for key in keys.split()}
    np.savez("data.npz", **arrays, unused=np.array([None]))
    _, main, held = read_data("data.npz")
    assert (main.key, held and held.key) == (training, held_out)
    assert reader().read_held_out(Path("data.npz")).key == (held_out or training)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"a": X, "b": Y, "x_test": X, "y_test": Y},
            "has 'a', 'b', .*'x_test' is never trained on",
        ),
        ({"images": X, "labels": Y, "masks": X}, "'labels' and 'masks' could each be 'y'"),
        ({"x": X, "y": Y, "test_idx": [0, 1]}, "'test_idx' seems to mark the held-out"),
        ({"x": X, "y": Y, "classes": 0}, "0 is no number of classes"),
        ({"x": X - 1.0, "y": Y, "x_val": X + 1.0, "y_val": Y}, "from 1 to 1, but .* -1 to -1"),
        ({"x": X + 200, "y": Y, "x_val": X + 200.0, "y_val": Y}, "from 200 to 200, but .* 0.784"),
    ],
)
def test_an_unclear_npz_is_refused(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_data("data.npz")


def test_classes_may_be_a_count():
    np.savez("data.npz", x=X, y=Y, classes=3)
    assert class_names(read_data("data.npz")[1]) == ["0", "1", "2"]


def test_inputs_to_predict_for_need_no_targets():
    np.savez("data.npz", x_train=X, y_train=Y, x_test=X[:2])
    np.save("mine.npy", X[:3])
    for path, name in (("data.npz", "x_test[1]"), ("mine.npy", "mine[2]")):
        source = reader().read_inputs(Path(path))
        assert source.name(len(source.inputs["x"]) - 1) == name
