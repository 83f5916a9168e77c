"""`ortgrad.testing`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ortgrad
import ortgrad.testing
from ortgrad.testing import assert_case, assert_operator, assert_valid
from ortgrad.tools.cases.files import write_case
from support.data import BF16, F32, floats, normal
from support.models import parse

pytestmark = pytest.mark.host_only

RELU = parse("(float[2] x) => (float[2] y) { [clip] y = Relu(x) }")
X, DY = normal((2, 3, 6, 6), BF16), normal((2, 4, 4, 4), BF16)


def test_it_does_not_import_pytest():
    code = "import sys, ortgrad.testing; sys.exit('pytest' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manuals_examples_run_and_cover_the_module(tmp_path, monkeypatch):
    text = (Path(__file__).parents[3] / "docs" / "cases.md").read_text()
    (snippet,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert set(re.findall(r"assert_\w+", snippet)) == set(ortgrad.testing.__all__)
    monkeypatch.chdir(tmp_path)
    write_case("cases/unet", RELU, {"x": floats(-1, 2)}, {"y": floats(0, 2)})
    Path("model.onnx").write_bytes(RELU.SerializeToString())
    exec(snippet, {})


def test_assert_valid_names_the_node_and_the_element():
    assert assert_valid(RELU, trace={"x": floats(-1, 2), "y": floats(0, 2)}).ok
    with pytest.raises(AssertionError, match=r"1 of 1 .*\n  Relu node 'clip': .* is 3 at \[1\]"):
        assert_valid(RELU, trace={"x": floats(-1, 2), "y": floats(0, 3)})


def test_checking_nothing_is_a_failure():
    with pytest.raises(AssertionError, match="no node could be checked"):
        assert_valid(parse("(float[2] x) => (float[2] y) { y = RandomUniformLike(x) }"))


def test_assert_case_names_the_stored_output(tmp_path):
    write_case(tmp_path, RELU, {"x": floats(-1, 2)}, {"y": floats(-1, 2)})
    with pytest.raises(AssertionError, match=r"'clip'.*stored output 'y' is -1 at \[0\], not 0"):
        assert_case(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda dw: dw.astype(BF16).astype(F32), r"dW is .* at \[.*times its bound"),
        (lambda dw: dw * np.nan, "dW is nan"),
        (lambda dw: dw[1:], r"dW has shape \[3, 3, 3, 3\], not \[4, 3, 3, 3\]"),
        (lambda dw: dw.astype(np.float64), "dW has type float64, not float32"),
        (lambda dw: [None, np.zeros(4, F32)], "dB is 0 at"),
    ],
)
def test_assert_operator_holds_arrays_to_the_bound(change, cause):
    dw = ortgrad.ops.conv_wgrad(DY, X, kernel_shape=(3, 3))
    assert_operator("ConvWgrad", [DY, X], dw, kernel_shape=(3, 3))
    with pytest.raises(AssertionError, match=f"wgrad:bf16:nchw:x=2x3x6x6:w=4x3x3x3\n  {cause}"):
        assert_operator("ConvWgrad", [DY, X], change(dw), kernel_shape=(3, 3))


def test_sizes_and_scales_may_be_lists():
    assert_operator("NearestInterpGrad", [floats(1, 2, 3, 4), [2], [2]], floats(3, 7))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("Conv", [X], X), "there are ConvFprop"),
        (("ConvFprop", X, X), "inputs must be a list"),
        (("ConvFprop", [X], X), "input W is missing"),
        (("ConvFprop", [X, X], []), "no output was given"),
        (("ConvFprop", [X, X], [X, X]), "at most 1 outputs"),
    ],
)
def test_misuse_is_not_an_assertion(arguments, cause):
    with pytest.raises(ortgrad.InputError, match=cause):
        assert_operator(*arguments)
