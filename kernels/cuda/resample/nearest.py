"""Plans for nearest resize and its gradient. The index tables decide which kernel runs."""

import math

import numpy as np

from ortgrad.kernels.cuda.include.streaming import (
    LOADS,
    THREADS,
    even_share,
    extent,
    launch_flat,
    threads_for,
    vector_width,
    wide_divisor,
)
from ortgrad.kernels.cuda.plan import (
    LARGEST_GRID,
    VECTOR_BYTES,
    Buffer,
    Kernel,
    Plan,
    Request,
    Struct,
    ceil_div,
    cpp_type,
    divisor,
)
from ortgrad.kernels.cuda.resample.tables import Axis, Tables
from ortgrad.kernels.cuda.resample.taps import MOST_TAPS, plan_sums
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.resize.nearest_index import source_indices

_FORWARD_FILE, _GRADIENT_FILE = "resample/nearest.cu", "resample/nearest_gradient.cu"
_REPEATS = 2 * LOADS  # The periods for each thread of gather_elements.
_PAIR_PLANES = 2  # The planes for each thread of sum_pairs.
_DEEPEST_BLOCK = 64  # CUDA's limit on a block's z.
_BAND_ELEMENTS = 2048  # A band's elements in each plane, which makes 32 KB for a block.


def plan_forward(plan: Plan, request: Request) -> None:
    bits = f"f{request.inputs['X'].dtype.itemsize}"  # bf16 is moved as if it were fp16.
    x, y = request.inputs["X"].view(bits), request.outputs["Y"].view(bits)
    if y.size == 0:
        return
    tables = Tables.of(_axes(request, x, y))
    if tables.has_vector_cells(x, y):
        _gather_cells(plan, tables, x, y)
    else:
        _gather_elements(plan, tables, x, y)


def plan_gradient(plan: Plan, request: Request) -> None:
    dy, dx = request.inputs["dY"], request.outputs["dX"]
    if dy.size == 0:
        plan.zero(dx)
        return
    axes = _axes(request, dx, dy)
    transposed = [axis.transposed() for axis in axes]
    if dy.aligned and math.prod(axis.most_taps() for axis in transposed) <= MOST_TAPS:
        tables = Tables.of(axes)
        if _has_pairs(tables, dx):
            _sum_pairs(plan, tables, dy, dx)
            return
        if not tables.has_vector_cells(dy, dx) and _has_bands(tables, dy):
            _sum_bands(plan, tables, dy, dx)
            return
    plan_sums(plan, transposed, dy, dx)


def scales_of(request: Request) -> Array | None:
    return np.array(request.lists["scales"]) if request.lists.get("scales") else None


def _axes(request: Request, x: Buffer, y: Buffer) -> list[Axis]:
    sources = source_indices(request.attributes, x.shape, y.shape, scales_of(request))
    return list(map(Axis.picking, x.shape, sources))


def _source_offsets(plan: Plan, tables: Tables) -> tuple[Buffer, Buffer]:
    rows, columns = tables.rows.sources * tables.x_line, tables.columns.sources * tables.cell
    return plan.constant(rows), plan.constant(columns)


def _gather_cells(plan: Plan, tables: Tables, x: Buffer, y: Buffer) -> None:
    launch_flat(
        plan,
        Kernel(_FORWARD_FILE, f"gather_cells<{cpp_type(x.dtype)}>"),
        ceil_div(tables.planes, LOADS) * tables.y_plane // vector_width(y),
        tables.struct(vector_width(y)),
        *_source_offsets(plan, tables),
        x,
        y,
    )


