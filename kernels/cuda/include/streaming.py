"""The host's side of streaming.cuh."""

import numpy as np

from ortgrad.kernels.cuda.plan import VECTOR_BYTES, Argument, Buffer, Kernel, Plan, Struct, ceil_div

WARP = 32
THREADS = 256
LOADS = 4


def vector_width(buffer: Buffer) -> int:
    return VECTOR_BYTES // buffer.dtype.itemsize


def threads_for(items: int, most: int = THREADS) -> int:
    """Returns a block size in whole warps, with a thread for each item up to `most`."""
    return min(most, WARP * max(1, ceil_div(items, WARP)))


def launch_flat(plan: Plan, kernel: Kernel, threads: int, *arguments: Argument) -> None:
    plan.launch(kernel, [ceil_div(threads, THREADS)], [threads_for(threads)], *arguments)


def even_share(total: int, most: int) -> int:
    """Returns the size of a part, when `total` is cut evenly into the fewest of at most `most`."""
    return ceil_div(total, ceil_div(total, most))


def wide_divisor(value: int) -> Struct:
    shift = (value - 1).bit_length()
    multiplier = 2**64 * (2**shift - value) // value + 1
    return Struct(
        "WideDivisor",
        value=np.int64(value),
        multiplier=np.uint64(multiplier),
        shift=np.uint32(shift),
    )


def extent(first: Buffer, *others: Buffer) -> Struct:
    aligned = all(buffer.aligned for buffer in (first, *others))
    vectored = first.size - first.size % vector_width(first) if aligned else 0
    return Struct("Extent", size=np.int64(first.size), vectored=np.int64(vectored))
