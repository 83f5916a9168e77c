"""Plans batch norm and its gradient, fused or not.

Training reads its inputs twice, for the sums and then for the output, unless a block can keep a
whole channel in shared memory. Frozen statistics need no sums. The first pass applies a fused
clamp's activation mask to dY, and stores the result for the second in dZ, or else in dX.
"""

from collections.abc import Sequence

import numpy as np

from ortgrad.kernels.cuda.batch_norm.channel_sums import (
    SUMS_BYTES,
    Partials,
    SavedNorm,
    plan_gradient_sums,
    plan_moment_sums,
)
from ortgrad.kernels.cuda.batch_norm.channel_walks import (
    ChannelShape,
    channel_vectors,
    has_planes,
    walk_columns,
    walk_planes,
)
from ortgrad.kernels.cuda.batch_norm.masks import ActivationMask
from ortgrad.kernels.cuda.include.clamp import clamp_struct
from ortgrad.kernels.cuda.include.streaming import (
    LOADS,
    THREADS,
    extent,
    threads_for,
    vector_width,
    wide_divisor,
)
from ortgrad.kernels.cuda.plan import (
    VECTOR_BYTES,
    Argument,
    Buffer,
    Kernel,
    Plan,
    Request,
    Struct,
    ceil_div,
    cpp_type,
    null,
)
from ortgrad.kernels.cuda.pointwise.functions import activation_source
from ortgrad.opset.batch_norm.parts import LATER_PARTS
from ortgrad.opset.core.errors import require
from ortgrad.opset.pointwise.activation import activation_of

_FILE = "batch_norm/apply.cu"
_AFFINE_FLOATS = 4
_RESIDENT_THREADS = 512


def plan_forward(plan: Plan, request: Request, *, as_saved: bool = False) -> None:
    """With `as_saved`, it normalises with the mean as it is saved, so that a gradient can too."""
    _refuse_dense_blocks(request)
    x = request.inputs["X"]
    # A node that only measures the statistics has no Y, and the kernels write it to a workspace.
    y = request.outputs["Y"] if "Y" in request.outputs else plan.workspace(x.shape, x.dtype)
    z, clamp = request.inputs.get("Z", null(x.dtype)), clamp_struct(request.attributes)
    shape = ChannelShape.of(x.shape, request.attributes["channels_last"])
    learns = request.attributes["training_mode"] and x.size > 0
    moments = request.inputs.get("moments") if learns else None
    activation = activation_source(activation_of(request.attributes), x.dtype)
    parameters: tuple[Argument, ...] = (
        Struct(
            "ForwardSettings",
            count=np.int64(1 if moments else shape.per_channel if learns else 0),
            epsilon=np.float32(request.attributes["epsilon"]),
            momentum=np.float32(request.attributes["momentum"]),
            as_saved=np.bool_(as_saved),
        ),
        *(request.inputs[name] for name in ("scale", "B", "mean", "var")),
        *_optional(request, "running_mean", "running_var", "saved_mean", "saved_inv_std"),
    )
    sums = learns and not moments
    if sums and _plan_resident(
        plan, "resident_forward", shape, [x, z], [y], (clamp, *parameters), activation
    ):
        return
    partials = plan_moment_sums(plan, shape, x) if sums else Partials(shape.channels)
    given = moments or null(np.float32)
    affines = _plan_affines(plan, "finalize_forward", partials, (given, *parameters))
    _plan_map(plan, shape, affines, clamp, x, z, y, activation)


def plan_gradient(plan: Plan, request: Request) -> None:
    _refuse_dense_blocks(request)
    x, dy, absent = request.inputs["X"], request.inputs["dY"], null(request.inputs["X"].dtype)
    mask, through_batch = ActivationMask.of(request), _goes_through_batch(request)
    shape = ChannelShape.of(x.shape, request.attributes["channels_last"])
    results = [request.outputs.get(name, absent) for name in ("dX", "dZ")]
    parameters = mask.clamp, *_gradient_parameters(request)
    if (through_batch and not mask.generated) and _plan_resident(
        plan, "resident_gradient", shape, [x, dy, mask.y], results, parameters
    ):
        return
    reads_x = through_batch or mask.generated or "dscale" in request.outputs
    stores = mask.masked_dy.slot is not None
    partials = Partials(shape.channels)
    if x.size > 0 and (reads_x or stores or "dB" in request.outputs):
        source = x if reads_x else absent
        partials = plan_gradient_sums(plan, shape, source, dy, mask, SavedNorm.of(request))
    finish_gradient(plan, request, partials, mask.masked_dy if stores else dy)


