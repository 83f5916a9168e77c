"""Uploads through pinned host memory, which a GPU reads while the host and its kernels go on."""

import collections
import ctypes
import math
import threading
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt

from ortgrad.opset.core.numerics import Array

# A large array goes up in chunks, so that the host fills one while the GPU reads another.
CHUNK_BYTES = 4 << 20
# The host waits once it is this far ahead of the GPU, since pinned memory cannot be swapped out.
MOST_BYTES_UNDER_WAY = 32 << 20

_runtime = cupy.cuda.runtime


class PinnedStream:
    """A new stream of a GPU, with the pinned arrays that its queued uploads have yet to read.

    Any thread may use it.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = cupy.cuda.Device(gpu)
        with self._gpu:
            self.stream = cupy.cuda.Stream(non_blocking=True)
        self._under_way = collections.deque[tuple[Any, Array]]()  # Each with the event of its end.
        self._bytes_under_way = 0
        self._lock = threading.Lock()

    def pinned(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        """Returns an uninitialised array from CuPy's pool of pinned memory."""
        with self._gpu:  # Pinning opens a context on whichever GPU is current.
            memory = cupy.cuda.alloc_pinned_memory(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.ndarray(shape, dtype, memory)

    def send(self, target: int, array: Array) -> None:
        """Queues the upload of an array from `pinned`.

        The caller may drop the array at once, but must not change it until the copy has ended.
        """
        with self._gpu, self._lock:
            self._under_way.append((self._copy(target, array.ctypes.data, array.nbytes), array))
            self._bytes_under_way += array.nbytes
            self._drop_finished()

    def upload(self, target: int, source: int, size: int) -> None:
        """Queues the upload of any host memory, which may be changed or freed once this returns."""
        with self._gpu:
            # Memory that is pinned already reaches the GPU sooner than the host could copy it.
            if size > CHUNK_BYTES and _is_pinned(source):
                self._copy(target, source, size).synchronize()
                return
        for start in range(0, size, CHUNK_BYTES):
            chunk = self.pinned([min(CHUNK_BYTES, size - start)], np.uint8)
            ctypes.memmove(chunk.ctypes.data, source + start, chunk.nbytes)
            self.send(target + start, chunk)

    def wait_for(self, other: Any) -> None:
        """Queues this stream's later work behind all that another stream has been given."""
        with self._gpu:
            self.stream.wait_event(other.record())

    def _copy(self, target: int, source: int, size: int) -> Any:
        """Queues an upload, and returns the event of its end."""
        _runtime.memcpyAsync(target, source, size, _runtime.memcpyHostToDevice, self.stream.ptr)
        return self.stream.record(cupy.cuda.Event(block=True, disable_timing=True))

    def _drop_finished(self) -> None:
        while self._under_way:
            ended, _ = self._under_way[0]
            if not ended.done:
                if self._bytes_under_way <= MOST_BYTES_UNDER_WAY:
                    return
                ended.synchronize()
            self._bytes_under_way -= self._under_way.popleft()[1].nbytes


def _is_pinned(address: int) -> bool:
    return bool(_runtime.pointerGetAttributes(address).type == _runtime.memoryTypeHost)
