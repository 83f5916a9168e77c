"""Passes a model's benchmark to its worker processes, through the files of one folder."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np

from ortgrad.tools.bench.settings import Settings

LEARNING_RATE = 1e-4
# The losses of this many steps are compared. The second one depends on the gradient and the update.
STEPS_COMPARED = 2

Arrays = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Job:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def standard(self) -> Path:
        """Returns the path of the model as standard ONNX, for stock ORT."""
        return self.folder / "standard.onnx"

    def first_result(self, side: str) -> Path:
        return self.folder / f"{side.replace('/', '-')}.npy"

    def save(self, settings: Settings, feeds: Arrays, target: np.ndarray | None) -> None:
        self._save("feeds", dataclasses.asdict(settings), feeds)
        if target is not None:
            np.save(self.folder / "target.npy", target)

    def save_plain_graph(self, graph: Mapping[str, Any], constants: Arrays) -> None:
        self._save("graph", graph, constants)

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings(**json.loads((self.folder / "feeds.json").read_text())["fields"])

    def feeds(self) -> Arrays:
        return self._load("feeds")[1]

    def target(self) -> np.ndarray | None:
        path = self.folder / "target.npy"
        return np.load(path) if path.exists() else None

    def plain_graph(self) -> tuple[Mapping[str, Any], Arrays]:
        return self._load("graph")

    def _save(self, stem: str, fields: Mapping[str, Any], arrays: Arrays) -> None:
        """Saves JSON data and arrays.

        The arrays are stored by position, since a model's names need not be valid in a zip file.
        """
        types = {name: array.dtype.name for name, array in arrays.items()}
        (self.folder / f"{stem}.json").write_text(json.dumps({"fields": fields, "types": types}))
        np.savez(self.folder / stem, *arrays.values())

    def _load(self, stem: str) -> tuple[Mapping[str, Any], Arrays]:
        index = json.loads((self.folder / f"{stem}.json").read_text())
        with np.load(self.folder / f"{stem}.npz") as saved:
            pairs = zip(index["types"].items(), saved.values(), strict=True)
            return index["fields"], {name: array.view(dtype) for (name, dtype), array in pairs}
