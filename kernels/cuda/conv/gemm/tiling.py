"""The tiles of the implicit GEMM, and a rough model of their speed to choose among them."""

import dataclasses
from typing import Any

import numpy as np

from ortgrad.kernels.cuda.plan import (
    VECTOR_BYTES,
    Hardware,
    Kernel,
    Struct,
    ceil_div,
    cpp_type,
    divisor,
)

STEP_BYTES = 64  # As in tiles.cuh.
LONG_STEPS = 2048  # As in totals.cuh.

_WGMMA_ROWS = 64
# How many times as long a byte takes to come from L2 as to pass through shared memory.
_L2_COST = 4


@dataclasses.dataclass(frozen=True)
class Tile:
    """A block's share of the results, and how it computes them.

    Its methods describe the main loop of main_loop.cuh. halo.py overrides them for its own loops.
    """

    dtype: np.dtype[Any]
    cores: str
    width: int
    stages: int = 3
    height: int = 128
    threads: int = 128

    def __str__(self) -> str:
        """Returns the template arguments of a kernel."""
        block = f"Block<{self.height}, {self.width}, {self.threads}, {self.stages}>"
        return f"{cpp_type(self.dtype)}, {self.cores}, {block}"

    def kernel(self, name: str, *more: str, file: str = "conv/gemm/gemm.cu") -> Kernel:
        arguments = ", ".join([str(self), *more])
        return Kernel(file, f"{name}<{arguments}>", "sm_90a" if self._wgmma else "")

    def shared_bytes(self, steps: int) -> int:
        """Counts the row offsets, and then the larger of the loop's needs and the totals.

        A sum of more than one chain parks 16 bits of each total beside the stages, and a very long
        sum 32.
        """
        results = self.height * self.width
        planes = (steps > self.chain_steps) + (steps > LONG_STEPS)
        loop = self.stage_bytes + planes * 2 * results
        return ceil_div(self.height, 128) * 1024 + max(loop, 4 * results)

    def takes(self, hardware: Hardware, steps: int) -> bool:
        """Whether the tile can compute a sum of this length."""
        return self.shared_bytes(steps) <= hardware.shared_bytes

    def resident(self, hardware: Hardware) -> int:
        """How many blocks share a multiprocessor. The registers allow `kResident` of them."""
        small = (
            self.dtype.itemsize == 2 and (self.height, self.width) == (128, 64) and self.stages == 3
        )
        by_registers = 1 if self._alone else 3 if small else 2
        return min(hardware.blocks_with(self.shared_bytes(LONG_STEPS)), by_registers)

    @property
    def stage_bytes(self) -> int:
        """The shared memory of the whole pipeline."""
        return self.stages * (self.height + self.width) * STEP_BYTES

    @property
    def terms(self) -> int:
        """The terms of the sum that one step adds."""
        return STEP_BYTES // self.dtype.itemsize

    @property
    def chain_steps(self) -> int:
        """The engine's `kChainSteps`."""
        return 32 if self.cores == "FloatCores" or cpp_type(self.dtype) == "bf16" else 16

    @property
    def step_fetch(self) -> int:
        """The bytes that one step copies from L2."""
        return (self.height + self.width) * STEP_BYTES

    @property
    def step_cost(self) -> int:
        """The relative time of one step, taken as its traffic through L2 and shared memory.

        What is fetched is written once, and wgmma reads the right operand for each band of rows.
        """
        rows = self.height + self.height // _WGMMA_ROWS * self.width if self._wgmma else 0
        return (_L2_COST + 1) * self.step_fetch + rows * self.terms * self.dtype.itemsize

    @property
    def idle_steps(self) -> int:
        """The steps lost to filling the pipeline and storing. Only a lone block loses any."""
        return 6 if self._alone else 0

    @property
    def needs_rounded_operand(self) -> bool:
        """Whether the packing pass must round the filter, or the weight gradient's X, to TF32."""
        return self.dtype == np.float32 and self.cores == "TensorCores" and self.width == 64

    def correlation_steps(self, taps: int, tap_packs: int) -> int:
        return ceil_div(taps * tap_packs * VECTOR_BYTES, STEP_BYTES)

    def source_fetch(self, taps: int, tap_packs: int) -> int:
        """The bytes of the source that one block of a correlation copies, padding included."""
        return self.height * taps * tap_packs * VECTOR_BYTES

    def weight_tiles(self, taps: int, tap_packs: int) -> int:
        """The tiles that the weight gradient needs for all its taps and input channels."""
        return ceil_div(taps * tap_packs * VECTOR_BYTES, self.height * self.dtype.itemsize)

    def x_fetch(self, pixels: int, slices: int) -> int:
        """The bytes of X that all the slices of one tile of dW copy, padding included."""
        return pixels * self.height * self.dtype.itemsize

    def halo_struct(self) -> Struct:
        """Returns the `Halo` of halo.cuh, which this loop ignores."""
        return Struct("Halo", taps=divisor(1), lead=np.uint32(0), rows=np.uint32(0))

    @property
    def _alone(self) -> bool:
        return self.height * self.width > 128 * 128

    @property
    def _wgmma(self) -> bool:
        return self.cores.endswith("Warpgroups")


def wgmma_tiles(dtype: np.dtype[Any]) -> list[Tile]:
    """The widest is alone on its multiprocessor, so it takes more stages and more threads."""
    return [
        Tile(dtype, "Warpgroups", 64),
        Tile(dtype, "Warpgroups", 128),
        Tile(dtype, "Warpgroups", 256, stages=4, threads=256),
    ]


def tiles_for(hardware: Hardware, dtype: np.dtype[Any], tf32: bool) -> list[Tile]:
    """Returns the tiles to choose from. The first is 64 wide, and takes a sum of any length."""
    on_tensor_cores = dtype == np.float16 or (
        hardware.capability >= 80 and (tf32 or dtype != np.float32)
    )
    if not on_tensor_cores:
        # A wider tile would not fit the registers, and one slow step hides the next one's copies.
        return [Tile(dtype, "FloatCores", 64, stages=2)]
    if dtype != np.float32 and hardware.wgmma:
        return wgmma_tiles(dtype)
    # A block needs a second one on its multiprocessor, to hide the wait at its barriers. GPUs with
    # too little shared memory for that also have slower tensor cores, so two stages serve them.
    deep = (Tile(dtype, "TensorCores", width) for width in (64, 128))
    shallow = Tile(dtype, "TensorCores", 64, stages=2)
    return [tile for tile in deep if tile.resident(hardware) >= 2] or [shallow]
