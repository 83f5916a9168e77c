"""Einsum, as transposes, sums and matrix products. Its operands are taken from left to right."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ortgrad.opset.core.builder import FIRST_OPSET_WITH_ALLOWZERO, Builder
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.shapes import Dim, broadcast
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.shape_rules import Inputs, Shapes

# A letter, or the place of an axis in the ellipsis, counted from its end.
Label = str | int


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """Returns the labels of each operand and of the result, or raises ValueError."""

    def labels(term: str, unnamed: int) -> list[Label]:
        before, ellipsis, after = term.partition("...")
        return [*before, *range(-unnamed if ellipsis else 0, 0), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    pairs = list(zip(left.split(","), ranks, strict=True))
    spare = [rank - len(term.replace("...", "")) for term, rank in pairs]
    terms = [labels(term, count) for (term, _), count in zip(pairs, spare, strict=True)]
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    result = labels(right if arrow else "..." + "".join(once), max(spare))
    known = {label for term in terms for label in term}
    if list(map(len, terms)) != list(ranks) or len(known.intersection(result)) < len(result):
        raise ValueError("its equation does not fit its inputs")
    return terms, result


def _shape(attributes: Attributes, inputs: Inputs) -> Shapes:
    terms, result = _parse(attributes["equation"], [len(each.shape) for each in inputs])
    sizes: dict[Label, list[tuple[Dim]]] = {}
    for term, each in zip(terms, inputs, strict=True):
        for label, size in zip(term, each.shape, strict=True):
            sizes.setdefault(label, []).append((size,))
    return [tuple((broadcast(sizes[label]) or (None,))[0] for label in result)]


def _mixes(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """An axis is mixed if it is summed or diagonal, or is paired with an axis of another size."""
    terms, result = _parse(attributes["equation"], [len(each.shape) for each in inputs])
    axes = [
        list(zip(term, each.shape, strict=True)) for term, each in zip(terms, inputs, strict=True)
    ]
    return [
        axis
        for axis, (label, size) in enumerate(axes[index])
        if label not in result
        or terms[index].count(label) > 1
        or any(name == label and other not in (1, size) for term in axes for name, other in term)
    ]


@dataclasses.dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis."""

    op: Builder
    value: ir.Value
    labels: Sequence[Label]

    def axes(self, labels: Sequence[Label]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def sizes(self, labels: Sequence[Label]) -> list[Dim]:
        return [self.op.sizes(self.value)[axis] for axis in self.axes(labels)]

    def shape(self, labels: Sequence[Label]) -> ir.Value:
        return self.op.shape(self.value, self.axes(labels))

    def diagonal(self) -> "_Term":
        """Takes the diagonal of each repeated label, by zeroing the rest and summing one axis."""
        op, value, labels = self.op, self.value, list(self.labels)
        for last in reversed(range(len(labels))):
            if (first := labels.index(labels[last])) < last:
                places = op("Range", 0, op("Squeeze", op.shape(value, [first])), 1)
                rows, columns = (
                    op("Reshape", places, [-1] + [1] * (len(labels) - 1 - axis))
                    for axis in (first, last)
                )
                value = op.sum(op("Where", op("Equal", rows, columns), value, 0.0), [last], 0)
                del labels[last]
        return _Term(op, value, labels)

    def keeping(self, needed: Collection[Label]) -> "_Term":
        """Sums along all other labels."""
        summed = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Term(self.op, self.op.sum(self.value, summed, keepdims=0), kept)

    def arranged(self, order: Sequence[Label]) -> ir.Value:
        """Returns the tensor with its axes in this order. A label that it lacks gets size 1."""
        present = self.axes([label for label in order if label in self.labels])
        value = self.op.transpose(self.value, present)
        added = [axis for axis, label in enumerate(order) if label not in self.labels]
        return self.op("Unsqueeze", value, added) if added else value

    def stretched(self, other: "_Term", labels: Sequence[Label]) -> "_Term":
        """Broadcasts along these labels to the other term's sizes, if that may change anything."""
        pairs = zip(labels, self.sizes(labels), other.sizes(labels), strict=True)
        short = [
            label
            for label, own, theirs in pairs
            if own != theirs and theirs != 1 and (own == 1 or not isinstance(own, int))
        ]
        if not short:
            return self
        sizes = (other.shape([label]) if label in short else [1] for label in self.labels)
        return _Term(self.op, self.op("Expand", self.value, self.op.concat(*sizes)), self.labels)

    def grouped(self, groups: Sequence[Sequence[Label]], opset: int) -> ir.Value:
        """Returns the tensor with one axis for each group of labels."""
        value = self.arranged([label for group in groups for label in group])
        if all(len(group) == 1 for group in groups):
            return value
        return _reshaped(self.op, value, self.op.concat(*map(self._count, groups)), opset)

    def _count(self, labels: Sequence[Label]) -> ir.Value | list[int]:
        static = [size for size in self.sizes(labels) if isinstance(size, int)]
        if len(static) == len(labels):
            return [math.prod(static)]
        return self.op("ReduceProd", self.shape(labels))


def _reshaped(op: Builder, value: ir.Value, shape: ir.Value, opset: int) -> ir.Value:
    if opset >= FIRST_OPSET_WITH_ALLOWZERO:
        return op("Reshape", value, shape, allowzero=1)
    decline_if(0 in (op.integers(shape) or [0]), "its opset is too old for a size that may be 0")
    return op("Reshape", value, shape)


def _product(a: _Term, b: _Term, needed: Sequence[Label], opset: int) -> _Term:
    """Multiplies two terms, and sums along the labels that are not `needed`."""
    op, a, b = a.op, a.keeping([*needed, *b.labels]), b.keeping([*needed, *a.labels])
    inner = [label for label in a.labels if label not in needed]
    if not inner:
        order = [label for label in dict.fromkeys(needed) if label in (*a.labels, *b.labels)]
        return _Term(op, a.arranged(order) * b.arranged(order), order)
    # A weight goes on the right, where our kernels take it, and that saves transposing the result.
    if len(a.labels) < len(b.labels) or (len(a.labels) == len(b.labels) and _trails(a, b, needed)):
        a, b = b, a
    a, b = a.stretched(b, inner), b.stretched(a, inner)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    leading, count = [[label] for label in batch], len(batch)
    left = a.grouped([*leading, rows, inner], opset)
    if columns and b.labels.index(columns[0]) < b.labels.index(inner[0]):
        stored = b.grouped([*leading, columns, inner], opset)
        right = op.transpose(stored, [*range(count), count + 1, count])
    else:
        right = b.grouped([*leading, inner, columns], opset)
    y = op("MatMul", left, right)
    if len(rows) != 1 or len(columns) != 1:
        shape = op.concat(op.shape(y, list(range(count))), a.shape(rows), b.shape(columns))
        y = _reshaped(op, y, shape, opset)
    return _Term(op, y, [*batch, *rows, *columns])


def _trails(a: _Term, b: _Term, needed: Sequence[Label]) -> bool:
    """Returns whether the first needed label that only one of the terms has is the second's."""
    own = (label for label in needed if (label in a.labels) != (label in b.labels))
    return next(own, None) in b.labels


def _einsum(op: Builder, node: Node) -> ir.Value:
    try:
        labels, result = _parse(node["equation"], list(map(op.rank, node.operands())))
    except ValueError as error:
        raise Declined("its equation does not fit its inputs") from error
    pairs = zip(node.operands(), labels, strict=True)
    total, *others = (_Term(op, value, each).diagonal() for value, each in pairs)
    for index, term in enumerate(others, 2):
        needed = [*result, *(label for later in labels[index:] for label in later)]
        total = _product(total, term, needed, node.opset)
    y = total.keeping(result).arranged(result)
    return op("Identity", y) if y is node.x else y


RECORDS = (
    Record(
        "Einsum",
        Trait.SUMS | Trait.SPREADS_NAN | Trait.FAST_IN_ORT | Trait.ROUNDS_INSIDE,
        parameters={0: "weight", 1: "weight"},
        shape_rule=_shape,
        mixes=_mixes,
        decomposition=_einsum,
        example={"Inputs": (3, 4), "equation": "ik,jk->ij"},
    ),
)
