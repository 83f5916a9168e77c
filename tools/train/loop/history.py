"""Keeps the log of a run, which has a line of JSON for each step and each epoch."""

import json
from collections.abc import Mapping
from typing import Any

from ortgrad.tools.report.json_report import json_number
from ortgrad.tools.report.scores import documents
from ortgrad.tools.train.scoring.scores import Scores


class History:
    """Holds the text of the log, which each checkpoint stores whole.

    The file of `--log` is only a copy. A resumed run writes it anew from the checkpoint, so it
    neither repeats the steps that a crash undid nor lacks those of a run without the flag.
    """

    def __init__(self, text: bytes = b"") -> None:
        self._text = bytearray(text)

    def text(self) -> bytes:
        return bytes(self._text)

    def entries(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._text.splitlines()]

    def losses(self) -> list[float]:
        """Returns the loss of each step that had any label to learn from."""
        steps = (entry for entry in self.entries() if entry["event"] == "step")
        return [float(entry["loss"]) for entry in steps if entry["loss"] is not None]

    def add_step(
        self, step: int, epoch: int, loss: float | None, lr: float, gradient_norm: float | None
    ) -> bytes:
        """Records a step, and returns its line."""
        fields = {"loss": json_number(loss), "lr": lr, "gradient_norm": json_number(gradient_norm)}
        return self._add({"event": "step", "step": step, "epoch": epoch, **fields})

    def add_epoch(self, step: int, epoch: int, loss: float, scores: Scores | None) -> bytes:
        """Records the end of an epoch with its validation, and returns its line."""
        validation = None if scores is None else documents.figures(scores)
        if scores is not None and validation is not None and scores.masks:
            validation["classes"] = [documents.class_fields(scores, c) for c in scores.classes]
        fields = {"loss": json_number(loss), "validation": validation}
        return self._add({"event": "epoch", "step": step, "epoch": epoch, **fields})

    def _add(self, entry: Mapping[str, object]) -> bytes:
        line = f"{documents.line(entry)}\n".encode()
        self._text += line
        return line
