"""Pairs each picture of a folder with its mask, whatever the folder's layout.

A file's path says three things: whether it is a picture or a mask, which part of the data set it
belongs to, and which example it is. A picture and its mask differ only in the first.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path, PurePosixPath

from ortgrad.opset.core.errors import require
from ortgrad.tools.data.folders.listing import named_like_a_picture, read_lines
from ortgrad.tools.data.names import HELD_OUT, Part, composed, part_of, words

_PICTURE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "picture", "pictures", "photo", "photos", "frame", "frames"}
    | {"input", "inputs", "rgb", "original", "originals"}
)
_MASK_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "ann", "anns", "annot", "annotation", "annotations", "gt"}
    | {"truth", "groundtruth", "seg", "segs", "segmentation", "segmentations", "target", "targets"}
    | {"trimap", "trimaps"}
)
# In a file's name these words do not tell one example from another. CamVid's masks end in _L.
_AFFIXES = _PICTURE_WORDS | _MASK_WORDS | {"l", "sat"}
# Data sets put masks with these words beside the masks of classes.
_OTHER_KINDS = frozenset({"object", "instance", "instances", "visualization", "color", "aug"})
_LIST_FOLDERS = frozenset({"segmentation", "splits", "annotations"})


@dataclasses.dataclass(frozen=True)
class Pair:
    picture: Path
    mask: Path
    part: Part | None


@dataclasses.dataclass(frozen=True)
class Pairing:
    """Holds the pairs, and the files without a partner that are not in a held-out part."""

    pairs: list[Pair]
    lone_pictures: list[Path]
    lone_masks: list[Path]


@dataclasses.dataclass(frozen=True)
class _Place:
    """Holds what the folders above a file say. The innermost one that says anything decides."""

    part: Part | None = None
    holds_masks: bool = False
    holds_pictures: bool = False
    others: tuple[str, ...] = ()  # The folders that say neither.


@dataclasses.dataclass(frozen=True)
class _File:
    path: Path
    place: _Place

    @property
    def stem(self) -> str:
        return composed(self.path.stem).casefold()

    @functools.cached_property
    def bare_stem(self) -> tuple[str, ...]:
        return tuple(word for word in words(self.path.stem) if word not in _AFFIXES)


_Key = Callable[[_File], Hashable]
_SAME_PLACE: list[_Key] = [
    lambda file: (file.place.part, file.place.others, file.stem),
    lambda file: (file.place.part, file.place.others, file.bare_stem),
]
# These serve a folder of pictures whose name is not a usual one.
_SAME_PART: list[_Key] = [
    lambda file: (file.place.part, file.stem),
    lambda file: (file.place.part, file.bare_stem),
]
_SAME_FOLDER: list[_Key] = [lambda file: (file.path.parent, file.bare_stem)]


def names_masks(name: str) -> bool:
    return not _MASK_WORDS.isdisjoint(words(name))


def find_pairs(root: Path, paths: Iterable[Path], *, strict: bool = False) -> Pairing | None:
    """Returns the pairs among the files under `root`, or None if there is no sign of masks.

    Masks are known by their folder's name, or else by their own. With `strict`, a folder of masks
    counts only beside one that is named for pictures, because "mask" may be a class.
    """
    place = functools.cache(lambda folder: _place(folder.relative_to(root).parts))
    files = [_File(path, place(path.parent)) for path in paths if named_like_a_picture(path)]
    pictures, masks = _divided(files, lambda file: file.place.holds_masks)
    if strict:
        pictures = [file for file in pictures if file.place.holds_pictures]
        masks = [file for file in masks if not file.place.holds_pictures]
    # Several folders of pictures under other names are classes, of which "mask" may be one more.
    named = any(file.place.holds_pictures for file in pictures)
    has_one_folder = len({file.place.others[:1] for file in pictures}) == 1
    keys = [_SAME_PLACE, _SAME_PART] if (named or has_one_folder) and not strict else [_SAME_PLACE]
    by_folder = _paired(pictures, masks, keys, strict) if masks else None
    if by_folder is not None and by_folder.pairs:
        return by_folder
    pictures, masks = _divided(files, lambda file: names_masks(file.path.stem))
    by_name = _paired(pictures, masks, [_SAME_FOLDER], strict) if masks else None
    if by_name is not None and len(by_name.pairs) > len(by_name.lone_masks):
        return by_name
    return by_folder if named and not strict else None


def _place(folders: Sequence[str]) -> _Place:
    place = _Place()
    for name in folders:
        part, masks = part_of(name), names_masks(name)
        pictures = not _PICTURE_WORDS.isdisjoint(words(name))
        if part is not None:
            place = dataclasses.replace(place, part=part)
        if masks or pictures:
            place = dataclasses.replace(place, holds_masks=masks, holds_pictures=pictures)
        elif part is None:
            place = dataclasses.replace(place, others=(*place.others, composed(name).casefold()))
    return place


def _divided(
    files: list[_File], is_mask: Callable[[_File], bool]
) -> tuple[list[_File], list[_File]]:
    return [file for file in files if not is_mask(file)], list(filter(is_mask, files))


def _paired(
    pictures: list[_File], masks: list[_File], keys: list[list[_Key]], strict: bool
) -> Pairing:
    """Pairs the files by the key that matches most, of the first group of keys that matches any."""

    def matches(key: _Key) -> int:
        return len(set(map(key, pictures)) & set(map(key, masks)))

    best = [max(group, key=matches) for group in keys]
    key = next(filter(matches, best), best[0])
    sides = collections.defaultdict[Hashable, tuple[list[_File], list[_File]]](lambda: ([], []))
    for side, files in enumerate((pictures, masks)):
        for file in files:
            sides[key(file)][side].append(file)
    result = Pairing([], [], [])
    for ours, theirs in sides.values():
        part = (ours or theirs)[0].place.part
        if ours and theirs and strict:
            result.pairs.extend(Pair(ours[0].path, mask.path, part) for mask in theirs)
        elif ours and theirs:
            result.pairs.append(Pair(_only(ours, theirs[0]), _only(theirs, ours[0]), part))
        elif part not in HELD_OUT:
            lone = result.lone_pictures if ours else result.lone_masks
            lone.extend(file.path for file in ours or theirs)
    return result


def _only(files: list[_File], partner: _File) -> Path:
    paths = [file.path for file in files]
    paths = [path for path in paths if _OTHER_KINDS.isdisjoint(words(path.parent.name))] or paths
    both = " and ".join(map(str, paths[:2]))
    require(len(paths) == 1, f"{both} both go with {partner.path}; keep only one of them")
    return paths[0]


def listed_part(path: Path) -> Part | None:
    """Returns the part whose examples a file lists, if it is named like such a list."""
    name = path.name.lower()
    parts = (part for part in Part if name in (f"{word}.txt" for word in part.value))
    return Part.TRAINING if name == "trainval.txt" else next(parts, None)


def with_listed_parts(root: Path, paths: Iterable[Path], pairs: list[Pair]) -> list[Pair]:
    """Gives each pair the part that a list such as ImageSets/Segmentation/val.txt puts it in.

    If there is a list of training examples, a pair that no list names is dropped.
    """
    listed = collections.defaultdict[Part, set[str]](set)
    for path in paths:
        part = listed_part(path)
        usual = path.parent == root or path.parent.name.lower() in _LIST_FOLDERS
        if part is not None and usual:
            listed[part].update(name for line in read_lines(path) for name in _names_in(line))
    if not listed or any(pair.part is not None for pair in pairs):
        return pairs
    result = []
    for pair in pairs:
        name = composed(pair.picture.stem).casefold()
        part = next(
            (each for each in (*HELD_OUT, Part.TRAINING) if name in listed.get(each, ())), None
        )
        if part is not None or Part.TRAINING not in listed:
            result.append(dataclasses.replace(pair, part=part))
    named = any(pair.part is not None for pair in result)
    require(named, f"{root}: its lists of parts, such as train.txt, name none of its pictures")
    return result


def _names_in(line: str) -> set[str]:
    """Returns the stems that a line may mean. It is a name or a path, perhaps with more fields."""
    line = line.casefold().replace("\\", "/")
    fields = (line, *line.replace(",", " ").replace(";", " ").split()[:1])
    paths = [PurePosixPath(field.strip('"')) for field in fields]
    return {path.stem if named_like_a_picture(Path(path)) else path.name for path in paths}
