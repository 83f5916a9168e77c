"""Tells which kind of data a folder holds, and lists the examples of its parts."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ortgrad.opset.core.errors import InputError, require
from ortgrad.tools.data.folders.classes import ClassFolders, class_parts, first_edition_parts
from ortgrad.tools.data.folders.decoding import picture_sizes, typical_size
from ortgrad.tools.data.folders.listing import entries, named_like_a_picture, read_lines, walk
from ortgrad.tools.data.folders.loading import Loader, report_skipped
from ortgrad.tools.data.folders.pairs import (
    Pairing,
    find_pairs,
    listed_part,
    names_masks,
    with_listed_parts,
)
from ortgrad.tools.data.masks import MaskFormat
from ortgrad.tools.data.names import HELD_OUT, Part, composed
from ortgrad.tools.data.pictures import Size
from ortgrad.tools.data.rows import Rows
from ortgrad.tools.data.source import Reporter, Source
from ortgrad.tools.text import count, some

_NAME_LISTS = ("classes.txt", "class_names.txt")
_MOST_HALVINGS = 5


@dataclasses.dataclass(frozen=True)
class ClassPart:
    """Lists pictures that have a class each."""

    folders: ClassFolders
    labels: dict[Path, str]

    @property
    def files(self) -> list[Path]:
        return list(self.labels)

    def typical_size(self, first_edition: bool) -> Size:
        return typical_size(self.files, first_edition)

    def load(self, loader: Loader, input_name: str, _masks: MaskFormat | None) -> Source:
        folder = self.folders.path
        loose = [path for path in entries(folder) if not path.is_dir()]
        report_skipped(folder, "outside any class's folder", loose, loader.reporter)
        files, pictures = loader.pictures(folder, self.files)
        if pictures is None:
            raise InputError(f"{folder}: it needs a subfolder of pictures for each class")
        labels = np.array([self.labels[path] for path in files])
        found = set(map(composed, np.unique(labels).tolist()))
        for path in self.folders.classes:
            if composed(path.name) not in found:
                loader.reporter.warn(f"{path} holds no picture, so it is not a class")
        return Source(folder, {input_name: pictures}, Rows.of(labels), files=files)


@dataclasses.dataclass(frozen=True)
class MaskPart:
    """Lists pictures that have a mask each. `name_list` is a file with the classes' names."""

    folder: Path
    masks: dict[Path, Path]
    name_list: Path | None

    @property
    def files(self) -> list[Path]:
        return list(self.masks)

    def typical_size(self, first_edition: bool) -> Size:
        """Returns about the median size, with sides that a U-Net can halve several times."""
        sides = typical_size(self.files, first_edition)
        units = [2 ** min(_MOST_HALVINGS, max(0, side.bit_length() - 3)) for side in sides]
        height, width = (round(side / unit) * unit for side, unit in zip(sides, units, strict=True))
        return height, width

    def load(self, loader: Loader, input_name: str, known: MaskFormat | None) -> Source:
        files, pictures, labels, form = loader.pairs(self.folder, self.masks, known)
        names = form.class_names()
        if self.name_list is not None and known is None:
            # LabelMe starts its list with a name for the void.
            names = [name for name in read_lines(self.name_list) if name != "__ignore__"]
            numbered = form.values == tuple(range(len(form.values)))
            # The list may end with classes that no training mask has.
            if numbered and len(form.values) < len(names) < 255:
                palette = form.palette and form.palette + (0,) * (len(names) - len(form.values))
                form = MaskFormat(tuple(range(len(names))), form.void, palette)
            has = f"the masks have {len(form.values)}, with the background; give one on each line"
            fits = len(names) == len(form.values)
            require(fits, f"{self.name_list}: it has {count(len(names), 'name')}, but {has}")
        return Source(self.folder, {input_name: pictures}, labels, names, form, files)


FolderPart = ClassPart | MaskPart


