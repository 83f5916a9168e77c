"""The calls to the CUDA driver that CuPy makes, under its names for them: modules and launches."""

import ctypes
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from simulator.driver.runtime_api import Runtime
from simulator.driver.streams import Stream
from simulator.fault import Fault, forbid
from simulator.memory import Pointer
from simulator.resources import Resources
from simulator.twin import GPUS, Twin, twin_of

_DEFAULT_SHARED_BYTES = 48 << 10
_DYNAMIC_SHARED_LIMIT = 8  # A function attribute.


@dataclasses.dataclass
class _Function:
    twin: Twin
    resources: Resources
    device: int
    shared_limit: int = _DEFAULT_SHARED_BYTES


class Driver:
    def __init__(self, runtime: Runtime, spilling: set[str]) -> None:
        self._spilling = spilling
        self._runtime, self._gpu = runtime, GPUS[runtime.gpu]
        self._handles = itertools.count(1)
        self._cubins: dict[int, bytes] = {}
        self._symbols: dict[tuple[int, str], int] = {}
        self._functions: dict[int, _Function] = {}

    def with_twins(self, compile_module: Callable) -> Callable:
        """Wraps CuPy's compiler, the last place that sees the source."""

        def compile_both(source: str, *arguments: Any) -> Any:
            expressions = arguments[5]  # name_expressions
            forbid(not expressions, "CuPy's own kernels cannot be simulated")
            module = compile_module(source, *arguments)
            self._add_twins(module, source, module.mapping)
            return module

        return compile_both

    def with_twin(self, load_module: Callable) -> Callable:
        """Does the same for ortgrad's own compiler, in cubins.py."""

        def load_both(source: str, expression: str, architecture: str) -> Any:
            module, symbol = load_module(source, expression, architecture)
            self._add_twins(module, source, {expression: symbol})
            return module, symbol

        return load_both

    def _add_twins(self, module: Any, source: str, symbols: dict[str, str]) -> None:
        cubin = self._cubins.pop(module.ptr)
        for expression, symbol in symbols.items():
            handle = self._symbols[module.ptr, symbol] = next(self._handles)
            twin = twin_of(source, expression, self._gpu.capability)
            resources = Resources.of(cubin, symbol)
            if resources.stack_bytes:
                self._spilling.add(expression)
            self._functions[handle] = _Function(twin, resources, self._runtime.getDevice())

    def moduleLoadData(self, cubin: bytes) -> int:
        handle = next(self._handles)
        self._cubins[handle] = cubin
        return handle

    def moduleUnload(self, module: int) -> None:
        pass

    def moduleGetFunction(self, module: int, symbol: str) -> int:
        return self._symbols[module, symbol]

    def funcGetAttribute(self, attribute: int, handle: int) -> int:
        assert attribute == _DYNAMIC_SHARED_LIMIT
        self._runtime.require_context("cuFuncGetAttribute")
        return self._functions[handle].shared_limit

    def funcSetAttribute(self, handle: int, attribute: int, value: int) -> None:
        assert attribute == _DYNAMIC_SHARED_LIMIT
        forbid(value > self._gpu.shared_bytes, f"launch limit: an opt-in to {value} shared bytes")
        self._functions[handle].shared_limit = value

    def launchKernel(self, handle: int, *details: int) -> None:
        grid, block = details[:3], details[3:6]
        shared_bytes, stream_handle, arguments, _ = details[6:]
        function, device = self._functions[handle], self._runtime.getDevice()
        name = function.twin.expression
        self._runtime.require_context(f"{name} is launched")
        function.resources.check_block(name, block)
        forbid(
            shared_bytes > function.shared_limit,
            f"launch limit: {name} with {shared_bytes} bytes of shared memory and no opt-in",
        )
        with self._runtime.lock:
            stream = self._runtime.enqueue("launch", 0, stream_handle, name)
            forbid(
                {function.device, stream.device} != {device},
                f"{name} is launched on device {device} with the stream or code of another",
            )
            values, strays = self._translate(function.twin, arguments, stream)
            try:
                function.twin.launch(grid, block, shared_bytes, values)
            except Fault as fault:
                raise Fault("; ".join([str(fault), *strays])) from None

    def _translate(
        self, twin: Twin, arguments: int, stream: Stream
    ) -> tuple[Sequence[Pointer | bytes], list[str]]:
        """Also returns what is wrong with each pointer that the kernel must not follow."""
        addresses = (ctypes.c_void_p * len(twin.parameters)).from_address(arguments)
        values: list[Pointer | bytes] = []
        strays = []
        for index, parameter in enumerate(twin.parameters):
            values.append(ctypes.string_at(addresses[index], parameter.size))
            if parameter.is_pointer and (address := int.from_bytes(values[-1], "little")):
                try:
                    values[-1], uses = self._runtime.heap.find(address, stream.device)
                except Fault as fault:
                    strays.append(f"argument {index}: {fault}")
                else:
                    uses.add(stream, parameter.writable, f"argument {index} of {twin.expression}")
        return values, strays
