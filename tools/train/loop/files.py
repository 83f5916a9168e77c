"""Writes everything that a run leaves on disk: its checkpoint, log, model and page."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ortgrad.graphs.files.writing import keep_copy, real_path, staged, write_text, writing
from ortgrad.graphs.training.trainer import Trainer
from ortgrad.tools.train.display import Display

_EXPORT = "model.onnx"


@dataclasses.dataclass
class RunFiles:
    output: Path
    checkpoint: Path
    log: Path | None
    html: Path | None
    replaces_a_run: bool  # Whether the checkpoint still holds another run, which has finished.
    display: Display

    def save(self, trainer: Trainer) -> None:
        if self.replaces_a_run:
            others = [path for path in (self.output, self.log, self.html) if path]
            kept, self.replaces_a_run = keep_copy(self.checkpoint, avoid=others), False
            self.display.note(f"{self.checkpoint} held a finished run. It is kept as {kept}.")
        trainer.save(self.checkpoint)

    def begin_log(self, text: bytes) -> None:
        if self.log is not None:
            with staged(self.log) as draft:
                draft.write_bytes(text)

    def extend_log(self, line: bytes) -> None:
        if self.log is not None:
            with writing(self.log), self.log.open("ab") as file:
                file.write(line)

    def write_page(self, text: str) -> None:
        assert self.html is not None
        write_text(self.html, text)

    def exported(self, trainer: Trainer) -> dict[str, bytes]:
        """Returns the files of the trainer's model by name. A very large model has two."""
        with self._scratch() as folder:
            trainer.export(folder / _EXPORT)
            return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}

    @contextlib.contextmanager
    def unpacked(self, files: Mapping[str, bytes]) -> Iterator[Path]:
        """Yields the path of a temporary copy of a model that `exported` returned."""
        with self._scratch() as folder:
            for name in (_EXPORT, f"{_EXPORT}.data"):
                if name in files:
                    (folder / name).write_bytes(files[name])
            yield folder / _EXPORT

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Yields a folder beside the output, where there must be room for a model anyway."""
        place = real_path(self.output).parent
        with writing(self.output), tempfile.TemporaryDirectory("", ".ortgrad-", place) as folder:
            yield Path(folder)


class NoFiles(RunFiles):
    """Stands in for the files in each process but the first, which alone writes them."""

    def save(self, trainer: Trainer) -> None:
        pass

    def begin_log(self, text: bytes) -> None:
        pass

    def extend_log(self, line: bytes) -> None:
        pass

    def exported(self, trainer: Trainer) -> dict[str, bytes]:
        return {}
