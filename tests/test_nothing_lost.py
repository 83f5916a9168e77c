"""No command or method replaces what it reads, and a write keeps a file's links and mode."""

import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import ortgrad
from ortgrad.graphs.files import models as files
from ortgrad.graphs.files import writing
from ortgrad.tools.cli import main
from support.models import bare_session, parse
from support.train_command import pictures, train
from support.training import classifier, linear, normal

PROBLEM = "fprop:fp32:x=1x2x5:w=2x2x3"
TRAIN = "train model.onnx --data data.npz --steps 1"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 100}
    onnx.save(classifier(channels=3), "model.onnx", **external)
    np.savez("data.npz", **dict(zip("xy", pictures(40), strict=True)))
    np.savez("feeds.npz", x=normal(2, 3, 5, 5))
    Path("sub").mkdir()


def cli(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def spellings(name):
    Path("soft").symlink_to(name)
    Path("here").symlink_to(".")
    yield from (name, Path(name).absolute(), f"sub/../{name}", "soft", f"here/{name}")
    if Path(name).is_file():
        Path("hard").hardlink_to(name)
        yield "hard"


def assert_refused(line, victim):
    for path in spellings(victim):
        before = everything()
        result = cli(f"{line} {path}", 2)
        assert "would overwrite" in result.stderr and not result.stdout
        assert everything() == before


@pytest.mark.parametrize("victim", ["model.onnx", "weights.bin"])
@pytest.mark.parametrize(
    "line",
    [
        "convert model.onnx -o",
        "lower model.onnx -o",
        "validate model.onnx --json",
        "validate model.onnx --html",
        "bench model.onnx --json",
        f"{TRAIN} -o",
        f"{TRAIN} -o out.onnx --checkpoint",
    ],
)
def test_no_command_replaces_the_model(line, victim):
    assert_refused(line, victim)


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("validate model.onnx --inputs feeds.npz --json", "feeds.npz"),
        ("validate model.onnx --trace feeds.npz --html", "feeds.npz"),
        ("validate model.onnx --json new --html", "new"),
        ("validate model.onnx --repro sub --json", "sub/trace.npz"),
        ("validate model.onnx --repro sub --json", "sub/test_data_set_0/output_3.pb"),
        (f"{TRAIN} -o", "data.npz"),
        (f"{TRAIN} --val feeds.npz -o", "feeds.npz"),
        (f"{TRAIN} --checkpoint new -o", "new"),
    ],
)
def test_no_command_replaces_its_data_or_its_other_output(line, victim):
    assert_refused(line, victim)


def test_a_report_does_not_replace_a_tensor_of_the_case():
    cli(f"export . {PROBLEM}")
    assert_refused(f"validate {PROBLEM} --json", f"{PROBLEM}/test_data_set_0/input_1.pb")


def test_a_repro_does_not_replace_the_inputs():
    cli(f"export . {PROBLEM}")
    inputs = f"{PROBLEM}/test_data_set_0/input_0.pb"
    assert_refused(f"validate model.onnx --inputs {inputs} --repro", PROBLEM)


def test_pictures_are_inputs_and_other_files_beside_them_are_not():
    for name in ("red", "blue"):
        Path("sub", name).mkdir()
        Image.new("RGB", (5, 5), name).save(f"sub/{name}/1.png")
    assert_refused("train model.onnx --data sub -o", "sub/red/1.png")
    for _ in range(2):
        train("--data sub --steps 1 -o sub/red/out.onnx")


@pytest.mark.parametrize("method", ["save", "export", "export_training_graph"])
@pytest.mark.parametrize("victim", ["model.onnx", "weights.bin", "loss.onnx"])
def test_a_trainer_does_not_replace_its_inputs(method, victim, monkeypatch):
    loss = "(float[N, 3] y, float[N, 3] target) => (float[N, 3] l) { l = Mul(y, target) }"
    onnx.save(parse(loss), "loss.onnx")
    write = getattr(ortgrad.Trainer("model.onnx", loss="loss.onnx"), method)
    before = Path(victim).read_bytes()
    for path in spellings(victim):
        with pytest.raises(ortgrad.InputError, match="would overwrite"):
            write(path)
    monkeypatch.chdir("sub")
    write(victim)
    assert Path("..", victim).read_bytes() == before


def test_only_save_replaces_the_checkpoint_that_was_loaded():
    ortgrad.Trainer(linear()).save("run.ckpt")
    trainer = ortgrad.Trainer.load("run.ckpt")
    trainer.step(normal(2, 5), np.arange(2))
    trainer.save("run.ckpt")
    with pytest.raises(ortgrad.InputError, match="would overwrite the checkpoint"):
        trainer.export("run.ckpt")
    assert ortgrad.Trainer.load("run.ckpt").steps == 1


