"""The tiles of the implicit GEMM, and a rough model of their speed to choose among them."""

import dataclasses
from typing import Any

import numpy as np

from ortgrad.kernels.cuda.plan import Hardware, Kernel, cpp_type

# As in tiles.cuh and main_loop.cuh.
THREADS = 128
HEIGHT = 128
STEP_BYTES = 64
_STAGES = 3

_RESERVED_BYTES = 1024  # Of shared memory, that CUDA takes for each block.


@dataclasses.dataclass(frozen=True)
class Tile:
    dtype: np.dtype[Any]
    cores: str
    width: int

    def kernel(self, name: str) -> Kernel:
        return Kernel("conv/gemm.cu", f"{name}<{cpp_type(self.dtype)}, {self.cores}, {self.width}>")

    @property
    def shared_bytes(self) -> int:
        """The stages, the totals, and an offset for each row."""
        return _STAGES * (HEIGHT + self.width) * STEP_BYTES + HEIGHT * (4 * self.width + 8)

    @property
    def step_cost(self) -> int:
        """Shared memory sets the pace, and every step moves both operands through it."""
        return HEIGHT + self.width

    def resident(self, hardware: Hardware) -> int:
        """How many blocks share a multiprocessor."""
        room = (hardware.shared_bytes + _RESERVED_BYTES) // (self.shared_bytes + _RESERVED_BYTES)
        return min(room, 3 if self.dtype.itemsize == 2 and self.width == 64 else 2)


def tiles_for(hardware: Hardware, dtype: np.dtype[Any], tf32: bool) -> list[Tile]:
    if dtype == np.float32 and not tf32:  # A wider tile would not fit the registers.
        return [Tile(dtype, "FloatCores", 64)]
    narrow, wide = Tile(dtype, "TensorCores", 64), Tile(dtype, "TensorCores", 128)
    # A block that is alone has nothing to hide its barriers behind.
    return [narrow, wide] if wide.resident(hardware) >= 2 else [narrow]
