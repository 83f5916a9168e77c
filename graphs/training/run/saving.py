"""Decides what of a trainer goes into a checkpoint, and makes an engine from that again."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.weightless_model import WeightlessModel
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.run.checkpoint import Checkpoint, write_checkpoint
from ortgrad.graphs.training.run.engine import Engine
from ortgrad.graphs.training.run.progress import Progress
from ortgrad.graphs.training.settings import PythonLoss, Settings
from ortgrad.opset.core.errors import InputError

_ATTACHED = "attached/"


class Belongings(NamedTuple):
    """What a checkpoint holds for the caller, beside the engine."""

    lr: float
    metadata: Any
    attachments: dict[str, bytes]


def save(path: Path, engine: Engine, belongings: Belongings) -> None:
    try:
        json.dumps(belongings.metadata)
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be JSON: {error}") from error
    state, settings = engine.state, engine.settings
    weightless = state.held.weightless
    graphs = {"model": weightless.graph}
    if weightless.quantized is not None:
        graphs["quantized"] = weightless.quantized
    if isinstance(settings.loss, bytes):
        graphs["loss"] = settings.loss
    graphs |= {_ATTACHED + name: data for name, data in belongings.attachments.items()}
    fields = {
        "settings": settings.to_json(),
        "parameters": weightless.parameters,
        "statistics": weightless.statistics,
        "progress": dataclasses.asdict(state.progress) | {"side": 0},
        "lr": belongings.lr,
        "metadata": belongings.metadata,
    }
    write_checkpoint(path, fields, graphs, state.to_save())


def resume(
    file: Checkpoint, placement: Placement, group: Group, loss: PythonLoss | None
) -> tuple[Engine, Belongings]:
    fields, graphs = file.fields, file.graphs
    weightless = WeightlessModel(
        graphs["model"], fields["parameters"], fields["statistics"], graphs.get("quantized")
    )
    settings = Settings.from_json(fields["settings"], graphs.get("loss"), loss)
    progress = Progress.from_json(fields["progress"])
    engine = Engine(HeldModel(weightless, settings, file.array), placement, group, progress)
    attached = {k[len(_ATTACHED) :]: data for k, data in graphs.items() if k.startswith(_ATTACHED)}
    return engine, Belongings(fields["lr"], fields["metadata"], attached)
