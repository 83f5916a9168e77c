"""Hands the native execution provider its hooks into CuPy, and adds it to sessions."""

import atexit
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import cupy
import onnxruntime

from ortgrad.kernels.cuda.runtime.device import Device
from ortgrad.kernels.library import get_ep_name, get_library_path, native_library
from ortgrad.opset.core.errors import DeviceError, OrtGradError

_lock = threading.RLock()
_devices: dict[int, Device] = {}


class _Outcome(ctypes.Structure):
    _fields_ = (("done", ctypes.c_int32), ("message", ctypes.c_char * 1020))


def _hook_type(*parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.POINTER(_Outcome), *parameters)


def _allocate(device: Device, size: int, result: Any) -> None:
    result[0] = device.allocate(size)


_ADDRESS = _SIZE = ctypes.c_size_t
# In the order of `Hooks` in kernels/ort/provider/hooks.h.
_HOOKS: dict[str, tuple[Any, Callable[..., None]]] = {
    "allocate": (_hook_type(_SIZE, ctypes.POINTER(_ADDRESS)), _allocate),
    "release": (_hook_type(_ADDRESS), Device.release),
    "copy": (_hook_type(_ADDRESS, _ADDRESS, _SIZE, ctypes.c_int32), Device.copy),
    "compute": (_hook_type(ctypes.c_char_p, ctypes.POINTER(_ADDRESS)), Device.compute),
    "begin_run": (_hook_type(), Device.wait_for_caller),
    "end_run": (_hook_type(), Device.synchronize),
}


class _Hooks(ctypes.Structure):
    _fields_ = (
        *((name, hook_type) for name, (hook_type, _) in _HOOKS.items()),
        ("device_count", ctypes.c_int32),
    )


def get_device(index: int) -> Device:
    if index not in _devices:
        with _lock:
            if index not in _devices:
                _devices[index] = Device(index)
    return _devices[index]


def add_provider(options: onnxruntime.SessionOptions, index: int) -> None:
    with _lock:
        _register_library()
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == get_ep_name() and device.ep_metadata["device_id"] == str(index):
            options.add_provider_for_devices([device], {})
            return
    raise DeviceError(f"ONNX Runtime does not list GPU {index}; choose it by CUDA_VISIBLE_DEVICES")


@functools.cache
def _register_library() -> _Hooks:
    """Registers the provider with ORT, once in a process. The cache keeps the hooks alive."""
    callbacks = [hook_type(_reporting(action)) for hook_type, action in _HOOKS.values()]
    hooks = _Hooks(*callbacks, cupy.cuda.runtime.getDeviceCount())
    set_hooks = native_library().ortgrad_set_device_hooks
    set_hooks(ctypes.byref(hooks))
    atexit.register(set_hooks, None)  # ORT frees memory after the interpreter has gone.
    try:
        onnxruntime.register_execution_provider_library(get_ep_name(), get_library_path())
    except Exception as error:  # ORT's exception classes share no other base.
        set_hooks(None)
        raise DeviceError(f"ONNX Runtime refuses the CUDA provider: {error}") from error
    return hooks


def _reporting(action: Callable[..., None]) -> Callable[..., None]:
    """Wraps a hook so that an exception, which cannot cross into C, becomes an ORT error."""

    def hook(index: int, outcome: Any, *arguments: Any) -> None:
        try:
            action(get_device(index), *arguments)
            outcome[0].done = 1
        except BaseException as error:
            kind = "" if isinstance(error, OrtGradError) else f"{type(error).__name__}: "
            message = f"{kind}{error}".encode("ascii", "replace")
            outcome[0].message = message[: _Outcome.message.size - 1]

    return hook
