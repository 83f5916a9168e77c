"""Keeps the state of a trainer the same, bit for bit, in all the processes of a group."""

import dataclasses
import importlib.metadata
import math
from collections.abc import Sequence

import numpy as np
import onnxruntime

from ortgrad.graphs.training.parallel.agreement import Facts, fingerprint
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.buffers import STATISTICS, SUMS, Store
from ortgrad.graphs.training.run.state import TrainingState
from ortgrad.kernels.library import instruction_set

STEPPING = "making a step"

# These settings follow from the model too, so a difference in the model is named before them.
_DERIVED = {
    "output": "output",
    "frozen": "freeze",
    "no_decay": "no_decay",
    "lr_scales": "lr_scales",
    "restored_norms": "their restored norms",
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Holds what the gradients of a batch, or of one process's share of it, came with."""

    loss: float = 0.0
    norm: float = 0.0  # The norm of the gradient. Only a fused step reports it to the user.
    count: float = 0.0  # What the loss is a mean over. If that is 0, the loss is a plain sum.
    examples: int = 0
    idle: Sequence[str] = ()  # The parameters that got no gradient.

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)

    @classmethod
    def of_all(cls, shares: Sequence["Outcome"]) -> "Outcome":
        shares = [each for each in shares if each.examples]
        count = sum(each.count for each in shares)
        losses = (each.loss * ((each.count or 1) / count) for each in shares)
        return cls(
            sum(losses) if count else math.nan,
            sum(each.norm for each in shares),
            count,
            sum(each.examples for each in shares),
            sorted(set.intersection(*({*each.idle} for each in shares))),
        )


def combine(group: Group, store: Store, side: int, own: Outcome) -> Outcome:
    """Adds up the gradients in the spare buffers of all processes, and averages the statistics.

    It returns the outcome of the whole batch. If that is not finite, nothing is sent.
    """
    if group.size == 1:
        return Outcome.of_all([own])
    blocks = [store.spare_block(side, part) for part in (SUMS, STATISTICS)]
    sums, statistics = (block.fetch() for block in blocks)
    # In float64, a statistic that no process has changed comes back exactly as it was.
    with np.errstate(invalid="ignore"):
        weighted = statistics * np.float64(own.examples)
    with group.meeting(STEPPING, vars(own)) as shares:
        whole = Outcome.of_all([Outcome(**each) for each in shares])
        if not whole.is_finite:
            return whole
        group.add_up(sums)
        group.add_up(weighted)
    statistics[:] = weighted / whole.examples
    for block in blocks:
        block.send()
    return whole


def starting_facts(state: TrainingState, gpu: int | None) -> Facts:
    """Returns all that decides the bits of an update, since each process computes that itself."""
    held, progress = state.held, state.progress
    options = held.settings.to_json()
    if isinstance(held.settings.loss, bytes):
        options["loss"] = fingerprint(held.settings.loss)
    derived = {name: options.pop(field) for field, name in _DERIVED.items()}
    optimizer = options.pop("optimizer")
    optimizer = {f"the optimizer's {name}": optimizer[name] for name in ("kind", *optimizer)}
    buffers = state.to_save()
    stored = {name: fingerprint(buffer.read()) for name, buffer in buffers.items()}
    weights = {f"weight {name!r}": stored.pop(name) for name in held.names}
    return {
        "ortgrad's version": importlib.metadata.version("ortgrad"),
        "ONNX Runtime's version": onnxruntime.__version__,
        "NumPy's version": np.__version__,
        **_hardware(gpu),
        **options,
        **optimizer,
        "their model": fingerprint(held.weightless.graph),
        "their number of steps": progress.steps,
        **weights,
        **derived,
        **{f"state {name!r}": stored[name] for name in sorted(stored)},
        "their progress": dataclasses.asdict(progress),
    }


def _hardware(gpu: int | None) -> Facts:
    if gpu is None:
        return {"device": "cpu", "their instruction set, which ORTGRAD_ISA sets": instruction_set()}
    from ortgrad.kernels.cuda.runtime.provider import get_device

    hardware = get_device(gpu).hardware
    return {"device": f"sm_{hardware.capability} with {hardware.multiprocessors} multiprocessors"}
