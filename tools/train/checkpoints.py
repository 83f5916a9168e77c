"""Which checkpoint belongs to an output, and what a checkpoint says of the run that wrote it."""

import dataclasses
from pathlib import Path
from typing import Any

from ortgrad.graphs.training.checkpoint import open_checkpoint
from ortgrad.opset.errors import require

METADATA_KEY = "ortgrad train"

_MARK = ".run"


@dataclasses.dataclass
class Ledger:
    """What a checkpoint holds beside the trainer. `step` counts skipped steps too."""

    recipe: dict[str, Any]
    model_checksum: int
    data_checksum: int
    length: int
    step: int = 0
    epoch_loss: float = 0.0  # The sum over this epoch's good steps.
    epoch_steps: int = 0
    skips: int = 0
    output_suffix: str | None = None  # Release 0.1.0 stored none.


def read_ledger(path: Path) -> Ledger:
    with open_checkpoint(path) as file:
        metadata: Any = file.fields["metadata"]
        ours = isinstance(metadata, dict) and METADATA_KEY in metadata
        require(ours, "this checkpoint is not from `ortgrad train`; choose another --checkpoint")
        return Ledger(**metadata[METADATA_KEY])


def default_checkpoint(output: Path) -> Path:
    """NAME.onnx has NAME.ckpt, and any other OUTPUT has OUTPUT.run.ckpt.

    No two outputs get one name, because a NAME that itself ends in .run takes the second form.
    """
    if output.suffix == ".onnx" and not output.stem.endswith(_MARK):
        return output.with_suffix(".ckpt")
    return output.parent / f"{output.name}{_MARK}.ckpt"


def checkpoint_to_resume(output: Path) -> Path:
    """The default one, or else the one that release 0.1.0 named by replacing any suffix."""
    own, older = default_checkpoint(output), output.with_suffix(".ckpt")
    if own.exists() or not older.is_file():
        return own
    return older if read_ledger(older).output_suffix in (None, output.suffix) else own