def finish_gradient(plan: Plan, request: Request, partials: Partials, masked_dy: Buffer) -> None:
    """Plans dscale, dB and dX, once the sums have been taken. `masked_dy` may lie in dX."""
    affines = _plan_affines(plan, "finalize_gradient", partials, _gradient_parameters(request))
    if dx := request.outputs.get("dX"):
        x = request.inputs["X"]
        shape = ChannelShape.of(x.shape, request.attributes["channels_last"])
        tensors = (x, masked_dy) if _goes_through_batch(request) else (masked_dy, null(x.dtype))
        _plan_map(plan, shape, affines, clamp_struct({}), *tensors, dx)


def _refuse_dense_blocks(request: Request) -> None:
    given = {**request.attributes, **request.inputs}
    for name in (*LATER_PARTS, "R", "split", "x_is_wider"):
        require(not given.get(name), f"only the CPU runs a batch norm with {name}")


def _goes_through_batch(request: Request) -> bool:
    learns = request.attributes["training_mode"] and request.inputs["X"].size > 0
    return bool(learns) and "dX" in request.outputs


def _gradient_parameters(request: Request) -> tuple[Argument, ...]:
    shape = ChannelShape.of(request.inputs["X"].shape, request.attributes["channels_last"])
    return (
        np.int64(shape.per_channel if _goes_through_batch(request) else 0),
        *(request.inputs[name] for name in ("scale", "saved_mean", "saved_inv_std")),
        *_optional(request, "dscale", "dB"),
    )


def _optional(request: Request, *names: str) -> list[Buffer]:
    return [request.outputs.get(name, null(np.float32)) for name in names]


def _plan_resident(
    plan: Plan,
    name: str,
    shape: ChannelShape,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    parameters: Sequence[Argument],
    activation: str = "",
) -> bool:
    """Plans the single launch if it suits the problem, and says whether it did."""
    out, kept = outputs[0], sum(data.slot is not None for data in inputs)
    whole_vectors = out.size % vector_width(out) == 0 and all(data.aligned for data in inputs)
    if not whole_vectors or not has_planes(shape, out):
        return False
    vectors = channel_vectors(shape, out)
    threads = threads_for(ceil_div(vectors, LOADS), _RESIDENT_THREADS)
    shared_bytes = threads * SUMS_BYTES + (1 + kept * vectors) * VECTOR_BYTES
    # Two blocks must fit on a multiprocessor, so that one loads while the other computes.
    fits = plan.hardware.blocks_with(shared_bytes) >= 2
    # There is one block for each channel, so few channels leave multiprocessors idle. That is
    # acceptable only for a tensor that is too small to fill the GPU anyway.
    fills = shape.channels >= plan.hardware.multiprocessors or vectors <= threads * LOADS
    if not (fits and fills):
        return False
    plan.launch(
        Kernel("batch_norm/resident.cu", f"{name}<{cpp_type(out.dtype)}>", generated=activation),
        [shape.channels],
        [threads],
        walk_planes(plan.hardware, shape, *outputs).struct,
        *inputs,
        *outputs,
        *parameters,
        shared_bytes=shared_bytes,
    )
    return True


def _plan_affines(
    plan: Plan, name: str, partials: Partials, parameters: Sequence[Argument]
) -> Buffer:
    affines = plan.workspace((partials.channels, _AFFINE_FLOATS), np.float32)
    partials.finalize(plan, Kernel("batch_norm/finalize.cu", name), *parameters, affines)
    return affines


def _plan_map(
    plan: Plan,
    shape: ChannelShape,
    affines: Buffer,
    clamp: Struct,
    x: Buffer,
    dy: Buffer,
    out: Buffer,
    activation: str = "",
) -> None:
    if out.size == 0:
        return
    element, tensors = cpp_type(out.dtype), (x, dy, out)
    if has_planes(shape, out):
        plan.launch(
            Kernel(_FILE, f"map_planes<{element}>", generated=activation),
            [ceil_div(out.size, THREADS * LOADS * vector_width(out))],
            [THREADS],
            extent(*tensors),
            wide_divisor(shape.inner),
            wide_divisor(shape.channels),
            affines,
            clamp,
            *tensors,
        )
    else:
        walk = walk_columns(plan.hardware, shape, *tensors)
        kernel = Kernel(_FILE, f"map_columns<{element}>", generated=activation)
        plan.launch(kernel, walk.grid, [walk.threads], walk.struct, affines, clamp, *tensors)
