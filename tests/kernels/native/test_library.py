"""The native library by itself: from C, against ORT's headers, and on each instruction set."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ortgrad
from ortgrad.kernels.library import instruction_set, supported_instruction_sets
from support.data import ints, normal
from support.models import parse
from support.nodes import Node

HERE = Path(__file__).parent
KERNELS = HERE.parents[2] / "kernels"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=False)


@pytest.fixture(scope="module")
def run_in_c(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    built = run(*COMPILER, "-x", "c", HERE / "run_model.c", "-o", folder / "run_model", "-ldl")
    assert built.returncode == 0, built.stderr.decode()
    ort = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))

    def run_model(model):
        onnx.save(model, folder / "model.onnx")
        return run(folder / "run_model", ort, ortgrad.get_library_path(), folder / "model.onnx")

    return run_model


def test_a_c_program_runs_a_converted_bf16_model(run_in_c):
    x, w = ints((2, 3, 6, 6)), ints((4, 3, 3, 3))
    model = parse("() => (float[2, 4, 4, 4] y) { c = Conv(x, w) y = Relu(c) }", x=x, w=w)
    result = run_in_c(ortgrad.convert(model, precision="bf16"))
    assert result.returncode == 0, result.stderr.decode()
    expected = np.maximum(Node("ConvFprop", [x, w]).reference()[0], 0)
    assert np.frombuffer(result.stdout, np.float32).tolist() == expected.ravel().tolist()


def test_a_c_program_gets_an_error_for_a_malformed_node(run_in_c):
    text = "() => (float[?, ?, ?] y) { [stem] y = ai.ortgrad.ConvFprop(x, w) }"
    result = run_in_c(parse(text, x=ints((1, 2, 4)), w=ints((1, 3, 1))))
    assert result.returncode == 1
    assert b"ConvFprop node 'stem': X [1, 2, 4] has 2 channels" in result.stderr


def compile_abi_check(kernels):
    headers = os.environ.get("ORTGRAD_ORT_HEADERS")
    if not headers:
        pytest.skip("no wheel has ORT's headers: set ORTGRAD_ORT_HEADERS to their folder")
    flags = ["-std=c++17", "-fsyntax-only", "-w", "-isystem", headers, "-I", kernels]
    return run(*COMPILER, *flags, HERE / "abi_check.cc")


def test_our_abi_declarations_match_orts_header():
    result = compile_abi_check(KERNELS)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("ROW(274,", "ROW(275,"),
        ("size_t, size_t, void*", "size_t, void*"),
        ("variadic[4]", "variadic[3]"),
    ],
)
def test_the_abi_check_catches_a_mistake(tmp_path, right, wrong):
    header = Path(shutil.copytree(KERNELS, tmp_path / "kernels"), "ort", "abi.h")
    header.write_text(header.read_text().replace(right, wrong))
    assert b"static" in compile_abi_check(tmp_path / "kernels").stderr


def test_the_library_links_neither_ort_nor_python():
    needed = run("ldd", ortgrad.get_library_path()).stdout.decode()
    names = [row.split()[0] for row in needed.splitlines()]
    assert names and not [name for name in names if "onnxruntime" in name or "libpython" in name]


def test_the_fastest_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("ORTGRAD_ISA", raising=False)
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "baseline": set(),
        "avx2": {"avx2", "fma", "f16c"},
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
        "neon": {"asimd"},
    }
    expected = [name for name, needed in needs.items() if needed <= flags]
    assert supported_instruction_sets() == expected
    assert instruction_set() == expected[-1]


@pytest.mark.skipif("avx2" not in supported_instruction_sets(), reason="needs two ways to round")
def test_the_override_really_changes_the_kernel(monkeypatch):
    """Only AVX2 fuses its multiply-adds, so the last bits differ."""
    node, results = Node("ConvFprop", [normal((1, 16, 50)), normal((8, 16, 3))]), set()
    for name in ("baseline", "avx2"):
        monkeypatch.setenv("ORTGRAD_ISA", name)
        assert instruction_set() == name
        results.add(node.check()[0].tobytes())
    assert len(results) == 2


def test_an_unavailable_instruction_set_is_refused(monkeypatch):
    model = Node("ConvFprop", [ints((1, 1, 1)), ints((1, 1, 1))]).model()
    monkeypatch.setenv("ORTGRAD_ISA", "vax")
    with pytest.raises(ortgrad.DeviceError, match=r"'vax'.*baseline"):
        ortgrad.InferenceSession(model)
    with pytest.raises(Exception, match=r"'vax'.*baseline"):
        onnxruntime.SessionOptions().register_custom_ops_library(ortgrad.get_library_path())
