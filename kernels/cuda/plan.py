"""The launches that compute one node for one set of shapes.

A planner turns a Request into a Plan without touching a GPU or CuPy. The plan is then reused for
as long as the shapes stay the same.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import Attributes

VECTOR_BYTES = 16
LARGEST_GRID = (2**31 - 1, 65535, 65535)
# CUDA keeps this much shared memory for each block, beside what it asks for.
_RESERVED_BYTES = 1024

_CPP_TYPES = {
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    np.dtype(np.float16): "f16",
    np.dtype(ml_dtypes.bfloat16): "bf16",
    np.dtype(np.bool_): "bool",
    np.dtype(np.uint8): "unsigned char",
    np.dtype(np.uint16): "unsigned short",
    np.dtype(np.int32): "int",
    np.dtype(np.uint32): "unsigned",
    np.dtype(np.int64): "i64",
    np.dtype(np.uint64): "u64",
}


def cpp_type(dtype: npt.DTypeLike) -> str:
    return _CPP_TYPES[np.dtype(dtype)]


def ceil_div(value: int, by: int) -> int:
    return -(-value // by)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """All that a plan may depend on besides its problem."""

    capability: int  # 90 for sm_90.
    multiprocessors: int
    shared_bytes: int  # The most that one block may ask for.
    wgmma: bool = False  # Whether convolution may use wgmma. See runtime/wgmma_check.py.

    def blocks_with(self, shared_bytes: int) -> int:
        """Counts the blocks that fit a multiprocessor, if each asks for this much shared memory."""
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Device memory whose address is known only when the plan runs.

    `slot` indexes the table of addresses that a run fills in. None means a null pointer.
    """

    slot: int | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    offset: int = 0  # In bytes.
    slot_aligned: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def aligned(self) -> bool:
        """Whether 128-bit accesses are allowed. A view that a user passes in may be misaligned."""
        return self.slot_aligned and self.offset % VECTOR_BYTES == 0

    def part(self, first: int, shape: Sequence[int]) -> "Buffer":
        """Returns the elements from `first` on, with the given shape."""
        offset = self.offset + first * self.dtype.itemsize
        return dataclasses.replace(self, shape=tuple(shape), offset=offset)

    def view(self, dtype: npt.DTypeLike) -> "Buffer":
        """The same elements as another type of their size."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))


def null(dtype: npt.DTypeLike) -> Buffer:
    return Buffer(None, np.dtype(dtype))


class Struct:
    """A C++ struct, passed by value. Name every field, in order; the compiler checks them.

    A field is a NumPy scalar, a Struct, or a NumPy array or list of Structs for an `Array`.
    """

    def __init__(
        self, name: str, /, **fields: "np.generic | Array | Struct | list[Struct]"
    ) -> None:
        self.name = name
        self.fields = fields
        packed = {key: _packed(value) for key, value in fields.items()}
        layout = [(key, value.dtype, value.shape) for key, value in packed.items()]
        self.packed: Array = np.zeros((), np.dtype(layout, align=True))
        for key, value in packed.items():
            self.packed[key] = value


def _packed(value: "np.generic | Array | Struct | list[Struct]") -> Array:
    if isinstance(value, list):
        return np.array([item.packed for item in value], value[0].packed.dtype)
    return value.packed if isinstance(value, Struct) else np.asarray(value)


def divisor(value: int) -> Struct:
    """The `Divisor` of common.cuh, for a value from 1 to 2^31 - 1."""
    assert 1 <= value < 2**31
    shift = (value - 1).bit_length()
    multiplier = 2**32 * (2**shift - value) // value + 1
    return Struct(
        "Divisor", value=np.uint32(value), multiplier=np.uint32(multiplier), shift=np.uint32(shift)
    )


@dataclasses.dataclass(frozen=True)
class ByValue:
    """A list on the host, passed as an `Array` with the values that it has when the plan runs.

    A null buffer gives zeros.
    """

    buffer: Buffer


# Python numbers are left out: CuPy would pass them as 64 bits, whatever the kernel expects.
Argument = Buffer | ByValue | Struct | np.generic


@dataclasses.dataclass(frozen=True)
class Kernel:
    file: str  # Relative to this folder.
    expression: str  # Such as "gather<bf16, 8>".
    architecture: str = ""  # Such as "sm_90a", for instructions that only one GPU has.
    generated: str = ""  # C++ that follows the file, and that the expression may name.


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[Argument, ...]
    # The bytes that all the blocks together read of each buffer that many of them read.
    fetched: Mapping[Buffer, int] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def l2_bytes(self) -> int:
        """The traffic through L2, if every other buffer is read or written once."""
        buffers = [each for each in self.arguments if isinstance(each, Buffer)]
        return sum(self.fetched.get(each, each.nbytes) for each in buffers if each.slot is not None)


@dataclasses.dataclass(frozen=True)
class Zero:
    buffer: Buffer


@dataclasses.dataclass(frozen=True)
class Request:
    """A node whose shapes, types and attributes have been checked. Omitted ports are absent."""

    attributes: Attributes  # Defaults have been filled in.
    inputs: Mapping[str, Buffer]  # `scalars` and `key` are on the host: pass them ByValue.
    lists: Mapping[str, tuple[Any, ...]]  # Shapes, sizes and scales, which stay on the host.
    outputs: Mapping[str, Buffer]


class Plan:
    def __init__(self, hardware: Hardware, first_slot: int) -> None:
        self.hardware = hardware
        self.steps: list[Launch | Zero] = []
        self.workspaces: list[Buffer] = []
        self.constants: dict[Buffer, Array] = {}
        self.slots = first_slot

    def workspace(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Buffer:
        """Uninitialised memory that lasts for one run."""
        self.workspaces.append(self._new_buffer(shape, dtype))
        return self.workspaces[-1]

    def constant(self, array: Array) -> Buffer:
        """Read-only memory, uploaded once for the plan."""
        buffer = self._new_buffer(array.shape, array.dtype)
        self.constants[buffer] = np.ascontiguousarray(array)
        return buffer

    def zero(self, buffer: Buffer) -> None:
        if buffer.size:
            self.steps.append(Zero(buffer))

    def launch(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: Sequence[int],
        *arguments: Argument,
        shared_bytes: int = 0,
        fetched: Mapping[Buffer, int] | None = None,
    ) -> None:
        """Adds a launch. One with an empty grid is dropped, because CuPy would run one block."""
        assert all(isinstance(argument, Argument) for argument in arguments)
        assert shared_bytes <= self.hardware.shared_bytes
        if 0 in grid:
            return
        fits = all(size <= most for size, most in zip(grid, LARGEST_GRID, strict=False))
        require(fits, f"the problem is too large for the GPU: it needs a grid of {list(grid)}")
        self.steps.append(
            Launch(kernel, tuple(grid), tuple(block), shared_bytes, arguments, fetched or {})
        )

    def _new_buffer(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Buffer:
        self.slots += 1
        return Buffer(self.slots - 1, np.dtype(dtype), tuple(shape))


# A planner adds a node's launches to the plan, or raises InputError if it cannot run the problem.
Planner = Callable[[Plan, Request], None]
