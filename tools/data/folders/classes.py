"""Finds the parts and the classes of a folder that has a subfolder of pictures for each class."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from ortgrad.opset.core.errors import InputError, require
from ortgrad.tools.data.folders.listing import entries, named_like_a_picture, subfolders, walk
from ortgrad.tools.data.names import HELD_OUT, Part, composed, part_of
from ortgrad.tools.data.source import Reporter

# A flat folder of such a name may hold either a class or held-out pictures. "valid" is missing,
# because it is a common class beside "invalid".
_DOUBTFUL = frozenset({"test", "testing", "val", "validation"})
_FIRST_HELD_OUT = ("val", "valid", "validation", "test", "testing")


@dataclasses.dataclass(frozen=True)
class ClassFolders:
    """Holds one part of a data set: a folder, and those of its subfolders that are classes."""

    path: Path
    classes: list[Path]

    @classmethod
    def all_of(cls, path: Path) -> "ClassFolders":
        return cls(path, subfolders(path))

    @property
    def names(self) -> set[str]:
        return {composed(path.name) for path in self.classes}


Parts = tuple[ClassFolders | None, ClassFolders | None]  # For training, and held out.


def class_parts(folder: Path, known: Collection[str], reporter: Reporter) -> Parts:
    """Returns the folder's training part and its held-out part. At least one is there.

    `known` has the names of the classes, if earlier data has decided them.
    """
    whole = _unwrapped(folder, known, keep_parts=True)
    named = [path for path in whole.classes if composed(path.name) not in known]
    parts = {part: [path for path in named if part_of(path.name) is part] for part in Part}
    held = [path for part in HELD_OUT for path in _by_preference(parts[part], part)]
    # train/ must have subfolders, because a class of vehicles may be called "train" too.
    training = [
        path
        for path in _by_preference(parts[Part.TRAINING], Part.TRAINING)
        if subfolders(path) and (held or whole.classes == [path] or not _has_own_pictures(path))
    ]
    if training:
        return _beside_training(whole, training, held, reporter)
    if held and len(held) + len(parts[Part.TRAINING]) == len(whole.classes):
        labelled = _labelled(held, known)
        flat = (
            f"{whole.path}: {whole.classes[0].name}/ needs a subfolder of pictures for each class"
        )
        require(labelled is not None and (bool(known) or not parts[Part.TRAINING]), flat)
        return None, labelled
    return _among_classes(whole, held)


def _beside_training(
    whole: ClassFolders, training: list[Path], held: list[Path], reporter: Reporter
) -> Parts:
    main = _unwrapped(training[0], ())
    held_out = _labelled(held, main.names)
    others = [path for path in whole.classes if path not in (training[0], *held)]
    others = [path for path in others if any(map(named_like_a_picture, walk(path)))]
    exact = training[0].name.lower() in Part.TRAINING.value
    if others and not (held and (exact or len(training) == 1)):
        doubt = f"it is unclear whether {training[0].name}/ is a class like {others[0].name}/"
        advice = f"if it is the training data, give {training[0]}"
        raise InputError(f"{whole.path}: {doubt}; {advice}, or else put a picture directly in it")
    for path in others:
        reporter.warn(f"{path} is left aside, because its name is not that of a part, such as val")
    for path in held if held_out is None else ():
        reporter.note(f"{path} is left aside, because it has no subfolders of classes.")
    return main, held_out


def _among_classes(whole: ClassFolders, held: list[Path]) -> Parts:
    """Handles a folder of classes that may have a held-out part beside them."""
    parts = [path for path in held if _unwrapped(path, whole.names).names & whole.names]
    main = ClassFolders(whole.path, [path for path in whole.classes if path not in parts])
    for path in main.classes if len(main.classes) > 2 else ():
        doubt = f"{path}: it is unclear whether this is a class or held-out data"
        require(path.name.lower() not in _DOUBTFUL, f"{doubt}; rename it, or move it away")
    return main, _labelled(parts, main.names)


def _labelled(held: list[Path], known: Collection[str]) -> ClassFolders | None:
    """Returns the first folder that has classes. Test pictures are often published without."""
    parts = (_unwrapped(path, known) for path in held)
    usable = (part for part in parts if len(part.classes) > 1 or part.names & set(known))
    return next(usable, None)


def _unwrapped(folder: Path, known: Collection[str], keep_parts: bool = False) -> ClassFolders:
    """Descends through folders that only wrap one other, as unpacking an archive leaves them."""
    found, seen = ClassFolders.all_of(folder), {folder.resolve()}
    while len(found.classes) == 1 and found.names.isdisjoint(known):
        inner = ClassFolders.all_of(found.classes[0])
        wraps = len(inner.classes) > 1 or (inner.classes and not _has_own_pictures(inner.path))
        is_part = part_of(inner.path.name) and not any(map(part_of, inner.names))
        if not wraps or (keep_parts and is_part) or inner.path.resolve() in seen:
            break
        found = inner
        seen.add(inner.path.resolve())
    return found


def _by_preference(folders: list[Path], part: Part) -> list[Path]:
    order = {name: place for place, name in enumerate(part.value)}
    return sorted(folders, key=lambda path: order.get(path.name.lower(), len(order)))


def _has_own_pictures(folder: Path) -> bool:
    return any(map(named_like_a_picture, entries(folder)))


def first_edition_parts(folder: Path) -> Parts:
    """Returns the parts as release 0.1.0 found them, for the runs that it began."""
    inner = {path.name.lower(): path for path in subfolders(folder)}
    main, held_out = (
        next((ClassFolders.all_of(inner[name]) for name in names if name in inner), None)
        for names in (Part.TRAINING.value, _FIRST_HELD_OUT)
    )
    only_parts = set(inner) <= {*Part.TRAINING.value, *_FIRST_HELD_OUT}
    is_split = main is not None and main.classes and (only_parts or held_out)
    return (main, held_out) if is_split else (ClassFolders.all_of(folder), None)
