"""Puts two simulated GPUs under the real CuPy, by replacing the CUDA calls at its bottom.

CuPy's compilation, cache, argument packing, pool and streams all run as they are. Work is done at
once, but checked as if it were queued. CuPy's own kernels cannot run.
"""

import functools
import os
import sys
from types import ModuleType

from simulator import cache
from simulator.driver import capsules
from simulator.driver.driver_api import Driver
from simulator.driver.runtime_api import DEVICES, MEMORY_BYTES, Event, Runtime

__all__ = [
    "DEVICES",
    "MEMORY_BYTES",
    "Event",
    "events",
    "install",
    "opened",
    "spilling",
    "take_faults",
]

events: list[Event] = []
opened: set[int] = set()  # The devices that have been given a context.
spilling: set[str] = set()  # The kernels loaded so far that use local memory.
_faults: list[Exception] = []


def take_faults() -> list[Exception]:
    """What went wrong since the last call. No exception can pass through CuPy's C code."""
    return [_faults.pop(0) for _ in range(len(_faults))]


@functools.cache
def install(gpu: str = "H100") -> None:
    assert "cupy" not in sys.modules, "CuPy has already looked up the real CUDA functions"
    os.environ["CUPY_CACHE_DIR"] = str(cache.FOLDER / "cupy")
    from cupy_backends.cuda.api import driver as driver_module
    from cupy_backends.cuda.api import runtime as runtime_module

    runtime = Runtime(events, opened)
    runtime.gpu = gpu
    driver = Driver(runtime, spilling)
    capsules.replace(runtime_module, runtime, _faults)
    capsules.replace(driver_module, driver, _faults)

    import cupy

    from ortgrad.kernels.cuda.runtime import cubins

    compiler = cupy.cuda.compiler
    compiler._compile_with_cache_cuda = driver.with_twins(compiler._compile_with_cache_cuda)
    cubins.load_module = driver.with_twin(cubins.load_module)
    _watch_the_pool(cupy, runtime)


def _watch_the_pool(cupy: ModuleType, runtime: Runtime) -> None:
    """The pool rounds sizes up and reuses blocks, and tells CUDA of neither."""
    pool = cupy.get_default_memory_pool()
    for index in range(DEVICES):
        with cupy.cuda.Device(index):
            pool.set_limit(MEMORY_BYTES)

    def allocate(size: int) -> object:
        pooled = pool.malloc(size)
        if size == 0:
            return pooled
        lease = runtime.lease(pooled, size, cupy.cuda.get_current_stream().ptr)
        memory = cupy.cuda.UnownedMemory(pooled.ptr, size, lease, pooled.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocate)
