"""The tables that say which inputs each output reads. tables.cuh defines their view of a tensor."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ortgrad.kernels.cuda.include.streaming import vector_width, wide_divisor
from ortgrad.kernels.cuda.plan import Buffer, Struct
from ortgrad.opset.core.numerics import Array


@dataclasses.dataclass(frozen=True)
class Axis:
    """The resampling of one axis, as a sparse matrix whose nonzero entries are called taps.

    The taps are sorted by their index in Y, and then by their index in X.
    """

    size: int  # The axis's length in X.
    out: int  # Its length in Y.
    sources: Array
    targets: Array
    weights: Array

    @classmethod
    def of(cls, size: int, cells: Array, weights: Array) -> "Axis":
        """Builds the matrix from a row of taps for each index of Y. Zero weights are dropped."""
        used = weights != 0
        return cls(size, len(cells), cells[used], np.nonzero(used)[0], weights[used])

    @classmethod
    def picking(cls, size: int, sources: Array) -> "Axis":
        return cls(size, len(sources), sources, np.arange(len(sources)), np.ones(len(sources)))

    @classmethod
    def copy(cls, size: int) -> "Axis":
        return cls.picking(size, np.arange(size))

    def joined(self, inner: "Axis") -> "Axis":
        targets = np.add.outer(self.targets * inner.out, inner.targets).ravel()
        order = np.argsort(targets, kind="stable")
        sources = np.add.outer(self.sources * inner.size, inner.sources).ravel()[order]
        weights = np.outer(self.weights, inner.weights).ravel()[order]
        return Axis(self.size * inner.size, self.out * inner.out, sources, targets[order], weights)

    def transposed(self) -> "Axis":
        order = np.argsort(self.sources, kind="stable")
        taps = self.targets[order], self.sources[order], self.weights[order]
        return Axis(self.out, self.size, *taps)

    def repeats(self, times: int) -> bool:
        """Whether Y is X with each element that many times, in order."""
        return (
            self.out == self.size * times
            and np.array_equal(self.targets, np.arange(self.out))
            and np.array_equal(self.sources, self.targets // times)
            and bool((self.weights == 1).all())
        )

    def most_taps(self) -> int:
        return int(np.bincount(self.targets).max())

    def bounds(self) -> Array:
        """Index i of Y has the taps from bounds[i] up to bounds[i + 1]."""
        return np.append(0, np.bincount(self.targets, minlength=self.out).cumsum())

    def ranks(self) -> Array:
        """How many taps of the same index of Y come before each."""
        return np.arange(len(self.targets)) - self.bounds()[self.targets]

    def factors(self, most: int) -> tuple["Axis", "Axis"]:
        """Factors the matrix into two, of which the first has at most `most` taps for an index."""
        starts = self.ranks() % most == 0
        count = int(starts.sum())
        return (
            Axis(self.size, count, self.sources, starts.cumsum() - 1, self.weights),
            Axis(count, self.out, np.arange(count), self.targets[starts], np.ones(count)),
        )


@dataclasses.dataclass(frozen=True)
class Tables:
    planes: int
    rows: Axis
    columns: Axis
    cell: int

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Tables":
        sizes = [axis.size for axis in axes]
        moved = [index for index, axis in enumerate(axes) if not axis.repeats(1)]
        if not moved:
            return cls(1, Axis.copy(1), Axis.copy(1), math.prod(sizes))
        first, last = moved[0], moved[-1]
        rows = functools.reduce(Axis.joined, axes[first:last], Axis.copy(1))
        return cls(math.prod(sizes[:first]), rows, axes[last], math.prod(sizes[last + 1 :]))

    @property
    def x_line(self) -> int:
        return self.columns.size * self.cell

    @property
    def y_line(self) -> int:
        return self.columns.out * self.cell

    @property
    def x_plane(self) -> int:
        return self.rows.size * self.x_line

    @property
    def y_plane(self) -> int:
        return self.rows.out * self.y_line

    def transposed(self) -> "Tables":
        return Tables(self.planes, self.rows.transposed(), self.columns.transposed(), self.cell)

    def with_planes_as_rows(self, most: int) -> "Tables":
        """Returns the same map, with up to `most` planes joined into one."""
        count = max((n for n in range(1, most + 1) if self.planes % n == 0), default=1)
        rows = Axis.copy(count).joined(self.rows)
        return dataclasses.replace(self, planes=self.planes // count, rows=rows)

    def has_vector_cells(self, x: Buffer, y: Buffer) -> bool:
        return self.cell % vector_width(x) == 0 and x.aligned and y.aligned

    def struct(self, width: int) -> Struct:
        """The `Resampling` of a kernel that writes `width` elements in one access."""
        shape = Struct(
            "PlaneShape",
            rows=wide_divisor(self.rows.out),
            columns=wide_divisor(self.columns.out),
            cell=wide_divisor(self.cell // width),
        )
        return Struct(
            "Resampling",
            shape=shape,
            planes=np.int64(self.planes),
            x_plane=np.int64(self.x_plane),
            y_plane=np.int64(self.y_plane),
        )
