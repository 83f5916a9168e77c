"""Turns a user's `device` argument into a GPU's index or the CPU, and into session options."""

import functools
import re
import weakref

import onnxruntime

from ortgrad.kernels.library import get_library_path, instruction_set, require_supported_onnxruntime
from ortgrad.opset.core.errors import DeviceError, InputError, require
from ortgrad.opset.core.machine import default_threads

OLDEST_CAPABILITY = 75
_CAPABILITY_ATTRIBUTES = (75, 76)  # cudaDevAttrComputeCapabilityMajor and Minor.

_INSTALL = (
    "in ortgrad's checkout run `pip install '.[cuda13]'`, or '.[cuda12]' for a CUDA 12 driver"
)

_registered: weakref.WeakKeyDictionary[onnxruntime.SessionOptions, int | None]
_registered = weakref.WeakKeyDictionary()


def choose_gpu(device: str, local_rank: int | None = None) -> int | None:
    """Returns the index of the GPU that `device` means, or None for the CPU.

    Unless it names one, processes with a `local_rank` take the machine's GPUs in turn.
    """
    require_supported_onnxruntime()
    match = (
        re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,9}))?", device)
        if isinstance(device, str)
        else None
    )
    if match is None:
        raise InputError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if device == "cpu":
        return None
    problem = _cuda_problem()
    if problem is None:
        import cupy

        runtime = cupy.cuda.runtime
        own = runtime.getDevice() if local_rank is None else local_rank % runtime.getDeviceCount()
        index = int(match[1] or own)
        problem = _gpu_problem(index)
        if problem is None:
            return index
    if device == "auto":
        return None
    raise DeviceError(f"device {device!r} is not available: {problem}")


def make_current(gpu: int | None) -> None:
    """Makes a GPU the calling thread's current one, which a caller's own code then uses too.

    Each use of a GPU ends by returning to the current one, which in a new thread is the first. That
    alone opens a context there, which takes memory, and fails if that GPU is full.
    """
    if gpu is not None:
        import cupy

        cupy.cuda.Device(gpu).use()


def describe_devices() -> list[str]:
    """A line for the CPU and for each GPU, or one that says why CUDA cannot be used."""
    if problem := _cuda_problem():
        return ["cpu", f"no cuda: {problem}"]
    import cupy

    lines = ["cpu"]
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        kind = _gpu_problem(index) or f"sm_{_capability(index)}"
        lines.append(f"cuda:{index} ({kind}, CuPy {cupy.__version__})")
    return lines


def register(options: onnxruntime.SessionOptions, *, device: str = "auto") -> None:
    """Let sessions made with these options run ortgrad's operators on `device`.

    Give such a session no `providers` argument, and `enable_fallback=False`. A number of threads
    that is still 0 is set to fit this process's affinity mask and CPU quota, which ORT ignores.
    """
    is_options = isinstance(options, onnxruntime.SessionOptions)
    require(is_options, f"options must be SessionOptions, not {type(options).__name__}")
    gpu = choose_gpu(device)
    instruction_set()
    if options in _registered:  # ORT refuses a second copy of each kernel.
        require(_registered[options] == gpu, "these options are registered for another device")
        return
    options.register_custom_ops_library(get_library_path())
    if options.use_per_session_threads:
        options.intra_op_num_threads = options.intra_op_num_threads or default_threads()
        options.inter_op_num_threads = options.inter_op_num_threads or default_threads()
    if gpu is not None:
        from ortgrad.kernels.cuda.runtime.provider import add_provider

        add_provider(options, gpu)
    _registered[options] = gpu


def is_registered(options: onnxruntime.SessionOptions) -> bool:
    return options in _registered


def registered_gpu(options: onnxruntime.SessionOptions) -> int | None:
    return _registered.get(options)


@functools.cache
def _cuda_problem() -> str | None:
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else "does not import"
        return f"CuPy {state}; {_INSTALL}"
    try:
        if cupy.cuda.runtime.getDeviceCount() == 0:
            return "CUDA finds no GPU"
    except Exception as error:  # A missing library and a missing driver raise different types.
        return f"CUDA finds no GPU, or no NVIDIA driver that is new enough ({error})"
    try:
        cupy.cuda.nvrtc.getVersion()
    except Exception:
        return f"CuPy cannot load NVRTC, the CUDA compiler; {_INSTALL}"
    return None


def _capability(index: int) -> int:
    """Returns 90 for sm_90. CuPy's own property would open a context on the GPU."""
    from cupy.cuda import runtime

    major, minor = (runtime.deviceGetAttribute(part, index) for part in _CAPABILITY_ATTRIBUTES)
    return int(10 * major + minor)


def _gpu_problem(index: int) -> str | None:
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        return f"CUDA finds {count} GPU(s)"
    capability = _capability(index)
    if capability < OLDEST_CAPABILITY:
        return f"it is sm_{capability}, and the kernels need sm_{OLDEST_CAPABILITY} or newer"
    return None
