"""Reads the training and validation data for one model, from .npz files or folders of pictures."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.folders import folder_parts, read_folder, typical_size
from ortgrad.tools.train.model import picture_input
from ortgrad.tools.train.pictures import PictureFormat, as_pictures
from ortgrad.tools.train.recipe import Recipe
from ortgrad.tools.train.sources import Source, read_npz


@dataclasses.dataclass
class Reader:
    """Reads data in the form that the model's inputs take.

    `form` is None unless the model takes pictures. The first data that is read decides it.
    """

    inputs: Sequence[TensorInfo]
    recipe: Recipe
    threads: int | None
    display: Display
    form: PictureFormat | None = None

    def read(self, data: Path, val: Path | None) -> tuple[Source, Source | None]:
        if picture_input(self.inputs) is None:
            unused = not (self.recipe.image_size or self.recipe.normalize)
            require(unused, f"--image-size and --normalize are for pictures, but {self._takes()}")
        main, held_out = self._parts(data)
        training = self._load(main)
        if val is not None:
            whole, part = self._parts(val)
            held_out = part or whole
        return training, None if held_out is None else self._load(held_out)

    def _parts(self, path: Path) -> tuple[Source | Path, Source | Path | None]:
        """Splits a file or folder into its training part, and its held-out part if it has one."""
        if path.is_dir():
            return folder_parts(path)
        return read_npz(path, [info.name for info in self.inputs])

    def _load(self, part: Source | Path) -> Source:
        wanted = picture_input(self.inputs)
        if wanted is None:
            if isinstance(part, Path):
                raise InputError(f"{part}: a folder holds pictures, but {self._takes()}")
            return part
        if isinstance(part, Path):
            usual = wanted.channels in (1, 3)
            require(usual, f"{part}: a folder gives grey or RGB pictures, but {self._takes()}")
            self.form = self.form or wanted.format(self.recipe, lambda: typical_size(part))
            return read_folder(part, wanted.name, self.form, self.threads, self.display)
        with blame(str(part.path)):
            pictures = as_pictures(part.inputs[wanted.name], wanted.channels, wanted.channels_last)
        self.form = self.form or wanted.format(self.recipe, lambda: pictures.shape[1:3])
        return dataclasses.replace(part, inputs={wanted.name: pictures})

    def _takes(self) -> str:
        shapes = [f"{info.name!r}, {info.dtype} {list(info.shape or ())}" for info in self.inputs]
        return f"the model takes {'; '.join(shapes)}"
