"""The calls to the CUDA runtime that CuPy makes, under CuPy's names for them."""

import ctypes
import dataclasses
import itertools
import threading
from typing import Any

import numpy as np

from simulator.driver.heap import Heap, Lease, device_of
from simulator.driver.pinned import PinnedMemory
from simulator.driver.streams import Progress, Stream, Streams, merge
from simulator.fault import forbid
from simulator.memory import Pointer
from simulator.twin import GPUS

DEVICES = 2
MEMORY_BYTES = 12 << 30

_NON_BLOCKING = 1
_PAGEABLE_MEMORY, _PINNED_MEMORY, _DEVICE_MEMORY = range(3)
_NOT_READY = 600
_INFERRED_KIND = 4
# By whether the target and the source are on a device: the cudaMemcpyKind, and the event.
_COPIES = {(True, False): (1, "upload"), (False, True): (2, "download"), (True, True): (3, "copy")}


@dataclasses.dataclass(frozen=True)
class Event:
    kind: str  # upload, download, copy, memset, launch, synchronize or malloc (from the pool).
    bytes: int
    stream: int
    device: int
    expression: str | None = None
    pinned: bool = False  # Whether the host's side of a copy is pinned memory.


class _Current(threading.local):
    device = 0
    has_context = False  # The driver's calls need one, and a new thread starts without.


def _nothing(*_: object) -> None:
    pass


def _zero(*_: object) -> int:
    return 0


