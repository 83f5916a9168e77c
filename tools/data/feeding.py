"""Supplies a model with batches, which other threads prepare ahead of their use.

For a GPU those threads also upload them. Pictures of integers go up as they are stored, which for
bytes is a quarter of the size, and the GPU looks their normalised values up in a table.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.kernels.devices import make_current
from ortgrad.opset.core.numerics import Array, is_number
from ortgrad.tools.data.augment import Augmentation
from ortgrad.tools.data.examples import Batch, Examples
from ortgrad.tools.data.prefetch import prefetched

# For a GPU, a batch is read in pieces of about this size, so that it is copied within the cache.
PIECE_BYTES = 2**20

Order = tuple[Array, Augmentation | None]  # The examples that make a batch, and their changes.


class Feeder:
    """Gives what `Examples.batch` would, bit for bit, but with the large arrays on `gpu`.

    Large arrays are those of more than two axes, such as pictures, volumes and masks. The targets
    stay on the host unless `uploads_targets` is set.
    """

    def __init__(
        self,
        examples: Examples,
        inputs: Sequence[TensorInfo],
        gpu: int | None,
        *,
        uploads_targets: bool = False,
    ) -> None:
        self._examples, self._inputs, self._gpu = examples, inputs, gpu
        self._uploads_targets = uploads_targets
        arrays = (*examples.source.inputs.values(), examples.targets)
        row_bytes = sum(math.prod(rows.shape[1:]) * rows.dtype.itemsize for rows in arrays)
        self._piece = max(PIECE_BYTES // max(row_bytes, 1), 1)
        self._table: Any = None

    def batch(self, chosen: Array) -> Batch:
        return self._start((chosen, None))()

    @contextlib.contextmanager
    def batches(self, orders: Iterable[Order]) -> Iterator[Iterator[Batch]]:
        """Yields an iterator of the batches in order. An error is raised in its batch's place."""

        def start_on_a_worker(order: Order) -> Callable[[], Batch]:
            make_current(self._gpu)
            return self._start(order)

        with prefetched(start_on_a_worker, orders) as started:
            yield map(operator.call, started)

    def _start(self, order: Order) -> Callable[[], Batch]:
        """Does the host's share of a batch. The thread that uses the batch calls the result."""
        (chosen, augment), examples = order, self._examples
        if self._gpu is None:
            batch = examples.batch(chosen, self._inputs, augment)
            return lambda: batch
        inputs = {info.name: _Collector(self._gpu, len(chosen)) for info in self._inputs}
        targets = _Collector(self._gpu if self._uploads_targets else None, len(chosen))
        for start in range(0, len(chosen), self._piece):
            arrays, target = examples.raw_batch(chosen[start : start + self._piece], augment)
            raw = examples.form is not None and all(map(examples.form.has_table, arrays.values()))
            for name, array in (arrays if raw else examples.feeds(arrays, self._inputs)).items():
                inputs[name].add(array)
            targets.add(target)

        def finish() -> Batch:
            feeds = {name: each.result() for name, each in inputs.items()}
            if raw:
                feeds = {name: self._normalized(pictures) for name, pictures in feeds.items()}
            return feeds, targets.result()

        return finish

    def _normalized(self, pictures: Any) -> Any:
        from ortgrad.kernels.cuda.runtime.arrays import looked_up, uploaded

        form = self._examples.form
        assert form is not None and self._gpu is not None
        if self._table is None:
            values = form.table(pictures.dtype).astype(self._inputs[0].dtype)
            self._table = uploaded(values, self._gpu)
        if form.channels_last:
            return looked_up(pictures, self._table, 3, form.channels)
        return looked_up(pictures.transpose(0, 3, 1, 2), self._table, 1, form.channels)


class _Collector:
    """Joins the pieces of an array: on a GPU if there is one and it is large, else on the host."""

    def __init__(self, gpu: int | None, rows: int) -> None:
        self._gpu, self._rows = gpu, rows
        self._pieces: list[Array] = []
        self._upload: Any = None

    def add(self, piece: Array) -> None:
        if self._gpu is None or piece.ndim <= 2 or not is_number(piece.dtype):
            self._pieces.append(piece)
            return
        if self._upload is None:
            from ortgrad.kernels.cuda.runtime.arrays import Upload

            self._upload = Upload(self._gpu, self._rows, piece)
        self._upload.add(piece)

    def result(self) -> Any:
        return np.concatenate(self._pieces) if self._upload is None else self._upload.result()
