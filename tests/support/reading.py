"""Writes pictures, and reads data as a model of a given shape would have it read."""

import contextlib
from pathlib import Path

import numpy as np
from PIL import Image

from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.tools.data.reader import Reader
from ortgrad.tools.data.record import Record
from ortgrad.tools.data.source import Choices

CLASSIFIER, SEGMENTER = ("n", 2), ("n", 2, "h", "w")


class Notes(list):
    """Collects the lines that the user would be told."""

    note = warn = list.append

    def task(self, *_):
        return contextlib.nullcontext(lambda _: None)


def save(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(name, **options)


def reader(shape=("n", 3, "h", "w"), output=CLASSIFIER, record=None, dtype="f4", **choices):
    inputs = [TensorInfo("x", np.dtype(dtype), shape)]
    return Reader(inputs, output, record or Record(), Choices(**choices), 1, Notes())


def read_data(path, *arguments, val=None, **options):
    """Returns the reader, the training data and the held-out data."""
    made = reader(*arguments, **options)
    return made, *made.read(Path(path), val and Path(val))