def _host_bytes(address: int, size: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Runtime:
    """Calls that CuPy makes under a lock of its own, or from a destructor, must not take ours."""

    gpu = "H100"

    def __init__(self, events: list[Event], opened: set[int]) -> None:
        self.lock = threading.RLock()
        self.heap = Heap()
        self.opened = opened
        self._events = events
        self._current = _Current()
        self._streams = Streams(DEVICES)
        self._handles = itertools.count(1)
        self._markers: dict[int, Progress] = {}  # CUDA's events.
        self._pinned = PinnedMemory()

    free = streamDestroy = staticmethod(_nothing)
    streamIsCapturing = staticmethod(_zero)

    def driverGetVersion(self) -> int:
        return 13000

    def getDeviceCount(self) -> int:
        return DEVICES

    def getDevice(self) -> int:
        return self._current.device

    def setDevice(self, device: int) -> None:
        forbid(device not in range(DEVICES), f"there is no device {device}")
        self._current.device = device
        self._ensure_context()

    def _ensure_context(self) -> None:
        """Since CUDA 12, merely setting a device opens a context on it."""
        self._current.has_context = True
        self.opened.add(self._current.device)

    def require_context(self, call: str) -> None:
        forbid(not self._current.has_context, f"{call} in a thread that has no context")

    def deviceGetAttribute(self, attribute: int, device: int) -> int:
        gpu = GPUS[self.gpu]
        major, minor = divmod(gpu.capability, 10)
        return {16: gpu.multiprocessors, 75: major, 76: minor, 97: gpu.shared_bytes}.get(
            attribute, 0
        )

    def getDeviceProperties(self, device: int) -> dict[str, Any]:
        return {"name": f"Simulated {self.gpu}".encode(), "totalGlobalMem": MEMORY_BYTES}

    def malloc(self, size: int) -> int:
        return self.heap.reserve(self.getDevice())

    def lease(self, pooled: Any, size: int, stream: int) -> Lease:
        with self.lock:
            self._events.append(Event("malloc", size, stream, pooled.device_id))
            return Lease(pooled, self.heap.allocate(pooled.ptr, size))

    def hostAlloc(self, size: int, flags: int) -> int:
        return self._pinned.allocate(size)

    def freeHost(self, address: int) -> None:
        self._pinned.free(address)

    def pointerGetMemoryType(self, address: int) -> int:
        if device_of(address) is not None:
            return _DEVICE_MEMORY
        return _PAGEABLE_MEMORY if self._pinned.find(address) is None else _PINNED_MEMORY

    def pointerGetAttributes(self, address: int) -> object:
        from cupy_backends.cuda.api.runtime import PointerAttributes

        device, kind = device_of(address), self.pointerGetMemoryType(address)
        return PointerAttributes(-2 if device is None else device, address, 0, kind)

    def memcpyAsync(self, target: int, source: int, size: int, kind: int, handle: int) -> None:
        if size == 0:
            return
        sides = (device_of(target) is not None, device_of(source) is not None)
        forbid(sides not in _COPIES, "a copy from the host to the host")
        true_kind, name = _COPIES[sides]
        forbid(kind not in (true_kind, _INFERRED_KIND), f"cudaMemcpyKind {kind} for this {name}")
        with self.lock:
            pinned = self._pinned.find(source)
            host = self._pinned.find(target) if name == "download" else pinned
            stream = self.enqueue(name, size, handle, pinned=host is not None)
            if pinned is not None:
                self._pinned.watch(stream, pinned[:size])
            if name == "upload":
                self._use(target, stream, True, name).write(_host_bytes(source, size))
            elif name == "download":
                _host_bytes(target, size)[:] = self._use(source, stream, False, name).read(size)
            else:
                origin = self._use(source, stream, False, name)
                self._use(target, stream, True, name).copy_from(origin, size)

    def memcpy(self, target: int, source: int, size: int, kind: int) -> None:
        """Only a download is sure to be complete when this returns."""
        self.memcpyAsync(target, source, size, kind, 0)
        if device_of(target) is None:
            self.streamSynchronize(0)

    def memsetAsync(self, target: int, byte: int, size: int, handle: int) -> None:
        if size:
            with self.lock:
                stream = self.enqueue("memset", size, handle)
                self._use(target, stream, True, "memset").fill(byte, size)

    def memset(self, target: int, byte: int, size: int) -> None:
        self.memsetAsync(target, byte, size, 0)

    def streamCreate(self) -> int:
        return self.streamCreateWithFlags(0)

    def streamCreateWithFlags(self, flags: int) -> int:
        with self.lock:
            return self._streams.create(self.getDevice(), not flags & _NON_BLOCKING)

    def streamCreateWithPriority(self, flags: int, priority: int) -> int:
        return self.streamCreateWithFlags(flags)

    def streamSynchronize(self, handle: int) -> None:
        with self.lock:
            self._host_waits_for(self.enqueue("synchronize", 0, handle).progress)

    def deviceSynchronize(self) -> None:
        with self.lock:
            self.enqueue("synchronize", 0, 0)
            for stream in self._streams.on_device(self.getDevice()):
                self._host_waits_for(stream.progress)

    def eventCreateWithFlags(self, flags: int) -> int:
        return next(self._handles)

    def eventDestroy(self, marker: int) -> None:
        self._markers.pop(marker, None)

    def eventRecord(self, marker: int, handle: int) -> None:
        with self.lock:
            stream = self._streams.find(handle, self.getDevice())
            self._streams.enqueue(stream)
            self._markers[marker] = dict(stream.progress)

    def eventSynchronize(self, marker: int) -> None:
        with self.lock:
            self._events.append(Event("synchronize", 0, 0, self.getDevice()))
            self._host_waits_for(self._markers.get(marker, {}))

    def eventQuery(self, marker: int) -> int:
        """The device is as slow as it can be: work ends only when the host waits for it."""
        return 0 if self._streams.host_has_seen(self._markers.get(marker, {})) else _NOT_READY

    def streamWaitEvent(self, handle: int, marker: int) -> None:
        with self.lock:
            stream = self._streams.find(handle, self.getDevice())
            merge(stream.progress, self._markers.get(marker, {}))

    def enqueue(
        self, kind: str, size: int, handle: int, expression: str | None = None, pinned: bool = False
    ) -> Stream:
        stream = self._streams.find(handle, self.getDevice())
        self._streams.enqueue(stream)
        self._events.append(Event(kind, size, handle, stream.device, expression, pinned))
        return stream

    def _host_waits_for(self, progress: Progress) -> None:
        self._streams.host_waits_for(progress)
        self._pinned.check(self._streams.host_has_seen)

    def _use(self, address: int, stream: Stream, writing: bool, what: str) -> Pointer:
        """Unlike a kernel, a copy may reach any device."""
        pointer, uses = self.heap.find(address, device_of(address) or 0)
        uses.add(stream, writing, f"this {what}")
        return pointer
