"""Plans Noise."""

import numpy as np

from ortgrad.kernels.cuda.include.streaming import LOADS, THREADS, extent, vector_width
from ortgrad.kernels.cuda.plan import ByValue, Kernel, Plan, Request, ceil_div


def plan_noise(plan: Plan, request: Request) -> None:
    y = request.outputs["Y"]
    plan.launch(
        Kernel("pointwise/noise.cu", "fill_noise"),
        [ceil_div(y.size, THREADS * LOADS * vector_width(y))],
        [THREADS],
        extent(y),
        ByValue(request.inputs["key"]),
        np.int64(request.attributes["stream"]),
        y,
    )