def _gather_elements(plan: Plan, tables: Tables, x: Buffer, y: Buffer) -> None:
    period = math.lcm(tables.y_plane, vector_width(y))
    vectors = ceil_div(min(period, y.size), vector_width(y))
    launch_flat(
        plan,
        Kernel(_FORWARD_FILE, f"gather_elements<{cpp_type(x.dtype)}>"),
        ceil_div(y.size, period * _REPEATS) * vectors,
        tables.struct(1),
        extent(y),
        wide_divisor(vectors),
        np.int64(period // tables.y_plane),
        *_source_offsets(plan, tables),
        x,
        y,
    )


def _has_pairs(tables: Tables, dx: Buffer) -> bool:
    whole_vectors = tables.y_line % vector_width(dx) == 0 and dx.aligned
    fits_grid = tables.rows.size <= LARGEST_GRID[1]
    return tables.cell == 1 and whole_vectors and fits_grid and tables.columns.repeats(2)


def _sum_pairs(plan: Plan, tables: Tables, dy: Buffer, dx: Buffer) -> None:
    vectors = tables.y_line // vector_width(dy)
    work = (vectors, tables.rows.size, ceil_div(tables.planes, _PAIR_PLANES))
    block: list[int] = []
    for size, most in zip(work, (THREADS, THREADS, _DEEPEST_BLOCK), strict=True):
        block.append(even_share(size, min(most, THREADS // math.prod(block))))
    grid = list(map(ceil_div, work, block))
    grid[2] = even_share(grid[2], LARGEST_GRID[2])  # The kernel loops over the other planes.
    shape = Struct(
        "Doubling",
        planes=np.int64(tables.planes),
        y_plane=np.int64(tables.y_plane),
        rows=np.int64(tables.rows.size),
        vectors=np.int64(vectors),
    )
    kernel = Kernel(_GRADIENT_FILE, f"sum_pairs<{cpp_type(dy.dtype)}>")
    readers = tables.rows.transposed()
    bounds, offsets = map(plan.constant, (readers.bounds(), readers.sources * tables.y_line))
    plan.launch(kernel, grid, block, shape, bounds, offsets, dy, dx)


def _band_rows(tables: Tables) -> int:
    """The rows of X that a block has room for."""
    readers = tables.rows.transposed().most_taps()
    return _BAND_ELEMENTS // max(tables.x_line, readers * tables.y_line)


def _has_bands(tables: Tables, dy: Buffer) -> bool:
    in_order = bool((np.diff(tables.rows.sources) >= 0).all())
    return in_order and dy.size % vector_width(dy) == 0 and _band_rows(tables) > 0


def _sum_bands(plan: Plan, tables: Tables, dy: Buffer, dx: Buffer) -> None:
    width = vector_width(dy)
    # Small planes are joined, so that a block has work for its threads.
    room = min(THREADS // tables.x_plane, _band_rows(tables) // tables.rows.size)
    tables = tables.with_planes_as_rows(min(room, tables.planes // width))
    band_rows = even_share(tables.rows.size, _band_rows(tables))
    bounds = tables.rows.transposed().bounds() * tables.y_line
    longest = int(np.diff(bounds[:-1:band_rows], append=bounds[-1]).max())
    slot_vectors = ceil_div(longest + width - 1, width)  # A band may start late in a vector.
    count = ceil_div(tables.rows.size, band_rows)
    bands = Struct(
        "Bands",
        count=wide_divisor(count),
        planes=np.int64(tables.planes),
        rows=np.int64(tables.rows.size),
        y_plane=np.int64(tables.y_plane),
        x_line=divisor(tables.x_line),
        cell=divisor(tables.cell),
        y_line=np.uint32(tables.y_line),
        band_rows=np.uint32(band_rows),
        slot=np.uint32(slot_vectors * width),
    )
    plan.launch(
        Kernel(_GRADIENT_FILE, f"sum_bands<{cpp_type(dy.dtype)}>"),
        [ceil_div(tables.planes, width) * count],
        [threads_for(even_share(band_rows * tables.x_line, THREADS))],
        bands,
        plan.constant(bounds),
        plan.constant((tables.columns.transposed().bounds() * tables.cell).astype(np.uint32)),
        dy,
        dx,
        shared_bytes=width * slot_vectors * VECTOR_BYTES,
    )
