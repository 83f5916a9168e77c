"""Keeps the outputs of the commands that read a data set from replacing what they must not."""

import os
from collections.abc import Sequence
from pathlib import Path

from ortgrad.opset.core.errors import require

_Role = tuple[str, Path | None]


def check_files(written: Sequence[_Role], model: Path, read: Sequence[_Role]) -> None:
    """Refuses an output that would overwrite the model, an input, a folder's data or a run."""
    from ortgrad.graphs.files.models import model_files
    from ortgrad.graphs.files.writing import check_outputs
    from ortgrad.graphs.training.run.checkpoint import is_checkpoint
    from ortgrad.tools.data.folders.layout import pictures_at_risk

    check_outputs(written, [*model_files("MODEL", model), *read])
    outputs = [path for _, path in written if path is not None]
    for flag, path in read:
        if path is not None and os.path.isdir(path):  # noqa: PTH112 (never raises)
            pictures = pictures_at_risk(path, outputs)
            check_outputs(written, [(f"a picture of {flag}", each) for each in pictures])
    for flag, path in written:
        if path is not None and flag != "--checkpoint":
            require(not is_checkpoint(path), f"{path}: {flag} would overwrite a checkpoint")
