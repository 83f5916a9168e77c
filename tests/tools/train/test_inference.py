"""`ortgrad predict` and `ortgrad evaluate`, against stock ORT and hand arithmetic."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from ortgrad.tools.cli import main
from support.models import parse, run_stock
from support.train_command import files, train, workplace  # noqa: F401
from support.training import linear, normal

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

COLOURS = {"red": (200, 10, 10), "green": (10, 200, 10), "blue": (10, 10, 200)}


def command(line, status=0):
    result = CliRunner().invoke(
        main, [*shlex.split(line), "--threads", "1"], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result


def written(line):
    command(f"{line} --json out.json")
    return json.loads(Path("out.json").read_text(), parse_constant=pytest.fail)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def paint(path, colour, size=(6, 8)):
    save(path, np.broadcast_to(COLOURS[colour], (*size, 3)))


def colour_model(ending="Identity(z)", units=3, batch="N", masks=False, **record):
    """Its logits are 4 times the first channels, of each pixel or averaged over the picture."""
    body = "z = Conv(x, w)" if masks else "c = Conv(x, w) p = GlobalAveragePool(c) z = Flatten(p)"
    shape = f"{batch}, {units}{', 4, 4' * masks}"
    model = parse(
        f"(float[{batch}, 3, 4, 4] x) => (float[{shape}] y) {{ {body} y = {ending} }}",
        w=4 * np.eye(units, 3, dtype=np.float32)[..., None, None],
    )
    onnx.helper.set_model_props(model, {f"ortgrad.{k}": json.dumps(v) for k, v in record.items()})
    onnx.save(model, "model.onnx")


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


def test_a_tuned_model_predicts_as_stock_ort_does_on_the_recorded_preprocessing():
    random = np.random.default_rng(0)
    for number, name in enumerate([*COLOURS] * 4):
        save(f"set/{name}/{number}.png", random.integers(0, 55, (9, 7, 3)) + COLOURS[name])
    train("--data set --image-size 5 --normalize 0.4/0.2 --epochs 2 --val-split 0")
    report = written("predict out.onnx set/red set/blue/2.png")
    assert report["version"] == 1 and len(report["predictions"]) == 5
    for each in report["predictions"]:
        pixels = np.asarray(Image.open(each["file"]).resize((5, 5), Image.Resampling.BILINEAR))
        x = ((pixels / 255 - 0.4) / 0.2).transpose(2, 0, 1)[None].astype(np.float32)
        shares = softmax(run_stock(onnx.load("out.onnx"), {"x": x})[0][0])
        assert each["class"] == sorted(COLOURS)[shares.argmax()]
        assert each["probability"] == pytest.approx(shares.max(), abs=1e-5)


@pytest.mark.parametrize(
    ("ending", "batch"), [("Identity(z)", "N"), ("Softmax(z)", 1), ("LogSoftmax(z)", 2)]
)
def test_the_softmax_is_applied_once_whatever_the_batch(ending, batch):
    colour_model(ending, batch=batch, classes=[*COLOURS])
    for name in COLOURS:
        paint(f"new/{name}.png", name)
    share = softmax(4 * np.array(COLOURS["red"]) / 255)[0]
    result = command("predict model.onnx new")
    assert result.stdout.splitlines() == [
        f"new/{n}.png: {n} ({share:.1%})" for n in sorted(COLOURS)
    ]
    assert "records no preprocessing" in result.stderr


@pytest.mark.parametrize("ending", ["Identity(z)", "Sigmoid(z)"])
def test_one_unit_stands_for_the_second_class(ending):
    colour_model(ending, units=1)
    Path("names.txt").write_text("other\nred\n")
    paint("a.png", "red"), paint("b.png", "blue")
    flags = "--normalize 0.5/1 --class-names names.txt --image-size 3"
    first, second = written(f"predict model.onnx a.png b.png {flags}")["predictions"]
    assert (first["class"], second["class"]) == ("red", "other")
    assert second["probability"] == pytest.approx(1 / (1 + np.exp(4 * (10 / 255 - 0.5))))


def test_labels_and_values_are_told_from_classes_by_the_recorded_loss():
    onnx.save(linear(), "model.onnx")
    x = normal(6, 5)
    np.savez("data.npz", x=x, y=normal(6, 3) > 0)
    np.save("x.npy", x)
    train("--loss binary_cross_entropy --steps 1 --val-split 0")
    z = run_stock(onnx.load("out.onnx"), {"x": x})[0]
    for each in written("predict out.onnx x.npy")["predictions"]:
        found = {label["index"]: label["probability"] for label in each["labels"]}
        row = z[each["row"]]
        assert found == pytest.approx(
            {n: 1 / (1 + np.exp(-row[n])) for n in np.flatnonzero(row > 0)}
        )
    train("--loss mse --steps 1 --val-split 0")
    values = [each["values"] for each in written("predict out.onnx data.npz")["predictions"]]
    assert values == pytest.approx(run_stock(onnx.load("out.onnx"), {"x": x})[0], abs=1e-5)


@pytest.mark.parametrize(
    ("key", "text", "name"),
    [
        ("names", "{0: 'tench', 1: 'shark', 2: 'ray'}", "shark"),
        ("id2label", '{"1": "shark", "0": "tench", "2": "ray"}', "shark"),
        ("names", "['tench', 'shark']", "1"),
        ("labels", "print('x')", "1"),
    ],
)
def test_an_exporters_class_names_are_used_if_they_fit(key, text, name):
    colour_model()
    model = onnx.load("model.onnx")
    onnx.helper.set_model_props(model, {key: text})
    onnx.save(model, "model.onnx")
    paint("a.png", "green")
    assert written("predict model.onnx a.png")["predictions"][0]["class"] == name


def test_evaluate_ignores_the_label_that_training_ignored():
    onnx.save(linear(), "model.onnx")
    np.savez("data.npz", x=normal(4, 5), y=[0, 255, 1, 2])
    train("--steps 1 --ignore-index 255")
    assert sum(c["count"] for c in written("evaluate out.onnx --data data.npz")["classes"]) == 3
    assert (
        "255 is out of" in command("evaluate out.onnx --data data.npz --ignore-index 0", 2).stderr
    )


def test_bad_files_are_named_and_the_others_are_predicted():
    colour_model(classes=["\x1b[2Jred", "green", "blue"])
    paint("new/\x1b[1m.png", "red")
    Path("new/notes.txt").write_text("mine")
    result = command("predict model.onnx new")
    assert "skipped 1 file" in result.stderr and "\\x1b[1m.png: \\x1b[2Jred" in result.stdout
    result = command("predict model.onnx new/notes.txt new --json out.json", 2)
    assert "no prediction for new/notes.txt" in result.stderr and Path("out.json").exists()
    assert "absent.png" in command("predict model.onnx absent.png", 2).stderr


def halves(size):
    pixels = np.empty((*size, 3))
    pixels[:, : size[1] // 2], pixels[:, size[1] // 2 :] = COLOURS["green"], COLOURS["blue"]
    return pixels


def test_masks_have_their_pictures_size_and_replace_nothing():
    colour_model(masks=True)
    sizes = {"a/x.png": (10, 16), "a/x.bmp": (7, 8), "a/X.png": (4, 4), "b/x.png": (30, 12)}
    for name, size in sizes.items():
        save(name, halves(size))
    before = files(*sizes)
    for folder in ("predicted", "predicted-2"):
        found = written("predict model.onnx a b a/x.png")["predictions"]
        assert len({each["mask"].lower() for each in found}) == len(found) == 4
        for each in found:
            height, width = sizes[each["file"]]
            wanted = np.tile(np.repeat([1, 2], width // 2), (height, 1))
            assert each["mask"].startswith(f"{folder}/")
            assert np.array_equal(Image.open(each["mask"]), wanted)
    assert "never replaced" in command("predict model.onnx b -o b", 2).stderr
    assert "would overwrite a mask" in command("predict model.onnx b -o . --json x.png", 2).stderr
    assert "would overwrite" in command("predict model.onnx b --json b/x.png", 2).stderr
    assert files(*sizes) == before


def test_masks_come_back_in_the_form_that_they_were_trained_in():
    colour_model(masks=True, units=2)
    for number in range(6):
        save(f"set/images/{number}.png", halves((8, 8))[:, :: (-1) ** number])
        save(f"set/masks/{number}.png", (halves((8, 8))[:, :: (-1) ** number, 2] > 99) * 255)
    flags = "--data set --val-split 0.34 --loss dice_cross_entropy --lr 0.3 --steps 40"
    lines = train(f"{flags} --html out.html").stdout.splitlines()
    assert "validation mean IoU 100.00%, mean Dice 100.00%" in lines[-5]
    assert lines[-2].split() == ["foreground", *["100.0%"] * 4, "16"]
    assert Path("out.html").read_text().count("<img") == 2 * 3
    command("predict out.onnx set/images -o new")
    assert np.array_equal(Image.open("new/1.png"), Image.open("set/masks/1.png"))

    save("set/masks/0.png", np.zeros((8, 8)))
    report = written("evaluate out.onnx --data set")
    assert [(c["iou"], c["dice"]) for c in report["classes"]] == [
        (6 / 7, 12 / 13),
        (5 / 6, 10 / 11),
    ]
    assert report["worst"][0]["example"] == "set/images/0.png"


def test_evaluate_matches_the_datas_class_names_to_the_models():
    colour_model(classes=[*COLOURS], batch=2)
    for number, (folder, colour) in enumerate([("blue", "blue"), ("blue", "red"), ("red", "red")]):
        paint(f"set/{folder}/{number}.png", colour)
    x = np.array([[[COLOURS[name]]] for name in ("blue", "red", "red")], np.uint8)
    np.savez("data.npz", x=x, y=[0, 0, 1], classes=["blue", "red"])
    for data in ("data.npz", "set"):
        report = written(f"evaluate model.onnx --data {data}")
        assert report["confusion"] == [[1, 0, 0], [0, 0, 0], [1, 0, 1]]
    assert report["accuracy"] == 2 / 3
    assert [(c["class"], c["recall"]) for c in report["classes"]][::2] == [
        ("red", 1),
        ("blue", 0.5),
    ]
    assert report["worst"][0]["example"] == "set/blue/1.png"
    assert command("evaluate model.onnx --data set").stdout.splitlines()[:4] == [
        "class  precision  recall     F1  examples",
        "red        50.0%  100.0%  66.7%         1",
        "blue      100.0%   50.0%  66.7%         2",
        "Mistook blue for red (1).",
    ]
    paint("set/pink/1.png", "red")
    assert "has no class named 'pink'" in command("evaluate model.onnx --data set", 2).stderr


def test_a_model_without_names_is_not_matched_to_some_of_its_classes():
    colour_model()
    paint("set/blue/1.png", "blue"), paint("set/red/1.png", "red")
    assert "--class-names" in command("evaluate model.onnx --data set", 2).stderr
    Path("names.txt").write_text("\n".join(COLOURS))
    assert written("evaluate model.onnx --data set --class-names names.txt")["accuracy"] == 1
    Path("set/blue").rename("set/2"), Path("set/red").rename("set/0")
    assert written("evaluate model.onnx --data set")["accuracy"] == 1


def test_eleven_numbered_classes_have_no_obvious_order():
    colour_model(units=11)
    for number in range(11):
        paint(f"set/{number}/1.png", "red")
    assert "in the order 0, 1, 10" in command("evaluate model.onnx --data set", 2).stderr


def test_evaluate_tells_the_kind_from_the_targets_and_scores_the_held_out_part():
    onnx.save(linear(), "model.onnx")
    x = normal(8, 5)
    z = run_stock(linear(), {"x": x})[0]
    for y, figure, value in [
        (z.argmax(1), "accuracy", 1),
        (np.eye(3)[z.argmax(1)], "accuracy", 1),
        (z > 0, "mean_f1", 1),
        (z + 2, "mse", 4),
    ]:
        np.savez("data.npz", x_train=x[:5] * 0, y_train=y[:5], x_test=x, y_test=y)
        report = written("evaluate model.onnx --data data.npz --html out.html")
        assert report["examples"] == 8 and report[figure] == pytest.approx(value)


@pytest.mark.parametrize("line", ["predict model.onnx", "evaluate model.onnx --data"])
def test_an_integer_input_is_never_rounded(line):
    text = "(int32[N] x) => (float[N, 3] y) { y = Gather(w, x) }"
    onnx.save(parse(text, w=normal(4, 3)), "model.onnx")
    np.savez("data.npz", x=[0, 1.5, 3], y=[0, 1, 2])
    assert "'x' has values that int32 cannot hold" in command(f"{line} data.npz", 2).stderr


def test_a_page_of_a_thousand_classes_stays_small():
    onnx.save(parse("(float[N, 1000] x) => (float[N, 1000] y) { y = Relu(x) }"), "model.onnx")
    np.savez("data.npz", x=np.eye(1000, dtype=np.float32), y=np.roll(np.arange(1000), 1))
    result = command("evaluate model.onnx --data data.npz --html out.html --batch-size 250")
    page = Path("out.html").read_text()
    assert len(page) < 100_000 and re.search('class="heat".*mistaken for', page, re.DOTALL)
    assert "no better than chance" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate model.onnx --data data.npz --json data.npz", "--json would overwrite --data"),
        ("evaluate model.onnx --data data.npz --html model.onnx", "--html would overwrite MODEL"),
        ("evaluate model.onnx --data data.npz --model-output z", "output must be one of"),
        ("evaluate model.onnx --data data.npz --class-names names.txt", "names 2 classes"),
        ("evaluate model.onnx --data absent", "absent: cannot read it"),
        ("predict model.onnx data.npz --json data.npz", "--json would overwrite FILE_OR_FOLDER"),
        ("predict model.onnx empty", "empty: there is no picture"),
        ("predict names.txt data.npz", "not an ONNX model"),
    ],
)
def test_bad_input(line, message):
    Path("names.txt").write_text("a\nb"), Path("empty").mkdir()
    before = files("model.onnx", "data.npz")
    assert message in command(line, 2).stderr and files("model.onnx", "data.npz") == before
