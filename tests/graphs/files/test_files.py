"""The forms that a model comes in, external data, and files that are not models."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.files import models as files
from support.data import normal
from support.models import parse, run_stock

FEEDS = {"x": normal((1, 30, 5, 5))}


def conv_model(opset=21):
    text = "(float[1, 30, 5, 5] x) => (float[1, 4, 3, 3] y) {y = Conv(x, w, b)}"
    return parse(text, opset, w=normal((4, 30, 3, 3)), b=normal((4,)))


def run(model):
    return ortgrad.InferenceSession(model).run(None, FEEDS)[0]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "source dir" / "model.onnx"
    path.parent.mkdir()
    onnx.save(conv_model(11), path, save_as_external_data=True, size_threshold=0, location="w.bin")
    return path


def test_a_model_may_be_a_path_bytes_or_a_proto_and_is_never_changed(tmp_path):
    model = conv_model()
    before = model.SerializeToString()
    (path := tmp_path / "MODEL.ONNX").write_bytes(before)
    assert len({run(form).tobytes() for form in (model, before, path, str(path))}) == 1
    ortgrad.lower(ortgrad.convert(model, precision="bf16"))
    ortgrad.validate(model)
    assert model.SerializeToString() == before


@pytest.mark.parametrize("inline_limit", [files.INLINE_LIMIT, 0], ids=["inline", "sidecar"])
def test_external_data_survives_rewriting(external, tmp_path, monkeypatch, inline_limit):
    expected, before = run(conv_model()), contents(external.parent)
    monkeypatch.setattr(files, "INLINE_LIMIT", inline_limit)
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    output = tmp_path / "out" / "model.onnx"
    for source in (external, external, output):
        files.write_model(convert_model(source).model, output)
        assert np.array_equal(run(output), expected)
    assert np.array_equal(run(external), expected)
    assert np.array_equal(run(ortgrad.convert(external)), expected)
    np.testing.assert_allclose(run_stock(ortgrad.lower(output), FEEDS)[0], expected, atol=1e-4)
    assert contents(external.parent) == before


def test_external_data_survives_raising_the_opset(external):
    results = [
        ortgrad.InferenceSession(model, precision="bf16").run(None, FEEDS)[0]
        for model in (external, conv_model())
    ]
    assert np.array_equal(*results)


def test_a_missing_or_short_sidecar_is_named(external):
    sidecar = external.with_name("w.bin")
    sidecar.write_bytes(sidecar.read_bytes()[:100])
    with pytest.raises(ortgrad.InputError, match=r"model.onnx.*'w.bin', which is truncated"):
        ortgrad.convert(external)
    sidecar.unlink()
    with pytest.raises(ortgrad.InputError, match=r"'w.bin', which is missing"):
        ortgrad.convert(external)


def test_unloaded_external_data_needs_a_path(external):
    with pytest.raises(ortgrad.InputError, match="pass the model's path"):
        ortgrad.convert(onnx.load(external, load_external_data=False))


def test_external_data_outside_the_folder_is_refused(external, tmp_path):
    external.with_name("w.bin").rename(tmp_path / "w.bin")
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../w.bin"
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ortgrad.InputError, match="outside"):
        ortgrad.convert(external)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello, world", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (conv_model().SerializeToString()[:2000], "truncated"),
        (None, "No such file"),
    ],
    ids=["empty", "text", "lfs", "truncated", "missing"],
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ortgrad.InputError, match=f"bad.onnx: .*{cause}"):
        ortgrad.convert(tmp_path / "bad.onnx")


def test_a_later_version_of_our_opset_is_refused():
    model = ortgrad.convert(conv_model())
    assert ("ai.ortgrad", 1) in [(opset.domain, opset.version) for opset in model.opset_import]
    model.opset_import[-1].version = 2
    with pytest.raises(ortgrad.InputError, match=r"ai.ortgrad version 2"):
        ortgrad.InferenceSession(model)


def test_metadata_is_kept():
    model = conv_model(11)
    model.doc_string = "A model."
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    result = ortgrad.lower(ortgrad.convert(model, precision="bf16"))
    assert (result.doc_string, result.metadata_props) == (model.doc_string, model.metadata_props)


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.onnx").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ortgrad.InputError, match=r"out.onnx: .*No space"):
        files.write_model(convert_model(conv_model()).model, tmp_path / "out.onnx")
    assert contents(tmp_path) == {"out.onnx": b"old"}


def test_an_output_that_is_no_regular_file_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ortgrad.InputError, match="not a regular file"):
        files.write_model(convert_model(conv_model()).model, pipe)
    assert pipe.is_fifo()


def test_an_output_never_replaces_the_log_that_the_command_prints_to(tmp_path):
    source, log = tmp_path / "model.onnx", tmp_path / "log"
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"), source)
    log.write_text("earlier lines\n")
    command = [sys.executable, "-m", "ortgrad", "convert", source, "-o", log]
    with log.open("a") as stream:
        result = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 2 and "this process prints to it" in result.stderr
    assert log.read_text() == "earlier lines\n"
