"""Plans Reduce. Long reductions are cut into parts, which a second launch combines in order."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ortgrad.kernels.cuda.include.axes import axes_struct, ceil_log2, count_of, index_type
from ortgrad.kernels.cuda.include.streaming import LOADS, THREADS, WARP
from ortgrad.kernels.cuda.plan import LARGEST_GRID, Buffer, Kernel, Plan, Request, Struct, ceil_div
from ortgrad.kernels.cuda.pointwise.code import Code, full_shape, generate
from ortgrad.kernels.cuda.pointwise.walk import walk_of
from ortgrad.opset.pointwise.program import Program

_BLOCK_BITS, _WARP_BITS = ceil_log2(THREADS), ceil_log2(WARP)
_ADJACENT_BITS = 3  # Eight threads that read side by side fill a cache line, or at least a sector.
_BLOCKS_EACH = 4  # The blocks wanted on each multiprocessor.
# These count the runs that each thread combines. Up to _NEVER_CUT, a second launch would cost more
# than it saves. _MOST_TERMS limits the rounding error of a float32 total.
_NEVER_CUT, _LEAST_TERMS, _MOST_TERMS = 64, 16, 256


@dataclasses.dataclass(frozen=True)
class _Teams:
    shift: int
    bits: int
    threads: int

    @classmethod
    def choose(cls, results: int, terms: int, inner_is_reduced: bool) -> "_Teams":
        """Picks the largest team whose members each get a full turn of loads.

        A warp must still read whole cache lines.
        """
        wanted = max(terms // LOADS, 1).bit_length() - 1
        if inner_is_reduced:
            bits = min(max(wanted, min(ceil_log2(terms), _ADJACENT_BITS)), _BLOCK_BITS)
        else:
            bits = min(wanted, _BLOCK_BITS - min(ceil_log2(results), _ADJACENT_BITS))
        all_bits = min(max(bits + ceil_log2(results), _WARP_BITS), _BLOCK_BITS)
        return cls(0 if inner_is_reduced else all_bits - bits, bits, 1 << all_bits)


def plan_reduce(plan: Plan, request: Request) -> None:
    program, shape = Program.of(request.attributes), full_shape(request)
    kept = request.lists.get("shape")
    if kept is None:
        axes = {axis % len(shape) for axis in request.attributes["axes"] or range(len(shape))}
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    y, kind = request.outputs["Y"].part(0, kept), request.attributes["kind"]
    if y.size:
        divisor = math.prod(shape) // y.size if kind == "mean" else 1
        code = generate(program, program.results, request)
        _reduce(plan, code, shape, y, "Maximum" if kind == "max" else "Sum", divisor)


def _reduce(
    plan: Plan, code: Code, shape: Sequence[int], y: Buffer, kind: str, divisor: int
) -> None:
    walk = walk_of(shape, code.inputs, [y])
    kept = [axis for axis in walk.axes if axis.strides[-1]]
    reduced = [axis for axis in walk.axes if not axis.strides[-1]]
    results, terms = count_of(kept), count_of(reduced)
    teams = _Teams.choose(results, terms, bool(reduced) and not walk.axes[0].strides[-1])
    blocks = ceil_div(results, teams.threads >> teams.bits)
    round_size = walk.turns << teams.bits
    parts = _parts(plan, blocks, ceil_div(terms, 1 << teams.bits))
    span = max(ceil_div(terms, parts * round_size), 1) * round_size
    parts = max(ceil_div(terms, span), 1)

    target = y if parts == 1 else plan.workspace([parts, *y.shape], np.float32)
    *inputs, result = walk.ports(code.inputs, [target])
    index = index_type(walk.axes)
    spaces = [axes_struct(axes, len(walk.counts), index) for axes in (kept, reduced)]
    names = [space.name for space in spaces]
    variant = ["Program", kind, *names, walk.width, walk.turns, result, *inputs]
    plan.launch(
        Kernel(
            "pointwise/reduce.cu",
            f"reduce_runs<{', '.join(map(str, variant))}>",
            generated=code.source,
        ),
        [blocks, parts],
        [teams.threads],
        *spaces,
        Struct("Teams", shift=np.uint32(teams.shift), bits=np.uint32(teams.bits)),
        index(span),
        np.float32(divisor if parts == 1 else 1),
        *code.arguments,
        target,
        *code.inputs,
        shared_bytes=THREADS * walk.width * 4,
    )
    if parts > 1:
        copy = generate(Program.identity(), [0], Request({}, {"X0": target}, {}, {}))
        _reduce(plan, copy, target.shape, y, kind, divisor)


def _parts(plan: Plan, blocks: int, terms: int) -> int:
    """Chooses how many parts to cut into. Uncut, each thread would combine `terms` runs."""
    if terms <= _NEVER_CUT:
        return 1
    filling = min(_BLOCKS_EACH * plan.hardware.multiprocessors // blocks, terms // _LEAST_TERMS)
    return min(max(filling, ceil_div(terms, _MOST_TERMS)), LARGEST_GRID[1])
