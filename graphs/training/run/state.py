"""A trainer's tensors and progress, and the ways to read and change them between steps."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.update import average_name
from ortgrad.graphs.training.build.weightless_model import Weights
from ortgrad.graphs.training.build.writer import StateShapes
from ortgrad.graphs.training.norms.restored import folding
from ortgrad.graphs.training.parallel.agreement import fingerprint, require_same
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.buffers import (
    BY_BATCH,
    BY_UPDATE,
    STATISTICS,
    SUMS,
    Buffers,
    Store,
)
from ortgrad.graphs.training.run.progress import Progress
from ortgrad.graphs.training.run.targets import real_array
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import show

# Maps the name of a weight to that of the tensor which stands in for it, if one does.
View = Mapping[str, str]
LIVE: View = {}


class TrainingState:
    """Holds the weights, the optimizer's state, the moving averages and the progress.

    `changing` has the tensors that each group of runs writes. If `resumed`, the model's `weights`
    give all of them. Otherwise the optimizer's state starts at zero, and an average at its weight.
    """

    def __init__(
        self,
        model: HeldModel,
        changing: Mapping[int, StateShapes],
        progress: Progress,
        gpu: int | None,
        *,
        resumed: bool,
    ) -> None:
        shapes = model.shapes | changing[BY_UPDATE] | changing[BY_BATCH]
        groups = {name: group for group, members in changing.items() for name in members}
        self.averaged = {n: average_name(n) for n in model.names if average_name(n) in shapes}
        self._sums = changing[BY_BATCH].keys() - model.shapes.keys()
        sources = {
            name: name for name in (self._stored(shapes, progress) if resumed else model.names)
        }
        sources = {average: name for name, average in self.averaged.items()} | sources

        def first(name: str) -> Array:
            return model.weights(sources[name]) if name in sources else np.zeros((), np.float32)

        blocks = {SUMS: self._sums, STATISTICS: changing[BY_BATCH].keys() - self._sums}
        self.store = Store(shapes, groups, first, gpu, blocks if model.settings.parallel else {})
        self.progress = progress
        self._weightless, self._settings = model.weightless, model.settings
        self._norms = model.settings.restored_norms

    @property
    def held(self) -> HeldModel:
        """The model on the live weights."""
        return HeldModel(self._weightless, self._settings, self.reader(LIVE))

    @property
    def views(self) -> list[View]:
        """The live weights, and then their averages if there are any."""
        return [LIVE, self.averaged] if self.averaged else [LIVE]

    def to_save(self) -> Buffers:
        """Returns the buffers that a checkpoint holds."""
        buffers = self.store.current(self.progress.side)
        return {name: buffers[name] for name in self._stored(buffers, self.progress)}

    def buffers(self, view: View, side: int) -> Buffers:
        buffers = self.store.current(side)
        return {**buffers, **{name: buffers[other] for name, other in view.items()}}

    def reader(self, view: View) -> Weights:
        """The arrays that it gives are valid until the next change."""
        return functools.partial(self._read, view)

    def file_weights(self, view: View) -> Weights:
        """Gives the weights as the file has them, with the restored norms folded away."""
        return folding(self._norms, self.reader(view))

    def set_weights(self, given: Mapping[str, Any], group: Group) -> None:
        """Replaces weights of the file, and their averages. All processes must give the same.

        If one has a restored norm, all those are folded away, and are then calibrated anew.
        """
        require(isinstance(given, Mapping), "set_weights takes a mapping from names to arrays")
        shapes = self._weightless.weight_shapes()
        arrays = {name: _checked_weight(name, array, shapes) for name, array in given.items()}
        refolds = any(norm.weight in arrays or norm.bias in arrays for norm in self._norms)
        changes: dict[str, Array] = {}
        for view in self.views:
            read, found = self.file_weights(view), dict[str, Array]()
            for norm in self._norms if refolds else ():
                found |= {name: read(name) for name in (norm.weight, norm.bias)}
                found |= norm.neutral(len(found[norm.bias]))
            changes |= {view.get(name, name): array for name, array in (found | arrays).items()}
        facts = {f"weight {name!r}": fingerprint(arrays[name]) for name in sorted(arrays)}
        with group.meeting("setting weights", facts) as all_facts:
            require_same(all_facts)
            self.commit(changes, calibrated=self.progress.calibrated and not refolds)

    def commit(self, changes: Mapping[str, Array], *, calibrated: bool) -> None:
        """Changes tensors by way of the spare buffers, so that an interrupt changes none or all."""
        store, side = self.store, self.progress.side
        groups = sum({store.groups.get(name, 0) for name in changes})
        store.carry_over(side, store.members(groups) - changes.keys())
        for name, array in changes.items():
            store.spare(side)[name].write(array)
        self.progress = dataclasses.replace(self.progress.flipped(groups), calibrated=calibrated)

    def _stored(self, names: Iterable[str], progress: Progress) -> list[str]:
        """Leaves out the sums of gradients unless some wait, so any number of processes resumes."""
        return [name for name in names if progress.pending_count or name not in self._sums]

    def _read(self, view: View, name: str) -> Array:
        return self.store.current(self.progress.side)[view.get(name, name)].read()


def _checked_weight(name: str, given: Any, shapes: StateShapes) -> Array:
    examples = ", ".join(map(repr, list(shapes)[:4]))
    require(name in shapes, f"{name!r} is no weight of the model, such as {examples}")
    with np.errstate(over="ignore"):
        array = real_array(f"weight {name!r}", given).astype(np.float32)
    wrong = f"weight {name!r} must have shape {show(shapes[name])}, not {show(array.shape)}"
    require(array.shape == shapes[name], wrong)
    require(bool(np.isfinite(array).all()), f"weight {name!r} must be finite in float32")
    return array
