"""Describes the versions and the hardware, as a bug report needs them."""

import platform

import numpy as np
import onnx
import onnxruntime

import ortgrad
from ortgrad.kernels import library
from ortgrad.opset.core.operator import DOMAIN, VERSION


def describe_environment(gpu: int | None = None) -> dict[str, str]:
    """Returns the description as labelled texts.

    Call it after a run, because only then is the GPU's choice of tensor cores known.
    """
    supported = ", ".join(library.supported_instruction_sets())
    fields = {
        "ortgrad": ortgrad.__version__,
        "opset": f"{DOMAIN} {VERSION}",
        "onnxruntime": onnxruntime.__version__,
        "onnx": onnx.__version__,
        "numpy": np.__version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        "instruction set": f"{library.instruction_set()} (this CPU runs {supported})",
    }
    if gpu is None:
        return fields
    from ortgrad.kernels.cuda.runtime.provider import get_device

    return fields | get_device(gpu).describe()