def folder_parts(
    folder: Path,
    labels_pixels: bool,
    known: Collection[str],
    first_edition: bool,
    reporter: Reporter,
) -> tuple[FolderPart | None, FolderPart | None]:
    """Returns the folder's training part and its held-out part. At least one is there.

    `labels_pixels` says whether the model's output may be a map of the picture. `known` has the
    names of the classes, if earlier data has decided them.
    """
    if first_edition:
        old = first_edition_parts(folder)
        main, held_out = (None if part is None else _first_edition_part(part) for part in old)
        return main, held_out
    if labels_pixels:
        files = list(walk(folder))
        pairing = find_pairs(folder, files)
        if pairing is not None:
            return _mask_parts(folder, files, pairing, reporter)
        for path in files:
            drawn = names_masks(path.parent.name) and path.suffix.lower() in (
                ".txt",
                ".json",
                ".xml",
            )
            cause = f"{path.parent}: it holds {path.suffix} files, but masks must be pictures"
            require(not drawn or path.parent == folder, f"{cause}; draw them as PNG first")
    parts = class_parts(folder, known, reporter)
    main, held_out = (None if part is None else _class_part(part, reporter) for part in parts)
    return main, held_out


def pictures_at_risk(folder: Path, outputs: Collection[Path]) -> list[Path]:
    """Returns the folder's files if any output path now holds data, and otherwise none.

    Pictures and lists of names are data. An output may replace any other file in the folder.
    """
    is_list = any(path.name.lower() in _NAME_LISTS or listed_part(path) for path in outputs)
    return list(walk(folder)) if is_list or any(picture_sizes(outputs)) else []


def _class_part(folders: ClassFolders, reporter: Reporter) -> ClassPart:
    """Lists the pictures of each class, without any masks that lie beside them."""
    labels = {file: composed(path.name) for path in folders.classes for file in walk(path)}
    pairing = find_pairs(folders.path, labels, strict=True)
    pairs = [] if pairing is None else pairing.pairs
    for pair in pairs:
        cause = f"{folders.path}: it holds pictures and their masks, such as {pair.mask}"
        same = labels[pair.picture] == labels[pair.mask]
        require(same, f"{cause}, but the model gives one class to a whole picture")
    masks = [pair.mask for pair in pairs] + ([] if pairing is None else pairing.lone_masks)
    report_skipped(folders.path, "a mask, which a classifier does not use", masks, reporter)
    for path in masks:
        del labels[path]
    return ClassPart(folders, labels)


def _first_edition_part(folders: ClassFolders) -> ClassPart:
    """Lists the pictures in the order and with the names that the file system spells."""
    labels = {file: path.name for path in folders.classes for file in walk(path)}
    return ClassPart(folders, dict(sorted(labels.items())))


def _mask_parts(
    folder: Path, files: list[Path], pairing: Pairing, reporter: Reporter
) -> tuple[MaskPart | None, MaskPart | None]:
    if not pairing.pairs:
        lone = some(
            [str(each[0]) for each in (pairing.lone_pictures, pairing.lone_masks) if each], 2
        )
        rule = "a mask must have its picture's name, perhaps with a word such as _mask"
        raise InputError(f"{folder}: {rule}, but none has: {lone}")
    report_skipped(folder, "it has no mask", pairing.lone_pictures, reporter)
    report_skipped(folder, "a mask that has no picture", pairing.lone_masks, reporter)
    others = [path for path in files if not named_like_a_picture(path)]
    pairs = with_listed_parts(folder, others, pairing.pairs)
    unlisted = {pair.picture for pair in pairing.pairs} - {pair.picture for pair in pairs}
    report_skipped(folder, "no list of a part names it", sorted(unlisted), reporter)
    name_list = next((path for path in others if path.name.lower() in _NAME_LISTS), None)
    masks = {
        part: {pair.picture: pair.mask for pair in pairs if pair.part is part}
        for part in (None, *Part)
    }
    if masks[Part.TRAINING]:
        report_skipped(folder, "outside the folders of the parts", list(masks[None]), reporter)
    chosen = masks[Part.TRAINING] or masks[None], masks[HELD_OUT[0]] or masks[HELD_OUT[1]]
    main, held_out = (MaskPart(folder, each, name_list) if each else None for each in chosen)
    return main, held_out
