"""What cannot fit in memory is refused at once, and a failed write loses nothing."""

import io
import resource
import zipfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.opset.core import memory
from ortgrad.tools.cli import main
from support.data import normal, sizes
from support.models import EXPORTED, bare_session, parse

# Linux would grant one such float32 tensor, and kill the process that filled two.
MOST = int(0.6 * memory.machine_memory() / 4)
BENCH = ["bench", "--peer=none"]
CLASSIFIER = EXPORTED / "mb.legacy.train.f32.onnx"


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def greedy_models():
    grown = "(float[1, 1, 1] x) => (float y) {{{} b = Conv(a, w) y = ReduceSum<keepdims = 0>(b)}}"
    w, shape = np.ones((1, 1, 1), np.float32), sizes(1, 1, MOST)
    return {
        "input": parse(f"(float[1, 1, {MOST}] x) => (float[1, 1, ?] y) {{y = Conv(x, w)}}", w=w),
        "resize": parse(grown.format('a = Resize(x, "", "", shape)'), w=w, shape=shape),
        "expand": parse(grown.format("a = Expand(x, shape)"), w=w, shape=shape),
        "constant": parse(grown.format("a = ConstantOfShape(shape)"), w=w, shape=shape),
    }


@pytest.mark.parametrize("name", greedy_models())
@pytest.mark.parametrize("command", [["validate"], ["validate", "--backward"], BENCH])
def test_a_tiny_model_that_declares_a_huge_tensor(name, command, tmp_path):
    model, path = greedy_models()[name], tmp_path / "greedy.onnx"
    onnx.save(model, path)
    result = cli(*command, path)
    assert result.exit_code == 2 and "GiB of memory, and this machine has" in result.stderr


@pytest.mark.parametrize("name", greedy_models())
def test_it_converts_but_no_session_loads_it(name):
    converted = ortgrad.convert(greedy_models()[name])
    with pytest.raises(ortgrad.InputError, match=r"node '.*': it needs .* GiB of memory"):
        ortgrad.InferenceSession(converted)


def test_the_library_refuses_sizes_that_arrive_with_the_run():
    text = "(float[1] x, int64[1] n) => (float[?] y) {[grow] y = ai.ortgrad.NearestInterp(x, , n)}"
    session = bare_session(parse(text), ours=True)
    with pytest.raises(Exception, match=r"'grow': it needs .* GiB of memory"):
        session.run(None, {"x": normal([1]), "n": sizes(2 * MOST)})


@pytest.mark.parametrize("length", [2**20, "L"])
def test_validate_allows_for_its_references(length, monkeypatch):
    monkeypatch.setattr(memory, "machine_memory", lambda: 2**24)
    model = parse(f"(float[{length}] x) => (float[{length}] y) {{y = Exp(x)}}")
    feeds = {"x": normal([2**20])}
    ortgrad.InferenceSession(model).run(None, feeds)
    with pytest.raises(ortgrad.InputError, match="GiB of memory"):
        ortgrad.validate(model, feeds)


@pytest.mark.parametrize("command", [BENCH, ["export", "cases"]])
def test_a_huge_problem(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*command, f"batch_norm:fp32:x={MOST}x1")
    assert result.exit_code == 2 and ("GiB of memory" in result.stderr or "2 GiB" in result.stderr)


def test_a_huge_new_head():
    text = "(float[N, 65536] x) => (float[N, 1] y) {y = Gemm(x, w)}"
    with pytest.raises(ortgrad.InputError, match="GiB of memory"):
        ortgrad.Trainer(parse(text, w=normal((65536, 1))), classes=MOST // 65536)


def test_an_archive_that_would_unpack_beyond_memory(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (MOST,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "feeds.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
            archive.getinfo(name).file_size += 4 * MOST
    result = cli("validate", CLASSIFIER, "--inputs", tmp_path / "feeds.npz")
    assert result.exit_code == 2 and "feeds.npz: unpacking it needs" in result.stderr


@pytest.mark.parametrize("location", ["../secret.bin", "{outside}", "link.bin", "up/secret.bin"])
def test_external_data_outside_the_folder(location, tmp_path):
    folder, secret = tmp_path / "model", tmp_path / "secret.bin"
    folder.mkdir()
    secret.write_bytes(bytes(4))
    (folder / "link.bin").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    model = parse("(float[1] x) => (float[1] y) {y = Add(x, w)}")
    w = model.graph.initializer.add(name="w", data_type=1, dims=[1], data_location=1)
    w.external_data.add(key="location", value=location.format(outside=secret))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    for use in (ortgrad.convert, ortgrad.InferenceSession, ortgrad.validate):
        with pytest.raises(ortgrad.InputError, match="outside the model's folder"):
            use(folder / "model.onnx")


def command_that_writes(*arguments):
    def write(path):
        result = cli(*arguments, path)
        if result.exit_code:
            raise ortgrad.InputError(f"status {result.exit_code}: {result.stderr}")

    return write


def trainer_that_writes(method):
    model = parse("(float[N, 64] x) => (float[N, 8] y) {y = Gemm(x, w)}", w=normal((64, 8)))
    return lambda path: getattr(ortgrad.Trainer(model), method)(path)


WRITERS = {
    "convert": command_that_writes("convert", CLASSIFIER, "-o"),
    "lower": command_that_writes("lower", CLASSIFIER, "-o"),
    "json": command_that_writes("validate", CLASSIFIER, "--json"),
    "html": command_that_writes("validate", CLASSIFIER, "--html"),
    "case": lambda path: command_that_writes("export", path)("fprop:fp32:x=1x4x99:w=4x4x3"),
    **{name: trainer_that_writes(name) for name in ("save", "export", "export_training_graph")},
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_earlier_files_whole(name, tmp_path):
    """A limit on file size fails a write part of the way through, as a full disk does."""
    WRITERS[name](tmp_path / "out")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
    try:
        with pytest.raises(ortgrad.InputError, match=r"out.*cannot write") as raised:
            WRITERS[name](tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "status 1" not in str(raised.value) and contents(tmp_path) == before


@pytest.mark.parametrize("name", WRITERS)
def test_an_unwritable_folder_is_named(name):
    """Not even root can make a file in /proc."""
    with pytest.raises(ortgrad.InputError, match=r"/proc/out.*cannot write"):
        WRITERS[name]("/proc/out")
