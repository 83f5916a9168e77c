"""The command line: results on standard output, one-line errors, and exit codes 0, 1 and 2."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.tools.cli import main
from ortgrad.tools.validate.backends import own
from support.data import ints, normal
from support.models import EXPORTED, bare_session, parse, unmapped

MODEL = EXPORTED / "mb.dynamo.eval.f32.onnx"
ODD_NAME = "[/bold]\x1b[2J"


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.heavy
def test_validate_with_no_model_in_a_process_of_its_own(tmp_path):
    command = [sys.executable, "-m", "ortgrad", "validate"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) <= 24 and "PASS" in result.stdout


@pytest.mark.host_only
def test_info(backend):
    result = cli("info")
    assert result.exit_code == 0
    for fact in (ortgrad.get_library_path(), f"instruction set  {backend}", "onnxruntime", "cpu"):
        assert fact in result.stdout


@pytest.mark.host_only
def test_convert_then_lower_gives_files_that_bare_ort_runs(tmp_path):
    converted, lowered = tmp_path / "my model.onnx", tmp_path / "lowered.onnx"
    assert cli("convert", MODEL, "-o", converted, "--precision", "bf16").exit_code == 0
    assert cli("lower", converted, "-o", lowered).exit_code == 0
    assert sorted(tmp_path.iterdir()) == [lowered, converted]
    assert not unmapped(onnx.load(converted))
    feeds = {"x": normal((1, 3, 64, 64))}
    (ours,) = bare_session(onnx.load(converted), ours=True).run(None, feeds)
    in_python = bare_session(ortgrad.convert(MODEL, precision="bf16"), ours=True)
    assert np.array_equal(ours, in_python.run(None, feeds)[0])
    assert bare_session(onnx.load(lowered)).run(None, feeds)[0].shape == ours.shape


def test_convert_says_what_it_leaves(tmp_path):
    result = cli("convert", EXPORTED / "unetbil.legacy.train.f32.onnx", "-o", tmp_path / "m.onnx")
    assert result.exit_code == 0 and "'/u2/Resize' is left to ONNX Runtime" in result.stderr


@pytest.mark.parametrize("shape", ["x=3,3,64,64", "x=3x3x64x64"])
def test_validate_takes_a_shape(shape):
    result = cli("validate", MODEL, "--shape", shape, "--precision", "bf16", "--math", "strict")
    assert result.exit_code == 0 and "[3, 3, 64, 64]" in result.stderr and "PASS" in result.stdout


def test_validate_takes_inputs(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.asfortranarray(normal((1, 3, 64, 64), ">f8")))
    result = cli("validate", MODEL, "--inputs", tmp_path / "in.npz")
    assert (result.exit_code, result.stderr) == (0, "")


def test_validate_takes_one_unnamed_array(tmp_path):
    np.save(tmp_path / "batch.npy", normal((1, 3, 64, 64)))
    result = cli("validate", MODEL, "--inputs", tmp_path / "batch.npy")
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.host_only
def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ortgrad", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "export" in result.stdout and "validate" in result.stdout
    assert not re.search(r"\b(numpy|onnx|onnxruntime|rich)\b", result.stderr)


def test_help_cuts_no_summary_short():
    _, commands = cli("--help").stdout.split("Commands:")
    assert "..." not in commands


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """Writes a model, and returns stock ORT's tensors for it."""
    monkeypatch.chdir(tmp_path)
    text = """(float[2, 3, 9] x) => (float[2, 2, 5] y) {
        [stem] c = Conv(x, w)
        [relu] r = Relu(c)
        [head] y = Conv(r, v)
    }"""
    model = parse(text, w=ints((4, 3, 3)), v=ints((2, 4, 3), seed=1))
    model.graph.node[2].name = ODD_NAME
    onnx.save(model, "it's mine.onnx")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "cr")
    feeds = {"x": ints((2, 3, 9))}
    return feeds | dict(zip("ycr", bare_session(model).run(None, feeds), strict=True))


def judge(trace, *flags):
    np.savez("a dump.npz", **trace)
    return cli("validate", "it's mine.onnx", "--trace", "a dump.npz", *flags)


def reproduce(result):
    (line,) = re.findall(r"^reproduce +ortgrad (.*)", result.stdout, re.MULTILINE)
    return cli(*shlex.split(line))


@pytest.mark.host_only
def test_a_clean_trace_passes_and_leaves_no_repro(traced):
    result = judge(traced, "--json", "r.json", "--html", "r.html", "--repro", "fault")
    assert result.exit_code == 0 and "PASS: 3 nodes" in result.stdout
    assert "nothing to write" in result.stderr and not Path("fault").exists()
    assert json.loads(Path("r.json").read_text())["ok"] and "PASS" in Path("r.html").read_text()


