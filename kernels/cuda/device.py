"""One GPU, through CuPy: its memory, its stream, and the running of plans.

Everything that ortgrad does on a GPU is queued on one stream. CuPy pools memory by stream, so a
block that is freed can be handed out again at once, even while earlier kernels still use it.
"""

import contextlib
import dataclasses
import functools
import json
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np
import onnx_ir as ir

from ortgrad.kernels.cuda.compiler import OPTIONS, source_for
from ortgrad.kernels.cuda.plan import Argument, Buffer, Hardware, Launch, Plan, Struct, Zero
from ortgrad.kernels.cuda.planners import Layout, make_plan
from ortgrad.kernels.cuda.wgmma_check import WgmmaCheck, wgmma_wanted
from ortgrad.opset.table import ALL_OPERATORS

_runtime = cupy.cuda.runtime
_PLANS_KEPT = 1024


@dataclasses.dataclass(frozen=True)
class _Program:
    """A plan whose kernels are compiled and whose constants are on the device."""

    plan: Plan
    ports: int
    functions: list[Any]  # For each step.
    constants: dict[Buffer, Any]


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
        self.wgmma_check = WgmmaCheck(self)
        with self._cupy_device:
            self._stream = cupy.cuda.Stream(non_blocking=True)
        self._lent: dict[int, Any] = {}
        self._functions: dict[str, Any] = {}
        self._compiling = threading.Lock()
        self._program = functools.lru_cache(_PLANS_KEPT)(self._build_program)

    def allocate(self, size: int) -> int:
        with self._current():
            memory = cupy.cuda.alloc(size)
        self._lent[memory.ptr] = memory
        return int(memory.ptr)

    def release(self, address: int) -> None:
        del self._lent[address]

    def copy(self, target: int, source: int, size: int, kind: int) -> None:
        with self._current():
            _runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)
            if kind == _runtime.memcpyDeviceToHost:
                self._stream.synchronize()

    def wait_for_caller(self) -> None:
        """Queue our work behind that on the calling thread's own CuPy stream."""
        with self._cupy_device:
            self._stream.wait_event(cupy.cuda.get_current_stream().record())

    def synchronize(self) -> None:
        with self._cupy_device:
            self._stream.synchronize()

    def compute(self, request: bytes, port_addresses: Sequence[int]) -> None:
        """Run one node. `request` is the native provider's description of it."""
        with self._current():
            self._execute(self._program(request), port_addresses)

    def run(self, plan: Plan, port_addresses: Sequence[int]) -> None:
        """Run a plan once, and keep only its compiled kernels."""
        with self._current():
            self._execute(self._load(plan, len(port_addresses)), port_addresses)

    def array(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], owner: Any) -> Any:
        """A CuPy array on a tensor that ORT holds. It keeps that memory alive."""
        with self._current():
            if 0 in shape:
                return cupy.ndarray(shape, dtype)
            loan = _Loan(self._lent.get(address, owner))  # ORT may pass an input through.
            # The block goes back to our stream's pool, while the caller's may still be reading it.
            weakref.finalize(loan, self.wait_for_caller).atexit = False
            size = int(np.prod(shape)) * dtype.itemsize
            memory = cupy.cuda.UnownedMemory(address, size, loan, self.index)
            return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with self._cupy_device, self._stream:
            yield

    def _execute(self, program: _Program, port_addresses: Sequence[int]) -> None:
        plan = program.plan
        memories = {buffer: _allocate(buffer) for buffer in plan.workspaces}
        addresses = [*port_addresses[: program.ports], *[0] * (plan.slots - program.ports)]
        for buffer, memory in (memories | program.constants).items():
            addresses[buffer.slot or 0] = memory.ptr
        for step, function in zip(plan.steps, program.functions, strict=True):
            if isinstance(step, Zero):
                address = _address(step.buffer, addresses)
                _runtime.memsetAsync(address, 0, _bytes(step.buffer), self._stream.ptr)
            else:
                arguments = tuple(_packed(argument, addresses) for argument in step.arguments)
                function(step.grid, step.block, arguments, shared_mem=step.shared_bytes)

    def _build_program(self, request: bytes) -> _Program:
        name, attributes, *ports = json.loads(request)
        layouts = [port and _layout(*port) for port in ports]
        plan = make_plan(self.hardware, ALL_OPERATORS[name], attributes, layouts)
        if not self.wgmma_check.passes(plan):
            self.hardware = dataclasses.replace(self.hardware, wgmma=False)
            self._program.cache_clear()
            return self._build_program(request)
        return self._load(plan, len(ports))

    def _load(self, plan: Plan, ports: int) -> _Program:
        with self._compiling:
            functions = [
                self._function(step) if isinstance(step, Launch) else None for step in plan.steps
            ]
        constants = {buffer: _allocate(buffer) for buffer in plan.constants}
        for buffer, array in plan.constants.items():
            upload = _runtime.memcpyHostToDevice
            self.copy(constants[buffer].ptr, array.ctypes.data, array.nbytes, upload)
        return _Program(plan, ports, functions, constants)

    def _function(self, launch: Launch) -> Any:
        source, expression = source_for(launch), launch.kernel.expression
        if source not in self._functions:
            options = OPTIONS + launch.kernel.options
            module = cupy.RawModule(code=source, options=options, name_expressions=[expression])
            self._functions[source] = module.get_function(expression)
        function = self._functions[source]
        if launch.shared_bytes > function.max_dynamic_shared_size_bytes:
            function.max_dynamic_shared_size_bytes = launch.shared_bytes
        return function


def _layout(dtype: int, shape: list[int], last: bool | list[Any]) -> Layout:
    numpy_type = ir.DataType(dtype).numpy()
    if isinstance(last, list):
        return Layout(numpy_type, tuple(shape), values=tuple(last))
    return Layout(numpy_type, tuple(shape), aligned=last)


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _allocate(buffer: Buffer) -> Any:
    return cupy.cuda.alloc(_bytes(buffer))


def _address(buffer: Buffer, addresses: list[int]) -> int:
    return 0 if buffer.slot is None else addresses[buffer.slot] + buffer.offset


def _packed(argument: Argument, addresses: list[int]) -> Any:
    if isinstance(argument, Buffer):
        return np.uint64(_address(argument, addresses))
    return argument.packed if isinstance(argument, Struct) else argument