WRITERS = {
    "convert": lambda path: cli(f"convert model.onnx -o {path}"),
    "train": lambda path: train(f"--steps 1 -o {path}"),
    "save": lambda path: ortgrad.Trainer(linear()).save(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_writing_follows_a_link_and_keeps_the_mode(name):
    link, target = Path("link"), Path("sub/target")
    link.symlink_to(target)
    WRITERS[name](link)
    whole = target.read_bytes()
    assert mode(target) == mode("data.npz")
    for permissions in (0o600, 0o664):
        target.write_bytes(b"old")
        target.chmod(permissions)
        WRITERS[name](link)
        assert link.is_symlink() and target.read_bytes() == whole and mode(target) == permissions


def test_a_draft_is_private_and_a_file_keeps_its_owner_and_gets_a_new_time():
    path = Path("data.npz")
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    os.utime(path, (0, 0))
    with writing.staged(path) as draft:
        assert mode(draft.parent) == 0o700
        draft.write_text("new")
    assert (path.stat().st_uid, path.stat().st_gid) == owner and path.stat().st_mtime > 0


def test_a_loop_of_links_is_refused():
    Path("loop").symlink_to("loop")
    assert "loop: cannot write it" in cli("convert model.onnx -o loop", 2).stderr
    assert Path("loop").is_symlink()


def test_a_case_keeps_its_links_and_modes():
    Path(PROBLEM).symlink_to("sub/case")
    cli(f"export . {PROBLEM}")
    tensor, moved = Path("sub/case/test_data_set_0/input_0.pb"), Path("moved.pb").absolute()
    first = tensor.rename(moved).read_bytes()
    tensor.symlink_to(moved)
    private = [moved, Path(PROBLEM, "model.onnx")]
    for path in private:
        path.chmod(0o600)
    cli(f"export . {PROBLEM} --seed 1")
    assert tensor.is_symlink() and moved.read_bytes() != first
    assert list(map(mode, private)) == [0o600, 0o600]
    ortgrad.testing.assert_case(PROBLEM)


def test_a_sidecar_is_new_private_and_found_through_the_link(monkeypatch):
    onnx.save(parse("(float[2, 99] x) => (y) {y = Gemm(x, w)}", w=normal(99, 9)), "sub/big.data")
    before, x = Path("sub/big.data").read_bytes(), normal(2, 99)
    (expected,) = bare_session(onnx.load("sub/big.data")).run(None, {"x": x})
    Path("sub/big").touch(0o600)
    Path("link").symlink_to("sub/big")
    Path("sub/big.1.data").symlink_to("absent")
    with monkeypatch.context() as patch:
        patch.setattr(files, "INLINE_LIMIT", 0)
        cli("lower sub/big.data -o link")
    assert Path("sub/big.data").read_bytes() == before and mode("sub/big.2.data") == 0o600
    for path in ("link", "sub/big"):
        assert np.array_equal(ortgrad.InferenceSession(path).run(None, {"x": x})[0], expected)


def in_a_cache(data_goes_to):
    for folder in ("blobs", "snapshots/main"):
        Path(folder).mkdir(parents=True)
    for name, blob in (("model.onnx", "blobs/1"), ("weights.bin", data_goes_to)):
        Path(name).rename(blob)
        Path("snapshots/main", name).symlink_to(f"../../{blob}")
    return "snapshots/main/model.onnx"


def test_a_model_in_a_cache_opens_and_its_blobs_are_safe():
    expected = ortgrad.convert("model.onnx")
    path = in_a_cache("blobs/2")
    assert ortgrad.convert(path) == expected and ortgrad.validate(path).ok
    train_line = f"train {path} --data data.npz --steps 1 -o"
    cli(f"{train_line} out.onnx")
    assert_refused(train_line, "blobs/2")


def test_data_that_links_out_of_the_cache_is_refused():
    with pytest.raises(ortgrad.InputError, match="outside the model's folder"):
        ortgrad.convert(in_a_cache("sub/2"))


@pytest.mark.parametrize(
    ("repository", "model_goes_to", "data_goes_to", "opens"),
    [
        ("models--a--b", None, "blobs/22/2", True),
        ("models--a--b", "blobs/11/1", None, True),
        ("models--a--b", "blobs/11/1", "blobs/22/2", True),
        ("models--a--b", "blobs/11/1", "elsewhere/2", False),
        ("models--a--b", None, "models--a--c/blobs/2", False),
        ("models--a--b", "elsewhere/1", "blobs/22/2", False),
        ("other", "blobs/11/1", "blobs/22/2", False),
    ],
)
def test_blobs_that_a_whole_cache_shares(repository, model_goes_to, data_goes_to, opens):
    expected, snapshot = ortgrad.convert("model.onnx"), Path(repository, "snapshots/main/onnx")
    snapshot.mkdir(parents=True)
    for name, shared in (("model.onnx", model_goes_to), ("weights.bin", data_goes_to)):
        link = Path(name).rename(snapshot / name)
        for target in map(Path, filter(None, (f"{repository}/blobs/{name}", shared))):
            target.parent.mkdir(parents=True, exist_ok=True)
            link.rename(target)
            link.symlink_to(target.absolute())
            link = target
    if opens:
        assert ortgrad.convert(snapshot / "model.onnx") == expected
    else:
        with pytest.raises(ortgrad.InputError, match="outside the model's folder"):
            ortgrad.convert(snapshot / "model.onnx")


def test_external_data_inside_a_function_is_checked_too():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "f": 1]>
        main (bool on) => (float[1] y) { y = f.Pick(on) }
        <domain: "f", opset_import: ["": 21]> Pick (on) => (y) {
            y = If(on) <then_branch = a () => (t) { t = Neg(w) },
                        else_branch = b () => (e) { e = Constant<value = float[1] {0}>() }> }""")
    branch = model.functions[0].node[0].attribute[0].g
    w = branch.initializer.add(name="w", data_type=1, dims=[1], data_location=1)
    w.external_data.add(key="location", value="weights.bin")
    Path("sub/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ortgrad.InputError, match=r"'weights\.bin', which is missing"):
        ortgrad.convert("sub/model.onnx")


ODD = "a\x1b]0;title\x07[bold red]\udcff\n\x9b"
SHOWN = r"a\x1b]0;title\x07[bold red]\udcff\n\x9b"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("convert model.onnx -o {}", 0),
        ("lower model.onnx -o {}", 0),
        (f"export {{}} {PROBLEM}", 0),
        (f"{TRAIN} -o {{}}", 0),
        ("validate {}", 2),
        ("bench {}.onnx", 2),
        ("convert model.onnx {} -o out", 2),
        ("convert model.onnx -o {}/out", 2),
        ("convert --{}", 2),
        ("--{}", 2),
    ],
)
def test_a_name_is_shown_as_text(line, status):
    output = cli(line.format(shlex.quote(ODD)), status).output
    assert SHOWN in output and output.replace("\n", "").isprintable()


def test_names_inside_a_model_and_in_an_ascii_terminal():
    text = '(float[1, 1, 2, 2] x) => (y) { y = Resize<mode = "linear">(x, "", s) }'
    model = parse(text, s=np.float32([1, 1, 2, 2]))
    model.graph.node[0].name = "a\x1b]0;title\x07"
    onnx.save(model, "odd.onnx")
    line = [sys.executable, "-m", "ortgrad", "convert", "odd.onnx", "-o", "模型.onnx"]
    result = subprocess.run(
        line, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "latin-1"}
    )
    assert result.stdout.startswith(rb"Wrote \u6a21\u578b.onnx"), result.stderr
    assert rb"a\x1b]0;title\x07" in result.stderr and b"\x1b" not in result.stderr


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (
            lambda: ortgrad.Trainer(linear()),
            "freeze optimizer math loss steps momentum learning_rate",
        ),
        (lambda: ortgrad.InferenceSession(linear()), "precision threads device math left_to_ort"),
        (ortgrad.SGD, "lr momentum dampening"),
        (ortgrad.AdamW, "lr betas amsgrad"),
    ],
)
def test_assigning_what_cannot_change_raises(make, names):
    held = make()
    for name in names.split():
        with pytest.raises(AttributeError, match=name):
            setattr(held, name, 1)


def test_what_can_change_is_assignable_and_a_subclass_keeps_the_rule():
    class Counting(ortgrad.Trainer):
        pass

    trainer = Counting(linear())
    trainer.lr, trainer.metadata, trainer.epoch = 0.5, {"a": 1}, 3
    with pytest.raises(AttributeError, match="the option 'freeze' cannot be set"):
        trainer.freeze = "w"
    trainer.save("run.ckpt")
    loaded = ortgrad.Trainer.load("run.ckpt")
    assert (loaded.lr, loaded.metadata, trainer.epoch) == (0.5, {"a": 1}, 3)
