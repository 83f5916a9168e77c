"""Finds the native library, asks it about this CPU, and checks the ORT that will load it."""

import ctypes
import functools
import importlib.resources
import os
import re

from ortgrad.opset.core.errors import DeviceError

OLDEST_ONNXRUNTIME = (1, 30)  # As in pyproject.toml and kernels/ort/api.cc.


@functools.cache
def get_library_path() -> str:
    """The file to pass to `SessionOptions.register_custom_ops_library`, from any language."""
    library = importlib.resources.files("ortgrad") / "libortgrad.so"
    if not library.is_file():
        raise DeviceError("libortgrad.so has not been built; run `pip install .` in the checkout")
    return str(library)


def get_ep_name() -> str:
    """The name of the execution provider that runs the operators on CUDA."""
    return "OrtGradExecutionProvider"


def get_ep_names() -> list[str]:
    return [get_ep_name()]


def onnxruntime_version() -> tuple[int, ...]:
    """The major and minor version of the installed ONNX Runtime."""
    import onnxruntime

    return tuple(map(int, re.findall(r"\d+", onnxruntime.__version__)[:2]))


def require_supported_onnxruntime() -> None:
    """Refuses an old ORT. pip enforces no minimum on another build, such as onnxruntime-gpu."""
    import onnxruntime

    if onnxruntime_version() < OLDEST_ONNXRUNTIME:
        needs = "ortgrad needs ONNX Runtime {}.{} or newer".format(*OLDEST_ONNXRUNTIME)
        raise DeviceError(f"{needs}, not {onnxruntime.__version__}; upgrade it with pip")


def supported_instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, slowest first."""
    return (_call("ortgrad_supported_instruction_sets") or "").split(", ")


def instruction_set() -> str:
    """The instruction set that a new session would use."""
    name = _call("ortgrad_instruction_set")
    if name is None:
        wanted, supported = os.environ.get("ORTGRAD_ISA"), ", ".join(supported_instruction_sets())
        raise DeviceError(f"ORTGRAD_ISA is {wanted!r}, but this CPU can run only {supported}")
    return name


@functools.cache
def native_library() -> ctypes.CDLL:
    return ctypes.CDLL(get_library_path())


def _call(name: str) -> str | None:
    function = native_library()[name]
    function.restype = ctypes.c_char_p
    text = function()
    return None if text is None else str(text.decode())
