"""Refuses to go on with processes that differ in something that they must share."""

import reprlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortgrad.graphs.training.parallel.group import Group
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array

Facts = Mapping[str, Any]  # Each key completes the words "the processes differ in ...".

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


def agree(group: Group, occasion: str, facts: Facts) -> None:
    require_same(group.meet(occasion, facts))


def require_same(facts: Sequence[Facts]) -> None:
    """Names the earliest fact in which a process differs from the first. List causes first."""
    for key in dict.fromkeys(key for each in facts for key in each):
        for rank, each in enumerate(facts):
            ours, theirs = facts[0].get(key), each.get(key)
            if ours != theirs and repr(ours) != repr(theirs):  # NaN is not equal to itself.
                has = f"has {_BRIEF.repr(ours)}, but process {rank} has {_BRIEF.repr(theirs)}"
                raise InputError(f"the processes differ in {key}: process 0 {has}")


def fingerprint(data: bytes | Array | int) -> str:
    """Returns the fact that stands for some data, or for a checksum that has been taken of it."""
    if isinstance(data, np.ndarray):
        data = zlib.crc32(data.ravel().view(np.uint8).data)
    return f"checksum {data if isinstance(data, int) else zlib.crc32(data):08x}"
