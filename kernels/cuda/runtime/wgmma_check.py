"""Whether a GPU uses wgmma: the user's switch, and a trial of each kernel before its first use."""

import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from cupy.cuda import runtime

from ortgrad.kernels.cuda.conv.gemm.tiling import Tile, wgmma_tiles
from ortgrad.kernels.cuda.plan import Hardware, Kernel, Launch, Plan
from ortgrad.kernels.cuda.planners import Layout, make_plan
from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP, CONV_WGRAD
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import Attributes, Operator

SWITCH = "ORTGRAD_WGMMA"

_ATTRIBUTES = {"channels_last": 1, "auto_pad": "SAME_UPPER", "math": "fast"}


def wgmma_wanted(capability: int) -> bool:
    """Whether to use wgmma, which exists only on sm_90 and not on later GPUs."""
    value = os.environ.get(SWITCH) or "1"
    require(value in ("0", "1"), f"{SWITCH} must be 0 or 1, not {value!r}")
    return capability == 90 and value == "1"


class Gpu(Protocol):
    hardware: Hardware

    def allocate(self, size: int) -> int: ...
    def release(self, address: int) -> None: ...
    def copy(self, target: int, source: int, size: int, kind: int) -> None: ...
    def run(self, plan: Plan, port_addresses: Sequence[int]) -> None: ...


@dataclasses.dataclass(frozen=True)
class Trial:
    """A node on small integers, so that any order of summation gives the same bits."""

    operator: Operator
    inputs: tuple[Layout, ...]
    result: Layout
    attributes: Attributes = dataclasses.field(default_factory=dict)

    def plan(self, hardware: Hardware) -> Plan:
        """Plans as if for one multiprocessor, so that the channels alone decide the tile."""
        alone = dataclasses.replace(hardware, multiprocessors=1)
        return make_plan(alone, self.operator, {**_ATTRIBUTES, **self.attributes}, self._layouts())

    def run(self, gpu: Gpu, hardware: Hardware) -> Array:
        """Returns the node's result, in which any element that was not written is NaN."""
        random, addresses = np.random.default_rng(0), [0] * len(self._layouts())
        result = np.full(self.result.shape, np.nan, self.result.dtype)
        arrays = {
            slot: random.integers(-2, 3, layout.shape).astype(layout.dtype)
            for slot, layout in enumerate(self.inputs)
            if layout.values is None
        }
        result_slot = len(self.operator.inputs)
        try:
            for slot, array in (arrays | {result_slot: result}).items():
                addresses[slot] = gpu.allocate(array.nbytes)
                gpu.copy(
                    addresses[slot], array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice
                )
            gpu.run(self.plan(hardware), addresses)
            download = runtime.memcpyDeviceToHost
            gpu.copy(result.ctypes.data, addresses[result_slot], result.nbytes, download)
        finally:
            for address in filter(None, addresses):
                gpu.release(address)
        return result

    def _layouts(self) -> list[Layout | None]:
        absent = len(self.operator.inputs) - len(self.inputs)
        return [
            *self.inputs,
            *[None] * absent,
            self.result,
            *[None] * (len(self.operator.outputs) - 1),
        ]


def _trials_of(tile: Tile) -> Iterator[tuple[Kernel, list[Trial]]]:
    """Yields the trials for each of a tile's kernels.

    Each nearly fills the tile, reads padding, and sums more terms than one chain of the engine.
    """

    def tensor(*shape: int, dtype: np.dtype[Any] = tile.dtype) -> Layout:
        return Layout(dtype, shape)

    columns = tile.width - 8
    source, target = tensor(1, 9, 13, 128), tensor(1, 9, 13, columns)
    x_shape = Layout(np.dtype(np.int64), (4,), values=target.shape)
    forward = Trial(CONV_FPROP, (source, tensor(columns, 3, 3, 128)), target)
    backward = Trial(CONV_DGRAD, (source, tensor(128, 3, 3, columns), x_shape), target)
    yield tile.kernel("gemm_correlate"), [forward, backward]
    dy, x = tensor(1, 33, 33, columns), tensor(1, 33, 33, 8)
    dw = tensor(columns, 3, 5, 8, dtype=np.dtype(np.float32))
    yield (
        tile.kernel("gemm_weight_gradient"),
        [Trial(CONV_WGRAD, (dy, x), dw, {"kernel_shape": (3, 5), "split_k": 1})],
    )


def all_trials() -> dict[Kernel, list[Trial]]:
    types = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
    return dict(pair for dtype in types for tile in wgmma_tiles(dtype) for pair in _trials_of(tile))


class WgmmaCheck:
    """Compares each wgmma kernel with mma.sync, once on each GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._untried = all_trials()
        self._finding: str | None = None
        self._lock = threading.Lock()

    def describe(self) -> str:
        """Says which instruction bf16 and fp16 convolution uses, and why."""
        if self._finding:
            return f"mma.sync, since {self._finding}"
        if not self._gpu.hardware.wgmma:
            return (
                f"mma.sync, since {SWITCH}=0" if self._gpu.hardware.capability == 90 else "mma.sync"
            )
        passed = len(all_trials()) - len(self._untried)
        return f"wgmma; {passed} kernel(s) used, each after it matched mma.sync"

    def passes(self, plan: Plan) -> bool:
        """Tries the plan's untried wgmma kernels, and says whether they all passed.

        After a failure it has warned, and the GPU must plan without wgmma from then on.
        """
        with self._lock:
            for kernel in (step.kernel for step in plan.steps if isinstance(step, Launch)):
                for trial in self._untried.get(kernel, ()):
                    if self._finding:  # Another thread has warned.
                        return False
                    if failure := self._failure(trial, plan.hardware):
                        self._finding = f"{kernel.expression} for {trial.operator.name} {failure}"
                        _warn(self._finding)
                        return False
                self._untried.pop(kernel, None)
        return True

    def _failure(self, trial: Trial, hardware: Hardware) -> str | None:
        expected = trial.run(self._gpu, dataclasses.replace(hardware, wgmma=False))
        try:
            wrong = np.count_nonzero(trial.run(self._gpu, hardware) != expected)
        except Exception as error:  # The compiler's and the driver's errors share no other base.
            return f"fails ({type(error).__name__}: {str(error).strip()[:300]})"
        return f"differs from mma.sync in {wrong} of {expected.size} values" if wrong else None


def _warn(finding: str) -> None:
    message = (
        f"ortgrad's wgmma kernel {finding}, so this GPU uses mma.sync instead. "
        f"Please report this. {SWITCH}=0 selects mma.sync from the start."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
