"""Names for the sizes that are not known until a run. Two sizes with one name are always equal."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from ortgrad.opset.shapes import Dim, Shape

_LARGEST_DIVISOR = 2**20


class Formula(NamedTuple):
    """(base + offset) // divisor"""

    base: str
    offset: int
    divisor: int


class Sizes:
    """A file's own names are never used, because files often give unequal sizes the same one."""

    def __init__(self) -> None:
        self.formulas: dict[str, Formula] = {}
        self._names = (f"ortgrad_size_{number}" for number in itertools.count())
        self._by_formula: dict[Formula, str] = {}
        self._by_pair: dict[frozenset[Dim], str] = {}

    def named(self, shape: Iterable[Dim]) -> Shape:
        return tuple(next(self._names) if size is None else size for size in shape)

    def quotient(self, size: str, offset: int, divisor: int) -> Dim:
        """(size + offset) // divisor. So the two branches of a residual block stay equal."""
        inner = self.formulas.get(size, Formula(size, 0, 1))
        total = Formula(inner.base, inner.offset + offset * inner.divisor, inner.divisor * divisor)
        if total.divisor > _LARGEST_DIVISOR:
            return None
        if total[1:] == (0, 1):
            return total.base
        if total not in self._by_formula:
            self._by_formula[total] = next(self._names)
            self.formulas[self._by_formula[total]] = total
        return self._by_formula[total]

    def broadcast(self, shapes: Iterable[Shape | None]) -> Shape | None:
        """None if a rank is unknown, or if the shapes cannot fit."""
        result: Shape = ()
        for shape in shapes:
            if shape is None:
                return None
            if shape and shape != result:
                pairs = itertools.zip_longest(result[::-1], shape[::-1], fillvalue=1)
                result = tuple(itertools.starmap(self._broadcast_pair, pairs))[::-1]
                if None in result:
                    return None
        return result

    def _broadcast_pair(self, first: Dim, second: Dim) -> Dim:
        if first == second or 1 in (first, second):
            return second if first == 1 else first
        fixed = [size for size in (first, second) if isinstance(size, int)]
        if fixed:
            return fixed[0] if len(fixed) == 1 else None
        pair = frozenset((first, second))
        if pair not in self._by_pair:
            name = next(self._names)
            for parts in (pair, (name, first), (name, second)):
                self._by_pair[frozenset(parts)] = name
        return self._by_pair[pair]


def split_sizes(shape: Iterable[Dim]) -> tuple[int, list[str]]:
    """The product of the fixed sizes, and the names of the others in order."""
    product, names = 1, []
    for size in shape:
        if isinstance(size, int):
            product *= size
        else:
            names.append(str(size))
    return product, sorted(names)


def is_single(shape: Shape | None) -> bool:
    return shape is not None and all(size == 1 for size in shape)


def moves_nothing(shape: Shape, order: Iterable[int]) -> bool:
    """Whether a Transpose leaves every element where it is in memory."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)
