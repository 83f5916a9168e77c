"""The float32 tensors that stay on the session's device from step to step."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.numerics import Array

_CACHE_LINE = 64
_GPU_ALIGNMENT = 256  # This is what CUDA gives an allocation, and the kernels count on it.


class HostBuffer:
    place = ("cpu", 0)

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.address = array, array.shape, int(array.ctypes.data)

    def read(self) -> Array:
        """Valid until the next step."""
        return self._array

    def write(self, array: Array) -> None:
        self._array[...] = array


class GpuBuffer:
    """Owns its memory, unless it is a view that starts at `offset` elements into another."""

    def __init__(
        self, shape: tuple[int, ...], gpu: int, base: "GpuBuffer | None" = None, offset: int = 0
    ) -> None:
        from cupy.cuda import runtime

        from ortgrad.kernels.cuda.runtime.provider import get_device

        self._device = get_device(gpu)
        self._up, self._down = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost
        self.place, self.shape, self._base = ("cuda", gpu), shape, base
        if base is None:
            self.address: int = self._device.allocate(4 * max(math.prod(shape), 1))
            weakref.finalize(self, self._device.release, self.address).atexit = False
        else:
            self.address = base.address + 4 * offset

    def read(self) -> Array:
        return self.read_into(np.empty(self.shape, np.float32))

    def read_into(self, array: Array) -> Array:
        self._device.copy(array.ctypes.data, self.address, array.nbytes, self._down)
        return array

    def write(self, array: Array) -> None:
        dense = np.ascontiguousarray(np.broadcast_to(array, self.shape), np.float32)
        self._device.copy(self.address, dense.ctypes.data, dense.nbytes, self._up)


Buffer = HostBuffer | GpuBuffer
Buffers = Mapping[str, Buffer]
Shapes = Mapping[str, tuple[int, ...]]


class Block:
    """Lays tensors side by side, so that they travel between processes as one flat array.

    On a GPU that array is a copy in pinned host memory. Scalars live in its tail, on the host.
    """

    def __init__(self, shapes: Shapes, gpu: int | None) -> None:
        names = sorted(shapes, key=lambda name: (not shapes[name], name))
        unit = (_CACHE_LINE if gpu is None else _GPU_ALIGNMENT) // 4
        sizes = [math.prod(shapes[name]) for name in names]
        starts = list(itertools.accumulate((-(-size // unit) * unit for size in sizes), initial=0))
        on_gpu = 0 if gpu is None else sum(map(bool, shapes.values()))
        self._device_part: GpuBuffer | None = None
        if gpu is None or not starts[on_gpu]:
            self._flat = _aligned((starts[-1],))
        else:
            from ortgrad.kernels.cuda.runtime.provider import get_device

            self._flat = get_device(gpu).ahead.pinned([starts[-1]], np.float32)
            self._device_part = GpuBuffer((starts[on_gpu],), gpu)
        self._flat[:] = 0  # The gaps are added up too.
        self.send()
        self.buffers: dict[str, Buffer] = {
            name: HostBuffer(self._flat[start : start + size].reshape(shapes[name]))
            if gpu is None or not shapes[name]
            else GpuBuffer(shapes[name], gpu, self._device_part, start)
            for name, start, size in zip(names, starts, sizes, strict=False)
        }

    def fetch(self) -> Array:
        """Returns the flat array, up to date. Call `send` after changing it."""
        if (part := self._device_part) is not None:
            part.read_into(self._flat[: part.shape[0]])
        return self._flat

    def send(self) -> None:
        if (part := self._device_part) is not None:
            part.write(self._flat[: part.shape[0]])


# The groups of state, which are the bits of a side. The first is what an update writes. The second
# is what a batch writes: the running statistics and the sums of gradients.
BY_UPDATE, BY_BATCH = 1, 2
# The blocks into which the second group is packed, where several processes train together.
SUMS, STATISTICS = "sums", "statistics"


class Store:
    """Holds two buffers for each tensor that changes, and one for each that does not.

    A run reads the buffers of one side and writes the spare ones, so a run that fails changes
    nothing. `groups` has the group of each tensor that changes. `first` gives a tensor's contents.
    `blocks` names the tensors of the second group that lie side by side.
    """

    def __init__(
        self,
        shapes: Shapes,
        groups: Mapping[str, int],
        first: Callable[[str], Array],
        gpu: int | None,
        blocks: Mapping[str, Iterable[str]],
    ) -> None:
        def allocate(name: str, copy: int) -> Buffer:
            for block in self._blocks[copy].values():
                if name in block.buffers:
                    return block.buffers[name]
            shape = shapes[name]  # Arithmetic on scalars is the host's, so they live there.
            return (
                GpuBuffer(shape, gpu) if shape and gpu is not None else HostBuffer(_aligned(shape))
            )

        if gpu is None:
            elements = sum(math.prod(shapes[name]) for name in (*shapes, *groups))
            require_memory("holding the weights and the optimizer's state", 4 * elements)
        self.groups = groups
        self._blocks = [
            {part: Block({n: shapes[n] for n in names}, gpu) for part, names in blocks.items()}
            for _ in range(2)
        ]
        buffers = {name: allocate(name, 0) for name in shapes}
        for name, buffer in buffers.items():
            buffer.write(first(name))
        spares = {name: allocate(name, 1) for name in groups}
        self._sides = [
            buffers | {name: spares[name] for name, group in groups.items() if group & side}
            for side in range(4)
        ]

    def current(self, side: int) -> Buffers:
        return self._sides[side]

    def spare(self, side: int) -> Buffers:
        return self._sides[side ^ BY_UPDATE ^ BY_BATCH]

    def spare_block(self, side: int, part: str) -> Block:
        return self._blocks[not side & BY_BATCH][part]

    def members(self, groups: int) -> set[str]:
        return {name for name, group in self.groups.items() if group & groups}

    def carry_over(self, side: int, names: Iterable[str]) -> None:
        """Copies tensors to their spare buffers, so that they outlast a change of sides."""
        for name in names:
            self.spare(side)[name].write(self.current(side)[name].read())


def _aligned(shape: tuple[int, ...]) -> Array:
    """Returns an uninitialised float32 array that starts on a cache line."""
    size = 4 * math.prod(shape)
    block = np.empty(size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return block[start : start + size].view(np.float32).reshape(shape)
