"""Does the main jobs with an installed ortgrad, in the current folder. `.ci/full` runs this."""

import importlib.resources
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import ortgrad


def command(*arguments):
    subprocess.run([Path(sys.executable).with_name("ortgrad"), *arguments], check=True)


model = sys.argv[1]
assert Path(ortgrad.__file__).is_relative_to(sys.prefix)
package = importlib.resources.files("ortgrad")
for shipped in (
    "py.typed",
    "tools/report/report.css",
    "kernels/cuda/conv/gemm/gemm.cu",
    "kernels/cuda/include/ptx.cuh",
):
    assert package.joinpath(shipped).is_file(), shipped

x = np.random.default_rng(0).standard_normal((8, 3, 64, 64), np.float32)
np.savez("data.npz", x=x, y=np.arange(8) % 2)
command("info")
command("convert", model, "-o", "converted.onnx", "--precision", "bf16")
command("validate", "converted.onnx", "--html", "report.html")
command("train", model, "--data", "data.npz", "-o", "trained.onnx", "--epochs", "1")
assert np.isfinite(onnxruntime.InferenceSession("trained.onnx").run(None, {"x": x})[0]).all()
