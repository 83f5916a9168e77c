"""The float32 tensors that stay on the session's device from step to step."""

import math
import weakref
from collections.abc import Callable, Collection, Mapping

import numpy as np

from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.numerics import Array

_CACHE_LINE = 64


class HostBuffer:
    place = ("cpu", 0)

    def __init__(self, shape: tuple[int, ...]) -> None:
        size = 4 * math.prod(shape)
        block = np.empty(size + _CACHE_LINE, np.uint8)
        start = -block.ctypes.data % _CACHE_LINE
        self._array = block[start : start + size].view(np.float32).reshape(shape)
        self.shape, self.address = shape, int(block.ctypes.data) + start

    def read(self) -> Array:
        """Valid until the next step."""
        return self._array

    def write(self, array: Array) -> None:
        self._array[...] = array


class GpuBuffer:
    def __init__(self, shape: tuple[int, ...], gpu: int) -> None:
        from cupy.cuda import runtime

        from ortgrad.kernels.cuda.runtime.provider import get_device

        self._device = get_device(gpu)
        self._up, self._down = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost
        self.place, self.shape = ("cuda", gpu), shape
        self.address = self._device.allocate(4 * max(math.prod(shape), 1))
        weakref.finalize(self, self._device.release, self.address).atexit = False

    def read(self) -> Array:
        array = np.empty(self.shape, np.float32)
        self._device.copy(array.ctypes.data, self.address, array.nbytes, self._down)
        return array

    def write(self, array: Array) -> None:
        dense = np.ascontiguousarray(np.broadcast_to(array, self.shape), np.float32)
        self._device.copy(self.address, dense.ctypes.data, dense.nbytes, self._up)
        self._device.synchronize()  # The copy is queued, and `dense` is about to go.


Buffer = HostBuffer | GpuBuffer
Buffers = Mapping[str, Buffer]


def allocate_sets(
    shapes: Mapping[str, tuple[int, ...]],
    changing: Collection[str],
    read: Callable[[str], Array],
    stored: Collection[str],
    gpu: int | None,
) -> tuple[Buffers, Buffers]:
    """A step reads one set and writes the other. What no step changes is shared by both.

    In the first set, `read` fills the buffers in `stored`, and the rest are zeros.
    """

    def allocate(name: str) -> Buffer:
        shape = shapes[name]  # Arithmetic on scalars is the host's, so they live there.
        return HostBuffer(shape) if gpu is None or not shape else GpuBuffer(shape, gpu)

    if gpu is None:
        elements = sum(math.prod(shapes[name]) for name in (*shapes, *changing))
        require_memory("holding the weights and the optimizer's state", 4 * elements)
    first = {name: allocate(name) for name in shapes}
    for name, buffer in first.items():
        buffer.write(read(name) if name in stored else np.zeros((), np.float32))
    return first, first | {name: allocate(name) for name in changing}
