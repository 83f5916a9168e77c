"""The fields of a problem string: bare words, and `key=value` with `x` between numbers."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from ortgrad.opset.core.errors import InputError, require

_INTEGER = r"[0-9]{1,18}"
_FLOAT = r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_LONGEST_LIST = 16


def join(values: Iterable[object]) -> str:
    """Joins values with `x`. A float takes the fewest digits that give the same float32."""
    words = (str(np.float32(item) if isinstance(item, float) else item) for item in values)
    return "x".join(word.removesuffix(".0") for word in words)


class Fields:
    """Hands out each field of a problem string once. `finish` refuses any that is left."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._left: dict[str, str | None] = {}
        self._asked: list[str] = []
        for text in texts:
            key, equals, value = text.partition("=")
            require(bool(key), "it has an empty field")
            require(key not in self._left, f"{key} is given twice")
            self._left[key] = value if equals else None

    def peek(self, key: str) -> str:
        return self._left.get(key) or ""

    def flag(self, word: str) -> bool:
        self._asked.append(word)
        present = word in self._left and self._left[word] is None
        if present:
            del self._left[word]
        return present

    def word(self, words: Sequence[str]) -> str:
        """Takes the one of these bare words that is present, or else returns the first."""
        found = [word for word in words if self.flag(word)]
        require(len(found) <= 1, f"it cannot be both {' and '.join(found)}")
        return (found or words)[0]

    def choice(self, key: str, choices: Sequence[str]) -> str | None:
        value = self._take(key)
        listed = ", ".join(choices)
        require(value is None or value in choices, f"{key} must be one of {listed}, not {value!r}")
        return value

    def integers(self, key: str, *, required: bool = False) -> tuple[int, ...] | None:
        items = self._numbers(key, _INTEGER, "whole numbers of up to 18 digits")
        require(bool(items) or not required, f"{key}= is missing")
        return tuple(map(int, items)) or None

    def floats(self, key: str) -> tuple[float, ...] | None:
        values = tuple(map(float, self._numbers(key, _FLOAT, "numbers")))
        largest = float(np.finfo(np.float32).max)
        require(all(abs(value) <= largest for value in values), f"{key} is too large for float32")
        return values or None

    def finish(self) -> None:
        for key, value in self._left.items():
            field = key if value is None else f"{key}={value}"
            known = ", ".join(dict.fromkeys(self._asked))
            raise InputError(f"unknown field {field!r}; this operator takes {known}")

    def _take(self, key: str) -> str | None:
        self._asked.append(f"{key}=")
        require(key not in self._left or bool(self._left[key]), f"{key} needs a value")
        return self._left.pop(key, None)

    def _numbers(self, key: str, pattern: str, kind: str) -> list[str]:
        text = self._take(key)
        items = [] if text is None else text.split("x")
        valid = all(re.fullmatch(pattern, item) for item in items)
        require(valid, f"{key} takes {kind}, joined by x, not {text!r}")
        require(len(items) <= _LONGEST_LIST, f"{key} has more than {_LONGEST_LIST} values")
        return items
