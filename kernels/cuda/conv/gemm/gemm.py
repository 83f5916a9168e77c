"""Plans the implicit GEMM of gemm.cu."""

from collections.abc import Sequence

import numpy as np

from ortgrad.kernels.cuda.conv.gemm.tiling import HEIGHT, STEP_BYTES, Tile
from ortgrad.kernels.cuda.conv.problems import Correlation, WeightGradient, batch_parts, flat_grid
from ortgrad.kernels.cuda.conv.slices import Workload, most_slices, sliced
from ortgrad.kernels.cuda.conv.tensor import (
    CELL,
    CHANNEL,
    GROUP,
    OUTER,
    is_packed,
    pack_size,
    packed,
)
from ortgrad.kernels.cuda.plan import VECTOR_BYTES, Plan, Struct, ceil_div, divisor

# What a slice costs beyond its products, in steps: it fills the pipeline, and writes a float32 tile
# that is read again.
_SLICE_OVERHEAD_STEPS = 16


def correlate(plan: Plan, problem: Correlation, tiles: Sequence[Tile]) -> None:
    window, dtype = problem.window, problem.source.dtype
    out_channels, taps, groups, _ = problem.filter.shape
    parts = batch_parts(CHANNEL, problem.source, problem.target)

    steps = ceil_div(
        taps * problem.source.packs(CHANNEL) * VECTOR_BYTES, window.phases * STEP_BYTES
    )

    def grid_for(tile: Tile, images: range) -> tuple[list[int], list[Struct]]:
        pixel_tiles = ceil_div(len(images) * window.phase_pixels, HEIGHT)
        return flat_grid(groups, pixel_tiles, window.phases, ceil_div(out_channels, tile.width))

    def time(tile: Tile) -> int:
        (blocks,), _ = grid_for(tile, parts[0])
        turns = ceil_div(blocks, plan.hardware.multiprocessors)
        return turns * (steps + tile.idle_steps) * tile.step_cost

    tile = min(tiles, key=time)
    filters = packed(plan, problem.filter, dtype, CHANNEL, to_tf32=tile.needs_rounded_operand)
    phases = window.phase_table(plan)
    for images in parts:
        part = problem.images(images)
        source = packed(plan, part.source, dtype, CHANNEL)
        grid, divisors = grid_for(tile, images)
        argument = Struct(
            "GemmCorrelation",
            window=window.struct(source.pitch(CELL)),
            grid=divisors,
            tap_packs=divisor(source.packs(CHANNEL)),
            images=np.uint32(len(images)),
            out_channels=np.uint32(out_channels),
            filter_row_pitch=np.uint32(filters.pitch(OUTER)),
            filter_tap_pitch=np.uint32(filters.pitch(CELL)),
            target=part.target.strides_struct(),
            clamp=part.clamp,
            whole_packs=np.bool_(part.stores_whole_packs(CHANNEL)),
        )
        plan.launch(
            tile.kernel("gemm_correlate"),
            grid,
            [tile.threads],
            source.buffer,
            filters.buffer,
            *part.epilogue_arguments(),
            phases,
            argument,
            shared_bytes=tile.shared_bytes,
        )


def weight_gradient(plan: Plan, problem: WeightGradient, tiles: Sequence[Tile]) -> None:
    hardware, dtype = plan.hardware, problem.x.dtype
    out_channels, taps, groups, in_channels = problem.dw.shape
    patch_tiles = ceil_div(taps * problem.x.packs(CHANNEL) * pack_size(dtype), HEIGHT)

    def workload(tile: Tile) -> Workload:
        return Workload(
            blocks=groups * patch_tiles * ceil_div(out_channels, tile.width),
            slots=hardware.multiprocessors * tile.resident(hardware),
            step=STEP_BYTES // dtype.itemsize,
            overhead=_SLICE_OVERHEAD_STEPS + tile.idle_steps,
        )

    def time(tile: Tile) -> int:
        work, pixels = workload(tile), problem.dy.pixels
        slices = work.slices(pixels, problem.split_k, most_slices(problem))
        sharing = min(
            tile.resident(hardware), ceil_div(work.blocks * slices, hardware.multiprocessors)
        )
        return work.time(pixels, slices) * sharing * tile.step_cost

    # Avoid a tile that would need a pass over X only to round it. That pass costs at least as much
    # as the unused half of a wider tile.
    in_place = is_packed(problem.x, dtype, CHANNEL)
    tile = min(tiles, key=lambda tile: (in_place and tile.needs_rounded_operand, time(tile)))
    for part in sliced(plan, problem, batch_parts(CHANNEL, problem.x, problem.dy), workload(tile)):
        x = packed(plan, part.x, dtype, CHANNEL, to_tf32=tile.needs_rounded_operand)
        dy = packed(plan, part.dy, dtype, CHANNEL)
        channel_tiles = ceil_div(out_channels, tile.width)
        grid, divisors = flat_grid(part.slices, groups, patch_tiles, channel_tiles)
        argument = Struct(
            "GemmWeightGradient",
            window=problem.window.struct(x.pitch(CELL)),
            grid=divisors,
            tap_packs=divisor(x.packs(CHANNEL)),
            in_channels=np.uint32(in_channels),
            out_channels=np.uint32(out_channels),
            dy_group_packs=np.uint32(dy.pitch(GROUP)),
            dy_pitch=np.uint32(dy.pitch(CELL)),
            pixels=np.uint32(dy.pixels),
            slice_pixels=np.uint32(part.slice_pixels),
            dw=part.dw.strides_struct(),
            slice_stride=np.int64(part.dw.size),
        )
        plan.launch(
            tile.kernel("gemm_weight_gradient"),
            grid,
            [tile.threads],
            x.buffer,
            dy.buffer,
            part.dw.buffer,
            argument,
            shared_bytes=tile.shared_bytes,
        )
