"""Plans layer norm, softmax and their gradients."""

import dataclasses

import numpy as np

from ortgrad.kernels.cuda.include.axes import ceil_log2
from ortgrad.kernels.cuda.include.streaming import LOADS, THREADS, WARP, vector_width
from ortgrad.kernels.cuda.plan import (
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

_FILE = "rows/norms.cu"
_BLOCK_BITS, _WARP_BITS = ceil_log2(THREADS), ceil_log2(WARP)
# The most elements of a row that a thread holds. Layer norm's gradient has five values for each.
_MOST_HELD, _MOST_HELD_BY_GRADIENT = 32, 16
_GRADIENT_BLOCKS_EACH = 2  # So many fit a multiprocessor's registers.
_FLOAT_BYTES = 4


@dataclasses.dataclass(frozen=True)
class _Teams:
    """How threads share the rows of `data`. With no `turns`, a row is too long to be held."""

    data: Buffer
    bits: int
    size: int = 1
    turns: int = 0

    @classmethod
    def choose(cls, request: Request, data: Buffer, most_held: int = _MOST_HELD) -> "_Teams":
        """Gives each thread several loads, and a row more than a warp only if it needs them."""
        width, buffers = data.shape[-1], (*request.inputs.values(), *request.outputs.values())
        whole = width % vector_width(data) == 0 and all(each.aligned for each in buffers)
        size = vector_width(data) if whole else 1
        # An element that is loaded alone counts twice, because its address takes registers too.
        packs, most_turns = width // size, most_held // max(size, 2)
        wanted = min(ceil_log2(ceil_div(packs, LOADS)), _WARP_BITS)
        bits = max(wanted, ceil_log2(ceil_div(packs, most_turns)))
        if bits > _BLOCK_BITS:
            return cls(data, _BLOCK_BITS)
        # Turns are a power of two, so that a new length of sequence seldom needs a new kernel.
        turns = max(1 << ceil_log2(ceil_div(packs, 1 << bits)), min(LOADS, most_turns))
        return cls(data, bits, size, turns)

    @property
    def rows(self) -> int:
        return self.data.size // self.data.shape[-1]

    @property
    def groups(self) -> int:
        """The number of blocks that would take one row for each team."""
        return ceil_div(self.rows, THREADS >> self.bits)

    def launch(
        self, plan: Plan, name: str, *arguments: Argument, blocks: int = 0, shared_floats: int = 0
    ) -> None:
        row = f"HeldRow<{self.size}, {self.turns}>" if self.turns else "LongRow"
        sizes = {"count": np.int64(self.rows), "width": np.int64(self.data.shape[-1])}
        plan.launch(
            Kernel(_FILE, f"{name}<{cpp_type(self.data.dtype)}, {row}>"),
            [blocks or self.groups],
            [THREADS],
            Struct("Rows", **sizes, team_bits=np.uint32(self.bits)),
            *arguments,
            shared_bytes=max(shared_floats, THREADS // WARP) * _FLOAT_BYTES,
        )


def plan_layer_norm(plan: Plan, request: Request) -> None:
    x, scale, y = request.inputs["X"], request.inputs["scale"], request.outputs["Y"]
    if x.size:
        bias, epsilon = request.inputs.get("B", null(np.float32)), request.attributes["epsilon"]
        teams = _Teams.choose(request, x)
        teams.launch(plan, "layer_norm", np.float32(epsilon), x, scale, bias, y)


def plan_layer_norm_gradient(plan: Plan, request: Request) -> None:
    dy, x, scale = (request.inputs[name] for name in ("dY", "X", "scale"))
    sums = [request.outputs.get(name, null(np.float32)) for name in ("dscale", "dB")]
    wanted = [each for each in sums if each.slot is not None]
    if not x.size:
        for each in wanted:
            plan.zero(each)
        return
    teams, width = _Teams.choose(request, x, _MOST_HELD_BY_GRADIENT), x.shape[-1]
    blocks = min(teams.groups, _GRADIENT_BLOCKS_EACH * plan.hardware.multiprocessors)
    partials = plan.workspace([2, blocks, width], np.float32)
    epsilon, z = np.float32(request.attributes["epsilon"]), request.inputs.get("Z", null(x.dtype))
    arguments = epsilon, dy, x, scale, z, request.outputs["dX"]
    held = THREADS * teams.size * teams.turns
    teams.launch(
        plan, "layer_norm_gradient", *arguments, partials, blocks=blocks, shared_floats=held
    )
    if wanted:
        plan.launch(
            Kernel(_FILE, "sum_partial_rows"),
            [ceil_div(width, WARP), 2],
            [THREADS],
            np.uint32(blocks),
            np.int64(width),
            partials,
            *sums,
            shared_bytes=THREADS * _FLOAT_BYTES,
        )


def plan_softmax(plan: Plan, request: Request) -> None:
    if (x := request.inputs["X"]).size:
        _Teams.choose(request, x).launch(plan, "softmax", x, request.outputs["Y"])


def plan_softmax_gradient(plan: Plan, request: Request) -> None:
    if (y := request.inputs["Y"]).size:
        arguments = request.inputs["dY"], y, request.outputs["dX"]
        _Teams.choose(request, y).launch(plan, "softmax_gradient", *arguments)
