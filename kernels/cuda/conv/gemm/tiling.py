"""The tiles of the implicit GEMM, and a rough model of their speed to choose among them."""

import dataclasses
from typing import Any

import numpy as np

from ortgrad.kernels.cuda.plan import Hardware, Kernel, cpp_type

# These must match tiles.cuh.
HEIGHT = 128
STEP_BYTES = 64
_WIDEST = 256

_WGMMA_ROWS = 64
_RESERVED_BYTES = 1024  # CUDA reserves this much shared memory for each block.


@dataclasses.dataclass(frozen=True)
class Tile:
    dtype: np.dtype[Any]
    cores: str
    width: int

    def kernel(self, name: str) -> Kernel:
        expression = f"{name}<{cpp_type(self.dtype)}, {self.cores}, {self.width}>"
        return Kernel("conv/gemm/gemm.cu", expression, ("-arch=sm_90a",) if self._wgmma else ())

    @property
    def threads(self) -> int:
        return 256 if self.width == _WIDEST else 128

    @property
    def shared_bytes(self) -> int:
        """Counts the pipeline's stages, the totals, and an offset for each row."""
        stages = 4 if self.width == _WIDEST else 3
        return stages * (HEIGHT + self.width) * STEP_BYTES + HEIGHT * (4 * self.width + 8)

    @property
    def step_cost(self) -> int:
        """The relative time of one step, taken as its traffic through shared memory.

        Both operands are written once, and wgmma reads the right one again for each band of rows.
        """
        reads = HEIGHT + HEIGHT // _WGMMA_ROWS * self.width if self._wgmma else 0
        return HEIGHT + self.width + reads

    @property
    def idle_steps(self) -> int:
        """The steps lost to filling the pipeline and storing. Only a lone block loses any."""
        return 6 if self.width == _WIDEST else 0

    @property
    def needs_rounded_operand(self) -> bool:
        """Whether the packing pass must round the filter, or the weight gradient's X, to TF32."""
        return self.dtype == np.float32 and self.cores == "TensorCores" and self.width == 64

    def resident(self, hardware: Hardware) -> int:
        """How many blocks share a multiprocessor."""
        room = (hardware.shared_bytes + _RESERVED_BYTES) // (self.shared_bytes + _RESERVED_BYTES)
        return min(room, 3 if self.dtype.itemsize == 2 and self.width == 64 else 2)

    @property
    def _wgmma(self) -> bool:
        return self.cores == "Warpgroups"


def wgmma_tiles(dtype: np.dtype[Any]) -> list[Tile]:
    return [Tile(dtype, "Warpgroups", width) for width in (64, 128, _WIDEST)]


def tiles_for(hardware: Hardware, dtype: np.dtype[Any], tf32: bool) -> list[Tile]:
    if dtype == np.float32 and not tf32:  # A wider tile would not fit the registers.
        return [Tile(dtype, "FloatCores", 64)]
    if dtype != np.float32 and hardware.wgmma:
        return [tile for tile in wgmma_tiles(dtype) if tile.resident(hardware)]
    narrow, wide = Tile(dtype, "TensorCores", 64), Tile(dtype, "TensorCores", 128)
    # The wide tile needs a second block on its multiprocessor, to hide the wait at its barriers.
    return [narrow, wide] if wide.resident(hardware) >= 2 else [narrow]