@pytest.mark.host_only
@pytest.mark.parametrize("wrong", [1000, np.nan])
def test_every_form_of_the_report_names_the_fault(traced, wrong):
    traced["y"][1, 0, 4] = wrong
    result = judge(traced, "--json", "r.json", "--html", "r.html")
    assert result.exit_code == 1 and "\x1b" not in result.stdout
    assert "FAIL: Conv node '[/bold]" in result.stdout and "'y' at [1, 0, 4]" in result.stdout
    assert reproduce(result).stdout == result.stdout
    report = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)
    assert (report["ok"], report["first_failure"]) == (False, ODD_NAME)
    assert [node["verdict"] for node in report["nodes"]] == ["pass", "pass", "fail"]
    assert "1 of 20 elements" in Path("r.html").read_text()


@pytest.mark.host_only
@pytest.mark.parametrize("flags", [[], ["--precision", "bf16"]])
@pytest.mark.parametrize("missing", ["", "r"])
def test_a_repro_fails_again_and_its_case_is_sound(traced, flags, missing):
    traced["y"] = traced["y"].astype(ml_dtypes.bfloat16 if flags else "f4").astype("f4")
    traced["y"][1, 0, 4] = 4096
    traced.pop(missing, None)
    for _ in range(2):  # The second run replaces the first one's files.
        result = judge(traced, *flags, "--repro", "new/a fault")
        assert result.exit_code == 1 and "'new/a fault/trace.npz'" in result.stdout
    again = reproduce(result)
    assert again.exit_code == 1 and "'y' at [1, 0, 4] is 4096" in again.stdout
    assert len(onnx.load("new/a fault/model.onnx").graph.node) == 1 + len(missing)
    assert cli("validate", "new/a fault", *flags).exit_code == 0


@pytest.mark.host_only
def test_a_wrong_shape_is_explained_and_reproduced(traced):
    result = judge(traced | {"y": traced["y"][..., :4]}, "--html", "r.html", "--repro", "fault")
    for each in (result, reproduce(result)):
        assert each.exit_code == 1 and "has shape [2, 2, 4], not [2, 2, 5]" in each.stdout


@pytest.mark.heavy
def test_a_fault_in_the_built_in_suite(tmp_path, monkeypatch):
    def tampered(*arguments):
        return {k: v + 1 if k == "Conv_1:0" else v for k, v in honest(*arguments).items()}

    honest = own.record
    monkeypatch.setattr(own, "record", tampered)
    flags = "--json", tmp_path / "r.json", "--repro", tmp_path / "fault"
    result = cli("validate", "--precision", "bf16", *flags)
    assert result.exit_code == 1 and "FAIL: Conv node 'residual/bf16/Conv_1'" in result.stdout
    nodes = json.loads((tmp_path / "r.json").read_text())["nodes"]
    assert len({node["name"] for node in nodes}) == len(nodes) > 100
    monkeypatch.undo()
    assert reproduce(result).exit_code == 1


@pytest.mark.host_only
def test_another_provider(traced):
    result = cli("validate", "it's mine.onnx", "--provider", "CPUExecutionProvider")
    assert result.exit_code == 0 and "CPUExecutionProvider" in result.stdout


