"""Plans for linear resize and its gradient."""

import numpy as np

from ortgrad.kernels.cuda.plan import Buffer, Plan, Request
from ortgrad.kernels.cuda.resample.nearest import scales_of
from ortgrad.kernels.cuda.resample.tables import Axis
from ortgrad.kernels.cuda.resample.taps import plan_sums
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.resize.nearest_index import source_coordinates


def plan_forward(plan: Plan, request: Request) -> None:
    x, y = request.inputs["X"], request.outputs["Y"]
    if y.size:
        plan_sums(plan, _axes(request, x, y), x, y)


def plan_gradient(plan: Plan, request: Request) -> None:
    dy, dx = request.inputs["dY"], request.outputs["dX"]
    if dy.size:
        plan_sums(plan, [axis.transposed() for axis in _axes(request, dx, dy)], dy, dx)
    else:
        plan.zero(dx)


def _axes(request: Request, x: Buffer, y: Buffer) -> list[Axis]:
    coordinates = source_coordinates(request.attributes, x.shape, y.shape, scales_of(request))
    return [
        _blends(size, np.arange(out) if at is None else at)
        for size, out, at in zip(x.shape, y.shape, coordinates, strict=True)
    ]


def _blends(size: int, coordinates: Array) -> Axis:
    fraction, lower = np.modf(np.clip(coordinates.astype(np.float64), 0, size - 1))
    cells = np.add.outer(lower.astype(np.int64), [0, 1])
    return Axis.of(size, cells, np.stack([1 - fraction, fraction], 1))
