"""Names the checkpoint of an output, and reads the state of the run that a checkpoint holds."""

import dataclasses
from pathlib import Path
from typing import Any

from ortgrad.graphs.training.run.checkpoint import open_checkpoint
from ortgrad.opset.core.errors import require

METADATA_KEY = "ortgrad train"

# These name the checkpoint's attachments: the log, an ONNX loss, and each file of the best model.
LOG, LOSS, BEST = "log", "loss", "best/"

# The run has diverged after this many skipped steps in a row. fp16's loss scale needs at most 40 to
# find its level.
MOST_SKIPS = 50

_MARK = ".run"


@dataclasses.dataclass
class RunState:
    """Holds the state of a run that a checkpoint stores beside the trainer's own.

    `step` counts skipped steps too. A field that an older checkpoint lacks takes its default.
    """

    recipe: dict[str, Any]
    model_checksum: int
    data_checksum: int
    length: int
    step: int = 0
    epoch_loss: float = 0.0  # The sum over this epoch's steps that were not skipped.
    epoch_steps: int = 0
    skips: int = 0
    output_suffix: str | None = None
    validated: int = 0  # The step after which the model was last validated.
    measured: int = 0  # The step after which its running statistics were last measured.
    validation_checksum: int | None = None  # It is held only where the scores decide something.
    best_step: int | None = None
    best_merit: list[float] | None = None
    stale_epochs: int = 0  # The number of epochs since the validation's score last improved.

    @property
    def finished(self) -> bool:
        """Whether the run has reached its length, has lost patience, or has diverged."""
        patience = self.recipe.get("patience")
        tired = patience is not None and self.stale_epochs >= patience
        return self.step >= self.length or tired or self.skips >= MOST_SKIPS


def read_run_state(path: Path) -> RunState:
    with open_checkpoint(path) as file:
        metadata: Any = file.fields["metadata"]
        ours = isinstance(metadata, dict) and METADATA_KEY in metadata
        require(ours, "this checkpoint is not from `ortgrad train`; choose another --checkpoint")
        return RunState(**metadata[METADATA_KEY])


def default_checkpoint(output: Path) -> Path:
    """Returns NAME.ckpt for the output NAME.onnx, and OUTPUT.run.ckpt for any other output.

    No two outputs get one name, because a NAME that itself ends in .run takes the second form.
    """
    if output.suffix == ".onnx" and not output.stem.endswith(_MARK):
        return output.with_suffix(".ckpt")
    return output.parent / f"{output.name}{_MARK}.ckpt"


def checkpoint_to_resume(output: Path) -> Path:
    """Returns the checkpoint that --resume reads if none is named.

    That is the default one if it exists. Otherwise it is the one that release 0.1.0 wrote, which
    was named by replacing the output's suffix, unless that belongs to another output.
    """
    own, older = default_checkpoint(output), output.with_suffix(".ckpt")
    if own.exists() or not older.is_file():
        return own
    return older if read_run_state(older).output_suffix in (None, output.suffix) else own
