"""Keeps the class names in a model's metadata from outliving the classes."""

import dataclasses
import json
from collections.abc import MutableMapping, Sequence
from typing import Any

CLASSES_KEY = "ortgrad.classes"
MASKS_KEY = "ortgrad.masks"  # It holds the value that each class has in a mask.

# These are the last words of the keys that exporters use, in lower case.
_LISTS = ("names", "labels", "classes", "categories", "class_names", "class_labels", "label_names")
_MAPS = ("id2label", "label2id", "idx_to_class", "class_to_idx", "label_map", "labelmap")
_COUNTS = ("nc", "num_classes", "n_classes", "num_labels")


@dataclasses.dataclass(frozen=True)
class Classes:
    """The width of a head, and its classes' names if they are known. One unit has two names."""

    width: int
    names: Sequence[str] | None = None


def rename_classes(metadata: MutableMapping[str, str], classes: Classes) -> None:
    """Rewrites each entry that describes the classes. It is removed if that cannot be done."""
    for key, text in list(metadata.items()):
        try:
            old = json.loads(text)
        except (RecursionError, ValueError):
            old = text
        new = _rewritten(key, old, classes)
        if new is None and old is not None:
            del metadata[key]
        elif new != old:
            # Ultralytics writes `names` as a Python literal, in which the keys are integers.
            metadata[key] = repr(new) if _word(key) == "names" and old is text else json.dumps(new)
    if classes.names is not None:
        metadata[CLASSES_KEY] = json.dumps(list(classes.names))
    else:
        metadata.pop(MASKS_KEY, None)


def _word(key: str) -> str:
    return key.lower().rpartition(".")[2]


def _rewritten(key: str, old: Any, classes: Classes) -> Any:
    """Returns an entry's new value, or None to remove it."""
    word = _word(key)
    if word in _COUNTS or (word == "classes" and isinstance(old, int)):
        return classes.width
    if word not in (*_LISTS, *_MAPS):
        if not isinstance(old, dict):
            return old
        # A whole configuration may be one entry.
        pairs = ((name, each, _rewritten(name, each, classes)) for name, each in old.items())
        return {name: new for name, each, new in pairs if new is not None or each is None}
    if (names := classes.names) is None:
        return None
    is_literal = word == "names" and isinstance(old, str)
    if isinstance(old, list) or (is_literal and old.startswith("[")):
        return list(names)
    if isinstance(old, dict) and not all(name.isdigit() for name in old):
        return {name: number for number, name in enumerate(names)}
    if isinstance(old, dict) or (is_literal and old.startswith("{")):
        return dict(enumerate(names))
    return None