@pytest.mark.host_only
def test_the_documented_way_to_dump_a_trace(traced):
    page = (Path(__file__).parents[3] / "docs" / "validation.md").read_text()
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (snippet,) = (each for each in snippets if "onnxruntime.InferenceSession" in each)
    Path("it's mine.onnx").rename("model.onnx")
    feeds = {"x": traced["x"]}
    exec(snippet, {"onnx": onnx, "onnxruntime": onnxruntime, "numpy": np, "feeds": feeds})
    assert "PASS: 3 nodes" in cli("validate", "model.onnx", "--trace", "dump.npz").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["validate", "absent.onnx"], "absent.onnx: cannot read it"),
        (["validate", "text"], "text: this is not an ONNX model"),
        (["validate", "."], "not a test case"),
        (["validate", "mismatch.onnx"], "'stem': X has 2 channels"),
        (["validate", "unknown.onnx"], "Frobnicate"),
        (["validate", MODEL, "--inputs", "text"], "text: this is not an .npz"),
        (
            ["validate", MODEL, "--inputs", "pickled.npz"],
            "pickled.npz: array 'x': it holds pickled",
        ),
        (["validate", MODEL, "--inputs", "other.npz"], "no input 'z'"),
        (["validate", MODEL, "--shape", "x=1,4,64,64"], "'x': it must have shape [N, 3, 64, 64]"),
        (["validate", MODEL, "--device", "cuda:99"], "CUDA finds"),
        (["validate", MODEL, "--trace", "absent.npz"], "absent.npz: cannot read it"),
        (["validate", MODEL, "--provider", "Nobody"], "Nobody"),
        # The model is absent too, so these are found before it is read.
        (["validate", "absent.onnx", "--json", "no/r.json"], "no/r.json: cannot write it"),
        (["validate", "absent.onnx", "--html", "."], "not a regular file"),
        (["validate", "absent.onnx", "--repro", "text/fault"], "text/fault: cannot write it"),
        (["validate", "absent.onnx", "--repro", "."], "trace.npz: ortgrad did not write it"),
        (["convert", MODEL, "-o", "no/folder/m.onnx"], "no/folder/m.onnx: cannot write it"),
        (["convert", MODEL, "-o", "."], "cannot write it"),
        (["lower", "text", "-o", "m.onnx"], "not an ONNX model"),
    ],
)
def test_bad_input_is_one_line_and_exits_with_two(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("hello, world")
    np.savez("pickled.npz", x=np.array([None]))
    np.savez("other.npz", z=np.ones(1))
    np.savez("trace.npz", z=np.ones(1))
    for name, op_type in (("mismatch", "Conv"), ("unknown", "Frobnicate")):
        text = f"(float[1, 2, 4] x) => (float[?, ?, ?] y) {{[stem] y = {op_type}(x, w)}}"
        onnx.save(parse(text, w=ints((1, 3, 1))), f"{name}.onnx")
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1 and cause in result.stderr


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("convert", "Missing argument"),
        ("validate --shape x=1", "--shape needs a MODEL"),
        ("validate --trace t", "--trace needs a MODEL"),
        ("validate . --inputs i", "a CASE_DIR has its own inputs"),
        ("validate m --shape x=a", "should look like"),
        ("validate m --shape x=1 --shape x=2", "two shapes"),
        ("validate m --device cpu --provider P", "--device and --provider"),
        ("validate m --trace t --provider P", "--provider and --trace"),
        ("validate m --trace t --shape x=1", "--trace holds the real ones"),
        ("validate m --json a/../m", "--json would overwrite MODEL"),
        ("validate m --json r --html r", "--html would overwrite --json"),
        ("validate m --trace d/trace.npz --repro d", "--repro would overwrite --trace"),
        ("validate d/model.onnx --repro d", "--repro would overwrite MODEL"),
    ],
)
def test_bad_usage_exits_with_two(arguments, cause):
    result = cli(*arguments.split())
    assert result.exit_code == 2 and cause in result.stderr


def scales_of(model):
    return model.graph.initializer[1]


def with_function(model, body):
    header = '<domain: "local", opset_import: ["": 9, "local": 1]>'
    model.functions.append(onnx.parser.parse_function(f"{header} LeakyRelu (a) => (b) {{{body}}}"))
    model.opset_import.add(domain="local", version=1)
    model.graph.node[0].domain = "local"


DAMAGE = {
    "no tensor type": lambda model: setattr(scales_of(model), "data_type", 0),
    "unknown tensor type": lambda model: setattr(scales_of(model), "data_type", 99),
    "negative size": lambda model: scales_of(model).dims.insert(0, -1),
    "data in the wrong field": lambda model: scales_of(model).CopyFrom(
        onnx.TensorProto(name="s", data_type=1, dims=[3], uint64_data=[1, 1, 2])
    ),
    "no type in an attribute's tensor": lambda model: model.graph.node[0].attribute.append(
        onnx.helper.make_attribute("value", onnx.TensorProto(dims=[1]))
    ),
    "function with a missing input": lambda model: with_function(model, "b = Relu(nothing)"),
    "recursive function": lambda model: with_function(model, "b = local.LeakyRelu(a)"),
    "no attribute type": lambda model: model.graph.node[0].attribute[0].ClearField("type"),
    "no value type": lambda model: model.graph.value_info.append(
        onnx.helper.make_tensor_value_info("r", 0, None)
    ),
    "contradictory types": lambda model: model.graph.input.append(
        onnx.helper.make_tensor_value_info("s", onnx.TensorProto.BOOL, [3])
    ),
    "name that is not UTF-8": lambda model: model.ParseFromString(
        model.SerializeToString().replace(b"stem", b"st\xffm")
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_model_is_one_line_of_error(tmp_path, damage):
    text = """(float[1, 1, 4] x) => (float[1, 1, 8] y) {
        [stem] r = LeakyRelu<alpha=0.5>(x)
        c = Conv(r, w)
        y = Upsample(c, s)
    }"""
    model = parse(text, 9, w=ints((1, 1, 1)), s=np.array([1, 1, 2], np.float32))
    DAMAGE[damage](model)
    onnx.save(model, path := tmp_path / "damaged.onnx")
    for command in (["validate"], ["convert", "-o", tmp_path / "out.onnx", "--precision", "bf16"]):
        result = cli(*command, path)
        assert result.exit_code == 2 and len(result.stderr.splitlines()) == 1
