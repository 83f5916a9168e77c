"""Reads data for one model, from .npz files or folders, in the form that its inputs take."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ortgrad.graphs.training.parallel.group import ALONE, Group
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.shapes import Shape
from ortgrad.tools.data.folders.decoding import typical_size
from ortgrad.tools.data.folders.layout import FolderPart, folder_parts
from ortgrad.tools.data.folders.listing import walk
from ortgrad.tools.data.folders.loading import Loader, Picture
from ortgrad.tools.data.labels import class_names
from ortgrad.tools.data.masks import MaskFormat
from ortgrad.tools.data.npz.keys import read_npz, read_npz_inputs
from ortgrad.tools.data.pictures import (
    FULL_RANGE,
    PictureFormat,
    PictureInput,
    Size,
    channel_axis,
    picture_input,
)
from ortgrad.tools.data.record import Preprocessing, Record
from ortgrad.tools.data.rows import Rows
from ortgrad.tools.data.scale import require_same_scale, white_of
from ortgrad.tools.data.source import Choices, Reporter, Source

_Part = Source | FolderPart


@dataclasses.dataclass
class Reader:
    """Reads data in the form that the model's inputs take.

    `output_shape` is that of the output that is trained or scored, and `recorded` is what an
    earlier training left in the model. The first data that is read decides `form`, which stays None
    unless the model takes pictures, and `masks`, which stays None unless the data has masks.
    """

    inputs: Sequence[TensorInfo]
    output_shape: Shape | None
    recorded: Record
    choices: Choices
    threads: int | None
    reporter: Reporter
    group: Group = ALONE
    form: PictureFormat | None = None
    masks: MaskFormat | None = None

    def read(self, data: Path, val: Path | None) -> tuple[Source, Source | None]:
        """Returns the training data, and the validation data if there is any."""
        if self._picture_input is None:
            unused = not (self.choices.image_size or self.choices.normalize)
            require(unused, f"--image-size and --normalize are for pictures, but {self._takes()}")
        main, held_out = self._parts(data, (), for_training=True)
        if main is None:
            raise InputError(f"{data}: it has only held-out data, which is never trained on")
        if val is not None and not isinstance(main, Source) and not self.choices.first_edition:
            _require_apart(data, main.files, val)
        training = self._load(main)
        self._decide_white(training)
        if val is not None:
            whole, part = self._parts(val, class_names(training) or (), for_training=False)
            held_out = part or whole
        if held_out is None:
            return training, None
        validation = self._load(held_out)
        if not self.choices.first_edition:
            with blame(validation.title):
                require_same_scale(training, validation, self.form)
        return training, validation

    def read_held_out(self, data: Path) -> Source:
        """Returns the data to score a trained model on: the held-out part, or else all of it."""
        self.masks = self.recorded.masks
        whole, part = self._parts(data, self.recorded.classes or (), for_training=False)
        chosen = part or whole
        assert chosen is not None
        return self._load_for_use(chosen)

    def read_inputs(self, data: Path) -> Source:
        """Returns the examples of an array file to predict for. Their targets mean nothing."""
        return self._load_for_use(read_npz_inputs(data, [info.name for info in self.inputs]))

    @contextlib.contextmanager
    def read_pictures(self, paths: Sequence[Path]) -> Iterator[Iterator[Picture]]:
        """Yields an iterator of the pictures in files and folders, which are decoded ahead.

        Their pixels are float32, so any of them can be stacked and given to `form.batch`.
        """
        wanted = self._files_input(paths[0])
        files = [file for path in paths for file in walk(path)]
        form = self._decide_form(wanted, lambda: typical_size(files))
        self.masks = self.recorded.masks

        def converted(picture: Picture) -> Picture:
            with blame(str(picture.path)):
                return dataclasses.replace(picture, pixels=form.values(picture.pixels))

        with self._loader(form).decoded(None, files) as pictures:
            yield map(converted, pictures)

    def record(self, names: list[str] | None) -> Record:
        """Returns what a model that is trained on the data must record."""
        return Record(names, None if self.form is None else Preprocessing.of(self.form), self.masks)

    @functools.cached_property
    def _picture_input(self) -> PictureInput | None:
        wanted = picture_input(self.inputs)
        return None if wanted and wanted.takes_bytes and self.choices.first_edition else wanted

    def _parts(
        self, path: Path, known: Sequence[str], *, for_training: bool
    ) -> tuple[_Part | None, _Part | None]:
        """Splits a file or folder into its training part and its held-out part."""
        old = self.choices.first_edition
        if not path.is_dir():
            names = [info.name for info in self.inputs]
            return read_npz(
                path,
                names,
                for_training=for_training,
                first_edition=old,
                copies=len(self.group.machine),
            )
        self._files_input(path)
        shape = self.output_shape
        labels_pixels = shape is None or sum(side != 1 for side in shape[1:]) > 1
        return folder_parts(path, labels_pixels, known, old, self.reporter)

    def _load(self, part: _Part) -> Source:
        wanted = self._picture_input
        if not isinstance(part, Source):
            assert wanted is not None
            form = self._decide_form(wanted, lambda: part.typical_size(self.choices.first_edition))
            source = part.load(self._loader(form), wanted.name, self.masks)
            self.masks = self.masks or source.masks
            return source
        if wanted is None:
            return part
        with blame(str(part.path)):
            pictures = _as_pictures(part.inputs[wanted.name], wanted)
        self._decide_form(wanted, lambda: (pictures.shape[1], pictures.shape[2]))
        return dataclasses.replace(part, inputs={wanted.name: pictures})

    def _load_for_use(self, part: _Part) -> Source:
        """Loads data for a trained model, which cannot adapt to another scale."""
        source = self._load(part)
        mismatch = self._scale_mismatch(source, self._span(source))
        require(not mismatch, f"{mismatch}; put them on that scale")
        return source

    def _decide_form(self, wanted: PictureInput, own_size: Callable[[], Size]) -> PictureFormat:
        """Returns the format of the pictures.

        The flags come first, then what the model fixes, then what it records, and then the data.
        """
        if self.form is not None:
            return self.form
        recorded, normalize = self.recorded.pictures, self.choices.normalize
        sides = self.choices.image_size or wanted.size
        fixed = all(isinstance(side, int) for side in sides)
        own = sides if fixed else recorded.size if recorded else own_size()
        height, width = (a if isinstance(a, int) else b for a, b in zip(sides, own, strict=True))
        assert isinstance(height, int) and isinstance(width, int)
        white: int | None = 1
        if recorded is not None and normalize in (None, recorded.normalize):
            normalize, white = recorded.normalize, recorded.white
        self.form = PictureFormat(
            wanted.channels,
            (height, width),
            wanted.channels_last,
            normalize,
            white,
            wanted.takes_bytes,
        )
        return self.form

    def _decide_white(self, training: Source) -> None:
        """Takes the scale from training pictures that hold the model's own values."""
        span = self._span(training)
        if self.form is None or span is None or self.choices.first_edition:
            return
        white = white_of(*span)
        if self.form.takes_bytes:
            fits = span[0] >= 0 and span[1] <= 255
            has = f"its values run from {span[0]:.3g} to {span[1]:.3g}"
            require(fits, f"{training.title}: {has}, but the model takes uint8")
            is_fraction = white == 1 and next(iter(training.inputs.values())).dtype.kind == "f"
            white = 1 if is_fraction else 255
        elif mismatch := self._scale_mismatch(training, span):
            self.reporter.warn(f"{mismatch}; it now learns the new scale, and records that")
        self.form = dataclasses.replace(self.form, white=white)

    def _scale_mismatch(self, source: Source, span: tuple[float, float] | None) -> str:
        """Says so if pictures run to 255 and the model's ran to 1, or the reverse."""
        recorded = self.recorded.pictures
        if span is None or recorded is None or {white_of(*span), recorded.white} != {1, 255}:
            return ""
        has = f"its values run from {span[0]:.3g} to {span[1]:.3g}"
        return f"{source.title}: {has}, but the model records pictures from 0 to {recorded.white}"

    def _span(self, source: Source) -> tuple[float, float] | None:
        """Returns the span of pictures that are taken as they are, and None for other data."""
        pictures = next(iter(source.inputs.values()))
        return None if self.form is None or pictures.dtype in FULL_RANGE else pictures.span()

    def _files_input(self, path: Path) -> PictureInput:
        """Returns the model's input, or refuses one that no picture's file can fill."""
        wanted = self._picture_input
        if wanted is None or wanted.channels > 4:
            gives = "pictures of up to four channels"
            raise InputError(f"{path}: files and folders give {gives}, but {self._takes()}")
        return wanted

    def _loader(self, form: PictureFormat) -> Loader:
        return Loader(form, self.choices, self.threads, self.reporter, self.group)

    def _takes(self) -> str:
        shapes = [f"{info.name!r}, {info.dtype} {list(info.shape or ())}" for info in self.inputs]
        return f"the model takes {'; '.join(shapes)}"


def _require_apart(data: Path, training_files: Sequence[Path], val: Path) -> None:
    """Refuses a folder of validation data whose pictures would also be trained on."""
    if val.is_dir() and data.resolve() in val.resolve().parents:
        place = data / val.resolve().relative_to(data.resolve())
        apart = not any(place in path.parents for path in training_files)
        require(apart, f"{val}: it lies inside the training data; move it out of {data}")


def _as_pictures(rows: Rows, wanted: PictureInput) -> Rows:
    """Returns an array of pictures as [N, H, W, C]."""
    if rows.ndim == 3:
        has = f"the pictures have shape {list(rows.shape)}"
        require(wanted.channels in (1, 3), f"the model takes {wanted.channels} channels, but {has}")
        return rows.map(lambda pictures: pictures[..., None])
    shapes = "[N, H, W], [N, H, W, C] or [N, C, H, W]"
    require(rows.ndim == 4, f"pictures must have shape {shapes}, not {list(rows.shape)}")
    axis = channel_axis(rows.shape, wanted.channels, wanted.channels_last)
    return rows.map(lambda pictures: np.moveaxis(pictures, axis, 3))
