"""One GPU, through CuPy: its memory, its stream, and the running of plans.

Everything that a session does on a GPU is queued on one stream. CuPy pools memory by stream, so a
block that is freed can be handed out again at once, even while earlier kernels still use it. A
second stream, `ahead`, uploads the batches of later runs.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from ortgrad.kernels.cuda.plan import Hardware, Kernel, Launch, Plan
from ortgrad.kernels.cuda.planners import plan_node, read_request
from ortgrad.kernels.cuda.runtime import cubins
from ortgrad.kernels.cuda.runtime.compiler import OPTIONS, source_for
from ortgrad.kernels.cuda.runtime.executable import Executable
from ortgrad.kernels.cuda.runtime.pinned import PinnedStream
from ortgrad.kernels.cuda.runtime.wgmma_check import WgmmaCheck, wgmma_wanted

_driver, _runtime = cupy.cuda.driver, cupy.cuda.runtime
_SHARED_LIMIT = _driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
# The size of the plan cache. A run that needs more would plan every node again.
_PLANS_KEPT = 16384


@dataclasses.dataclass(eq=False)
class _Loan:
    """Holds the memory of a result for as long as the caller has an array on it."""

    owner: Any


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self._cupy_device = cupy.cuda.Device(index)
        attributes = self._cupy_device.attributes
        self.hardware = Hardware(
            int(self._cupy_device.compute_capability),
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            wgmma_wanted(int(self._cupy_device.compute_capability)),
        )
        # Read now, since CUDA may not answer after a fault.
        self._identity = _identity(index, self.hardware)
        self.wgmma_check = WgmmaCheck(self)
        self._main, self.ahead = PinnedStream(index), PinnedStream(index)
        self._stream = self._main.stream
        # Tokens for the work that was queued last, and for the last that is known to be done.
        self._queued = self._done = object()
        self._lent: dict[int, Any] = {}
        self._functions: dict[str, Any] = {}
        self._compiling: dict[str, threading.Lock] = {}  # Different sources compile side by side.
        self._executable = functools.lru_cache(_PLANS_KEPT)(self._build_executable)

    def describe(self) -> dict[str, str]:
        return self._identity | {"tensor cores": self.wgmma_check.describe()}

    def allocate(self, size: int) -> int:
        with self._cupy_device, self._stream:
            memory = cupy.cuda.alloc(size)
        self._lent[memory.ptr] = memory
        return int(memory.ptr)

    def release(self, address: int) -> None:
        del self._lent[address]

    def copy(self, target: int, source: int, size: int, kind: int) -> None:
        """Queues a copy. The host's side of it may be read, changed or freed once this returns."""
        with self._current():
            if kind == _runtime.memcpyHostToDevice:
                self._main.upload(target, source, size)
            else:
                _runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)
        self._queued = object()
        if kind == _runtime.memcpyDeviceToHost:
            self.synchronize()

    def wait_for_caller(self) -> None:
        """Queue our work behind that on the calling thread's own CuPy stream."""
        with self._cupy_device:
            self._stream.wait_event(cupy.cuda.get_current_stream().record())
        self._queued = object()

    def synchronize(self) -> None:
        if (queued := self._queued) is not self._done:
            with self._cupy_device:
                self._stream.synchronize()
            self._done = queued

    def compute(self, request: bytes, port_addresses: Sequence[int]) -> None:
        """Run one node. `request` is the native provider's description of it."""
        self.execute(self._executable(request), port_addresses)

    def run(self, plan: Plan, port_addresses: Sequence[int]) -> None:
        """Run a plan once, and keep only its compiled kernels."""
        self.execute(self.load(plan, len(port_addresses)), port_addresses)

    def array(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: Any) -> Any:
        """Wraps a tensor that ORT holds as a CuPy array, which keeps that memory alive."""
        with self._current():
            if 0 in shape:
                return cupy.ndarray(shape, dtype)
            loan = _Loan(self._lent.get(address, owner))  # ORT may pass an input through.
            # When the array is dropped, its block returns to our stream's pool while the caller's
            # stream may still be reading it. So our stream waits for the caller's.
            weakref.finalize(loan, self.wait_for_caller).atexit = False
            size = int(np.prod(shape)) * dtype.itemsize
            memory = cupy.cuda.UnownedMemory(address, size, loan, self.index)
            return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def load(self, plan: Plan, ports: int, stream: Any = None) -> Executable:
        """Makes a plan ready to run. One without constants may run on another `stream`."""
        assert stream is None or not plan.constants
        with self._current():
            # A new thread has no context for the driver's calls. Entering a device that is current
            # already does not give it one, but setting the device does.
            _runtime.setDevice(self.index)
            functions = [
                self._function(step) if isinstance(step, Launch) else None for step in plan.steps
            ]
            constants = {buffer: cupy.cuda.alloc(buffer.nbytes) for buffer in plan.constants}
        for buffer, array in plan.constants.items():
            upload = _runtime.memcpyHostToDevice
            self.copy(constants[buffer].ptr, array.ctypes.data, array.nbytes, upload)
        return Executable(plan, ports, functions, constants, stream or self._stream)

    def execute(self, executable: Executable, port_addresses: Sequence[int]) -> None:
        """Runs the plan on this GPU.

        Setting the device directly is quicker than `_current`, and gives a new thread its context.
        """
        before = _runtime.getDevice()
        _runtime.setDevice(self.index)
        try:
            executable.run(port_addresses)
        finally:
            self._queued = object()
            if before != self.index:
                _runtime.setDevice(before)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with self._cupy_device, self._stream:
            yield

    def _build_executable(self, request: bytes) -> Executable:
        name, attributes, layouts = read_request(request)
        plan = plan_node(self.hardware, name, attributes, layouts)
        if not self.wgmma_check.passes(plan):
            self.hardware = dataclasses.replace(self.hardware, wgmma=False)
            self._executable.cache_clear()
            return self._build_executable(request)
        return self.load(plan, len(layouts))

    def _function(self, launch: Launch) -> Any:
        source = source_for(launch)
        with self._compiling.setdefault(source, threading.Lock()):
            if source not in self._functions:
                self._functions[source] = _compile(source, launch.kernel)
            function = self._functions[source]
            if launch.shared_bytes > _driver.funcGetAttribute(_SHARED_LIMIT, function.ptr):
                _driver.funcSetAttribute(function.ptr, _SHARED_LIMIT, launch.shared_bytes)
            return function


def _compile(source: str, kernel: Kernel) -> Any:
    """Returns the kernel's function on the current device."""
    if kernel.architecture:
        module, symbol = cubins.load_module(source, kernel.expression, kernel.architecture)
        return module.get_function(symbol)
    module = cupy.RawModule(code=source, options=OPTIONS, name_expressions=[kernel.expression])
    return module.get_function(kernel.expression).kernel


def _identity(index: int, hardware: Hardware) -> dict[str, str]:
    name = _runtime.getDeviceProperties(index)["name"].decode(errors="replace")
    major, minor = divmod(_runtime.driverGetVersion() // 10, 100)
    return {
        "gpu": f"{name} (sm_{hardware.capability}, {hardware.multiprocessors} multiprocessors)",
        "driver": f"for CUDA {major}.{minor}",
        "cupy": cupy.__version__,
        "nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
    }
