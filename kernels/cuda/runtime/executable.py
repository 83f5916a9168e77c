"""A plan made ready to run, so that each run has little left to do on the host.

The driver takes a pointer to each kernel argument, and these pointers are computed once. For a
tensor, the pointer leads into a table of addresses, so a run only has to fill in that table.
"""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from ortgrad.kernels.cuda.plan import Argument, Buffer, ByValue, Launch, Plan, Struct, Zero

_driver, _runtime = cupy.cuda.driver, cupy.cuda.runtime
_ADDRESS_BYTES = ctypes.sizeof(ctypes.c_size_t)


class Executable:
    def __init__(
        self,
        plan: Plan,
        ports: int,
        functions: Sequence[Any],
        constants: Mapping[Buffer, Any],
        stream: Any,
    ) -> None:
        """`functions` has the CuPy function of each launch, and `constants` their device memory."""
        self._ports, self._stream = ports, stream
        # Keeps alive all that the driver points to.
        self._kept: list[object] = [functions, constants]
        self._table = (ctypes.c_size_t * plan.slots)()
        self._table_in_use = threading.Lock()
        for buffer, memory in constants.items():
            self._table[buffer.slot or 0] = memory.ptr
        self._workspaces = [(buffer.slot or 0, buffer.nbytes) for buffer in plan.workspaces]
        self._parts: list[tuple[ctypes.c_size_t, int, int]] = []  # An address, its slot and offset.
        self._host_lists: list[tuple[int, int, int]] = []  # An argument's address, slot and size.
        self._steps = [
            step if isinstance(step, Zero) else self._driver_arguments(step, function)
            for step, function in zip(plan.steps, functions, strict=True)
        ]

    def run(self, port_addresses: Sequence[int]) -> None:
        """Queues the steps. Their device must be the current one."""
        table = self._table
        with self._table_in_use:
            table[: self._ports] = [*port_addresses[: self._ports]]
            _until_queued = self._allocate_workspaces() if self._workspaces else ()
            for address, slot, offset in self._parts:
                address.value = table[slot] + offset
            for argument, slot, size in self._host_lists:
                ctypes.memmove(argument, table[slot], size)
            for step in self._steps:
                if isinstance(step, Zero):
                    start = table[step.buffer.slot or 0] + step.buffer.offset
                    _runtime.memsetAsync(start, 0, step.buffer.nbytes, self._stream.ptr)
                else:
                    _driver.launchKernel(*step)

    def _allocate_workspaces(self) -> list[Any]:
        memories = []
        with self._stream:
            for slot, size in self._workspaces:
                memories.append(cupy.cuda.alloc(size))
                self._table[slot] = memories[-1].ptr
        return memories

    def _driver_arguments(self, launch: Launch, function: Any) -> tuple[int, ...]:
        pointers = np.array([self._pointer_to(each) for each in launch.arguments], np.uintp)
        self._kept.append(pointers)
        grid, block = ((*sizes, 1, 1)[:3] for sizes in (launch.grid, launch.block))
        queue = launch.shared_bytes, self._stream.ptr
        return function.ptr, *grid, *block, *queue, pointers.ctypes.data, 0

    def _pointer_to(self, argument: Argument) -> int:
        if isinstance(argument, ByValue):
            values = np.zeros(argument.buffer.size, argument.buffer.dtype)
            self._kept.append(values)
            if argument.buffer.slot is not None:
                self._host_lists.append((values.ctypes.data, argument.buffer.slot, values.nbytes))
            return int(values.ctypes.data)
        if not isinstance(argument, Buffer):
            value = argument.packed if isinstance(argument, Struct) else np.asarray(argument)
            self._kept.append(value)
            return int(value.ctypes.data)
        if argument.slot is not None and not argument.offset:
            return ctypes.addressof(self._table) + argument.slot * _ADDRESS_BYTES
        address = ctypes.c_size_t()
        self._kept.append(address)
        if argument.slot is not None:
            self._parts.append((address, argument.slot, argument.offset))
        return ctypes.addressof(address)
