"""Plans the kernels of taps.cu: weighted sums, maxima and the gradient of maxima."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from ortgrad.kernels.cuda.plan import Buffer, Kernel, Plan, ceil_div, cpp_type, null
from ortgrad.kernels.cuda.resample.tables import Axis, Tables
from ortgrad.kernels.cuda.streaming import LOADS, launch_flat, vector_width
from ortgrad.opset.errors import require
from ortgrad.opset.numerics import Array

# More take several passes, which keeps a sum accurate and gives the GPU enough threads.
MOST_TAPS = 64
_WORTHWHILE_TAPS = 8  # A pass over fewer writes nearly as much as it reads.

_FILE = "resample/taps.cu"
_WINNER = np.dtype(np.uint8)


def plan_sums(plan: Plan, axes: Sequence[Axis], x: Buffer, y: Buffer) -> None:
    # Outer axes go first, while what lies inside them is still long and contiguous.
    passes = _passes(axes, lambda taps: int(np.argmax(np.minimum(taps, _WORTHWHILE_TAPS))))
    _plan_chain(plan, "sum_taps", passes, x, y)


def plan_maxima(plan: Plan, axes: Sequence[Axis], x: Buffer, y: Buffer) -> None:
    passes = _passes_of_maxima(axes)
    _plan_chain(plan, "pick_largest", passes, x, y, [null(_WINNER)] * len(passes))


def plan_maxima_gradient(
    plan: Plan, axes: Sequence[Axis], x: Buffer, dy: Buffer, dx: Buffer
) -> None:
    """Notes which tap wins each window, and then lets each input collect from those it won."""
    passes = _passes_of_maxima(axes)
    winners = [plan.workspace([each.planes, each.y_plane], _WINNER) for each in passes]
    _plan_chain(plan, "pick_largest", passes, x, null(x.dtype), winners)
    backwards = [each.transposed() for each in reversed(passes)]
    _plan_chain(plan, "sum_winners", backwards, dy, dx, winners[::-1])


def _passes(axes: Sequence[Axis], choose: Callable[[list[int]], int]) -> list[Tables]:
    """`choose` is given the most taps of each axis, and says which to shorten next."""
    axes, passes = list(axes), []
    while math.prod(taps := [axis.most_taps() for axis in axes]) > MOST_TAPS:
        chosen, this_pass = choose(taps), [Axis.copy(axis.size) for axis in axes]
        this_pass[chosen], axes[chosen] = axes[chosen].factors(MOST_TAPS)
        passes.append(Tables.of(this_pass))
    return [*passes, Tables.of(axes)]


def _passes_of_maxima(axes: Sequence[Axis]) -> list[Tables]:
    """Inner axes go first, so the first maximum of each pass is the first in memory."""
    passes = _passes(axes, lambda taps: max(i for i, count in enumerate(taps) if count > 1))
    return list(map(_numbered, passes))


def _numbered(tables: Tables) -> Tables:
    """In place of weights, two numbers whose sum tells the taps of a window apart."""
    rows, columns = tables.rows, tables.columns
    return dataclasses.replace(
        tables,
        rows=dataclasses.replace(rows, weights=rows.ranks() * columns.most_taps()),
        columns=dataclasses.replace(columns, weights=columns.ranks()),
    )


def _plan_chain(
    plan: Plan,
    name: str,
    passes: Sequence[Tables],
    x: Buffer,
    y: Buffer,
    winners: Sequence[Buffer] = (),
) -> None:
    """What lies between the passes is float32, so the result is rounded once."""
    for index, tables in enumerate(passes):
        last = index == len(passes) - 1
        if last and y.slot is None:
            result = null(x.dtype)
        elif last and x.dtype == y.dtype:
            result = y
        else:
            result = plan.workspace([tables.planes, tables.y_plane], np.float32)
        _plan_pass(plan, name, tables, x, result, *winners[index : index + 1])
        x = result
    if y.slot not in (None, x.slot):
        kernel = Kernel(_FILE, f"round_results<{cpp_type(y.dtype)}>")
        launch_flat(plan, kernel, y.size, np.int64(y.size), x, y)


def _plan_pass(
    plan: Plan, name: str, tables: Tables, x: Buffer, y: Buffer, *winners: Buffer
) -> None:
    vectored = tables.has_vector_cells(x, y)
    width, planes = (vector_width(x), 1) if vectored else (1, LOADS)
    launch_flat(
        plan,
        Kernel(_FILE, f"{name}<{cpp_type(x.dtype)}, {str(vectored).lower()}>"),
        ceil_div(tables.planes, planes) * tables.y_plane // width,
        tables.struct(width),
        np.int64(tables.x_line),
        plan.constant(_table(tables.rows)),
        plan.constant(_table(tables.columns)),
        x,
        *((y, null(np.float32)) if y.dtype == x.dtype else (null(x.dtype), y)),
        *winners,
    )


def _table(axis: Axis) -> Array:
    """As taps.cuh describes it."""
    depth = 1 + axis.most_taps()
    fits = max(axis.size, (depth + LOADS) * axis.out) < 2**32
    require(fits, f"an axis from {axis.size} to {axis.out} elements is too long for the GPU")
    table = np.zeros((depth, axis.out, 2), np.uint32)
    firsts = axis.out + np.arange(axis.out)
    table[0] = np.stack([firsts, firsts + np.diff(axis.bounds()) * axis.out], 1)
    weights = axis.weights.astype(np.float32 if axis.weights.dtype.kind == "f" else np.uint32)
    table[1 + axis.ranks(), axis.targets] = np.stack([axis.sources, weights.view(np.uint32)], 1)
    return table
