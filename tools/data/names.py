"""Tells from the name of a folder, a file or an array which part of a data set it holds."""

import enum
import re
import unicodedata

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")


class Part(enum.Enum):
    """Each value has the usual names of a part, with the preferred one first."""

    TRAINING = ("train", "training")
    VALIDATION = ("val", "valid", "validation", "eval", "evaluation", "dev", "holdout")
    TEST = ("test", "testing")


# These parts are never trained on. Of them, the first that has labels is the validation data.
HELD_OUT = (Part.VALIDATION, Part.TEST)


def composed(name: str) -> str:
    """Returns a name in Unicode's composed form. macOS stores "é" as two code points."""
    return unicodedata.normalize("NFC", name)


def words(name: str) -> tuple[str, ...]:
    """Splits a name such as "seg_train2017" or "JPEGImages" into words in lower case."""
    return tuple(word.casefold() for word in _WORD.findall(composed(name)))


def part_of(name: str) -> Part | None:
    """Returns the part that a name mentions, unless it mentions none or several."""
    mentioned = set(words(name))
    parts = [part for part in Part if not mentioned.isdisjoint(part.value)]
    return parts[0] if len(parts) == 1 else None
