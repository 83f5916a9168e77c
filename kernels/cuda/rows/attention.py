"""Plans FusedAttention and its gradient."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ortgrad.kernels.cuda.include.streaming import WARP
from ortgrad.kernels.cuda.plan import (
    Argument,
    Buffer,
    Kernel,
    Plan,
    Request,
    Struct,
    ceil_div,
    cpp_type,
    divisor,
    null,
)
from ortgrad.kernels.cuda.pointwise import plan_reduce
from ortgrad.kernels.cuda.rows.matrices import (
    Matrices,
    batch_struct,
    cores_for,
    shared_matrix_bytes,
)
from ortgrad.opset.core.errors import require
from ortgrad.opset.pointwise.program import Program
from ortgrad.opset.rows.attention import WIDEST_HEAD_ON_GPU
from ortgrad.opset.rows.attention_reference import GRADIENTS
from ortgrad.opset.rows.views import View

_WARP_TOKENS = 16
# These are the warps of a block and the tokens of a swept tile, with the fastest first. The
# gradient and FMA lack the registers for the first, and a gradient of wide heads for the second.
_SHAPES = ((4, 64), (4, 32), (4, 16), (2, 16), (1, 16))
_NARROW_HEAD = 64
_SUMMARY_FLOATS = 4
# With dBias, the blocks wanted on each multiprocessor. Each has partial sums of its own.
_BLOCKS_EACH = 12


@dataclasses.dataclass(frozen=True)
class _Tiles:
    name: str
    warps: int
    shared_bytes: int

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.warps * _WARP_TOKENS)


class _Problem:
    def __init__(self, plan: Plan, request: Request) -> None:
        self._plan, self._request, attributes = plan, request, request.attributes
        q, k, v = (Matrices.of(request.inputs[port], View.of(attributes, port)) for port in "QKV")
        self._rank = len(q.shape)
        bias, mask, kept = (
            self._dense(request.inputs.get(port, null(dtype)))
            for port, dtype in (("bias", np.float32), ("mask", np.float32), ("kept", np.bool_))
        )
        self._inputs = {"q": q, "k": k, "v": v, "bias": bias, "mask": mask, "kept": kept}
        repeats = attributes["mask_repeats"] and "mask" in request.inputs
        self._period = mask.shape[0] if repeats else 1
        *self.batch, self.queries = np.broadcast_shapes(
            *((*each.shape[:-2], 1) for each in (k, v)),
            *(each.shape[:-1] for each in (q, bias)),
            mask.shape[bool(repeats) : -1],
        )
        self.matrices, self.keys = math.prod(self.batch), k.rows

    @property
    def has_scores(self) -> bool:
        return 0 not in (self.matrices, self.queries, self.keys)

    def result(self, port: str) -> Matrices:
        """Returns where the matrices of an output lie, with a null buffer if it is not wanted."""
        attributes, outputs = self._request.attributes, self._request.outputs
        axes, picks = np.argsort(attributes[f"{port.lower()}_axes"]).tolist(), {}
        if stack := attributes.get("stack"):
            axes = [axis + (axis >= stack[0]) for axis in axes]
            picks, port = {stack[0]: stack[1 + GRADIENTS.index(port)]}, "dQ"
        if port not in outputs:
            return self._dense(null(self._inputs["q"].buffer.dtype))
        return Matrices.of(outputs[port], View(axes, picks))

    def tiles(self, owned_tensors: int) -> _Tiles:
        """Chooses the fastest shape of which two blocks fit a multiprocessor, or else one."""
        q, v, hardware = self._inputs["q"], self._inputs["v"], self._plan.hardware
        head, dtype = ceil_div(max(q.columns, v.columns, 1), 16) * 16, q.buffer.dtype
        limit = f"on a GPU, a head must be at most {WIDEST_HEAD_ON_GPU} wide"
        require(head <= WIDEST_HEAD_ON_GPU, limit)
        cores = cores_for(hardware, dtype)
        first = int(cores == "FloatCores") if owned_tensors == 1 else 1 + (head > _NARROW_HEAD)
        candidates = [
            _Tiles(
                f"Tiles<{cpp_type(dtype)}, {cores}, {head}, {warps}, {tile}>",
                warps,
                shared_matrix_bytes(dtype, owned_tensors * warps * _WARP_TOKENS + 4 * tile, head),
            )
            for warps, tile in _SHAPES[first:]
        ]
        return max(candidates, key=lambda each: min(hardware.blocks_with(each.shared_bytes), 2))

    def launch(
        self,
        kernel: str,
        tiles: _Tiles,
        grid: tuple[int, int],
        results: Sequence[Matrices],
        *arguments: Argument,
        variant: Sequence[str] = (),
    ) -> None:
        """`grid` has the number of matrices that run at once, and the blocks that each takes."""
        given, inputs = self._request.attributes, self._inputs
        places = self._places([*inputs.values(), *results])
        expression = f"{kernel}<{', '.join([tiles.name, places.name, *variant])}>"
        sizes = {
            "queries": self.queries,
            "keys": self.keys,
            "width": inputs["q"].columns,
            "value_width": inputs["v"].columns,
        }
        *buffers, kept = (each.buffer for each in inputs.values())
        self._plan.launch(
            Kernel(f"rows/{kernel}.cu", expression),
            [math.prod(grid)],
            [WARP * tiles.warps],
            Struct(
                "Attention",
                **{name: np.int32(size) for name, size in sizes.items()},
                alpha=np.float32(given["alpha"]),
                gain=np.float32(given["gain"] if "kept" in self._request.inputs else 1),
                zero_nan=np.bool_(given["zero_nan"]),
                **{name: each.strides_struct() for name, each in inputs.items()},
            ),
            places,
            divisor(grid[1]),
            *buffers,
            self._request.inputs.get("fill", null(np.float32)),
            kept,
            *arguments,
            shared_bytes=tiles.shared_bytes,
        )

    def _dense(self, buffer: Buffer) -> Matrices:
        shape = buffer.shape or (1,) * self._rank
        return Matrices.of(buffer.part(0, shape), View(range(self._rank), {}))

    def _places(self, tensors: Sequence[Matrices]) -> Struct:
        """A mask that repeats simply broadcasts, once the first axis is cut into its periods."""
        if self._period == 1:
            return batch_struct(self.batch, tensors)
        batch = self.batch[0] // self._period, self._period, *self.batch[1:]
        return batch_struct(batch, [each.in_periods(self._period) for each in tensors])


def plan_attention(plan: Plan, request: Request) -> None:
    problem = _Problem(plan, request)
    if not problem.has_scores:
        plan.zero(request.outputs["Y"])
        return
    y, tiles = problem.result("Y"), problem.tiles(owned_tensors=1)
    grid = problem.matrices, tiles.blocks_for(problem.queries)
    problem.launch("attention", tiles, grid, [y], y.strides_struct(), y.buffer)


def plan_attention_gradient(plan: Plan, request: Request) -> None:
    problem = _Problem(plan, request)
    if not problem.has_scores:
        for output in request.outputs.values():
            plan.zero(output)
        return
    dy = Matrices.of(request.inputs["dY"], View.of(request.attributes, "dY"))
    dq, dk, dv = map(problem.result, GRADIENTS)
    results, tiles = {"dy": dy, "dq": dq, "dk": dk, "dv": dv}, problem.tiles(owned_tensors=2)
    strides = Struct("GradientStrides", **{n: each.strides_struct() for n, each in results.items()})
    blocks = tiles.blocks_for(problem.queries)
    rows = blocks * tiles.warps * _WARP_TOKENS
    summaries = plan.workspace([problem.matrices, rows, _SUMMARY_FLOATS], np.float32)
    dbias = request.outputs.get("dBias") if "bias" in request.inputs else None
    sums = _score_sums(plan, problem, dbias, blocks) if dbias else null(np.float32)
    groups = math.prod(sums.shape[:-2]) if dbias else problem.matrices

    def launch(grid: tuple[int, int], *, owns_keys: bool) -> None:
        written = (dk, dv) if owns_keys else (dq,)
        buffers = (
            each.buffer if each in written else null(dy.buffer.dtype) for each in (dq, dk, dv)
        )
        problem.launch(
            "attention_gradient",
            tiles,
            grid,
            [*results.values()],
            strides,
            dy.buffer,
            *buffers,
            summaries,
            np.int64(rows),
            null(np.float32) if owns_keys else sums,
            np.int64(groups),
            variant=[str(owns_keys).lower()],
        )

    launch((groups, blocks), owns_keys=False)
    if dk.buffer.slot is not None or dv.buffer.slot is not None:
        launch((problem.matrices, tiles.blocks_for(problem.keys)), owns_keys=True)
    if dbias and sums is not dbias:
        attributes = {**Program.identity().attributes(), "kind": "sum"}
        plan_reduce(plan, Request(attributes, {"X0": sums}, {"shape": dbias.shape}, {"Y": dbias}))


def _score_sums(plan: Plan, problem: _Problem, dbias: Buffer, blocks: int) -> Buffer:
    """Returns where the blocks add up dS. Images that share a bias share a few sums."""
    shape = [*problem.batch, problem.queries, problem.keys]
    if problem.batch and dbias.shape[0] == 1:
        wanted = _BLOCKS_EACH * plan.hardware.multiprocessors
        shape[0] = min(shape[0], ceil_div(wanted, math.prod(problem.batch[1:]) * blocks))
    return dbias if tuple(shape) == dbias.shape else plan.workspace(shape, np.float32)
