"""Times the host's share of a CUDA run: ORT, the provider and CuPy, over an idle driver.

It needs no GPU. What a real driver spends on a launch comes on top.
"""

import argparse
import collections
import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from simulator import cache
from simulator.driver import capsules
from simulator.driver.heap import device_of
from simulator.driver.runtime_api import Runtime

calls = collections.Counter()


class IdleRuntime(Runtime):
    """It has one device. Its calls are Python, so they still cost more than CUDA's own queries."""

    getDevice = staticmethod(int)
    setDevice = staticmethod(lambda _: None)

    def malloc(self, size):
        calls["driver allocations"] += 1
        return super().malloc(size)

    def memcpyAsync(self, target, source, size, kind, stream):
        calls["copies"] += 1
        if device_of(target) is None:
            ctypes.memset(target, 0, size)

    def memsetAsync(self, *_):
        calls["launches"] += 1

    def streamSynchronize(self, stream):
        calls["synchronisations"] += 1


class IdleDriver:
    def launchKernel(self, *_):
        calls["launches"] += 1

    moduleLoadData = moduleGetFunction = funcGetAttribute = staticmethod(lambda *_: 1)
    moduleUnload = funcSetAttribute = staticmethod(lambda *_: None)


def install_idle_driver():
    os.environ["CUPY_CACHE_DIR"] = str(cache.FOLDER / "cupy")
    from cupy_backends.cuda.api import driver, runtime

    capsules.replace(runtime, IdleRuntime([]), [])
    capsules.replace(driver, IdleDriver(), [])


def measure(name, run, repeats):
    for _ in range(3):  # The first plans and compiles, and a trainer has two sets of buffers.
        run()
    times = []
    for _ in range(repeats):
        calls.clear()
        start = time.perf_counter()
        run()
        times.append(1e6 * (time.perf_counter() - start))
    each = np.array([min(times), np.median(times)]) / calls["launches"]
    kinds = ("launches", "copies", "synchronisations", "driver allocations")
    counts = ", ".join(f"{calls[kind]} {kind}" for kind in kinds)
    print(f"{name}: {each[0]:.1f} µs a launch (median {each[1]:.1f}); {counts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--repeats", type=int, default=200)
    options = parser.parse_args()
    install_idle_driver()

    import ortgrad
    from ortgrad.tools.models.resnet import resnet18

    model, settings = resnet18(), {"device": "cuda", "precision": options.precision}
    feeds = {"x": np.zeros((options.batch, 3, 224, 224), np.float32)}
    session = ortgrad.InferenceSession(model, **settings)
    measure("ResNet-18 inference", lambda: session.run(None, feeds), options.repeats)
    trainer, labels = ortgrad.Trainer(model, **settings), np.zeros(options.batch, np.int64)
    measure("ResNet-18 training step", lambda: trainer.step(feeds, labels), options.repeats)


if __name__ == "__main__":
    main()
