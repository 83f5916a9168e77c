"""Puts a driver that does nothing under the real CuPy, to time the host's share of the work.

Nothing is compiled, copied or computed. Work ends at once, and downloads give zeros.
"""

import collections
import ctypes
from typing import Any

from simulator.driver import capsules
from simulator.driver.heap import device_of
from simulator.driver.runtime_api import Runtime

calls = collections.Counter[str]()


class _IdleRuntime(Runtime):
    """It has one device. Its calls are Python, so they still cost more than CUDA's own queries."""

    getDevice = staticmethod(int)
    setDevice = eventRecord = streamWaitEvent = staticmethod(lambda *_: None)
    eventQuery = staticmethod(lambda _: 0)

    def malloc(self, size: int) -> int:
        calls["driver allocations"] += 1
        return super().malloc(size)

    def memcpyAsync(self, target: int, source: int, size: int, kind: int, handle: int) -> None:
        calls["copies"] += 1
        if device_of(target) is None:
            ctypes.memset(target, 0, size)

    def memsetAsync(self, target: int, byte: int, size: int, handle: int) -> None:
        calls["launches"] += 1

    def streamSynchronize(self, handle: int) -> None:
        calls["synchronisations"] += 1


class _IdleDriver:
    def launchKernel(self, *_: int) -> None:
        calls["launches"] += 1

    moduleLoadData = moduleGetFunction = funcGetAttribute = staticmethod(lambda *_: 1)
    moduleUnload = funcSetAttribute = staticmethod(lambda *_: None)


def install() -> None:
    from cupy_backends.cuda.api import driver, runtime

    capsules.replace(runtime, _IdleRuntime([], set()), [])
    capsules.replace(driver, _IdleDriver(), [])

    import cupy

    from ortgrad.kernels.cuda.runtime import cubins

    def empty_module(source: str, *arguments: Any) -> Any:
        module = cupy.cuda.function.Module()
        module.load(b"")
        module._set_mapping(dict.fromkeys(arguments[5], "kernel"))
        return module

    def empty_cubin(*_: str) -> tuple[Any, str]:
        module = cupy.cuda.function.Module()
        module.load(b"")
        return module, "kernel"

    cupy.cuda.compiler._compile_with_cache_cuda, cubins.load_module = empty_module, empty_cubin
