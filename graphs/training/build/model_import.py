"""Reads the user's model and loss for a new trainer."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import ModelSource, model_files, read_model, tensor_array, to_proto
from ortgrad.graphs.files.writing import Role
from ortgrad.graphs.training.build.folded_norms import ADVICE, has_folded_batch_norm
from ortgrad.graphs.training.build.head import replace_head
from ortgrad.graphs.training.build.losses import LOSSES
from ortgrad.graphs.training.build.weightless_model import WeightlessModel
from ortgrad.opset.core.errors import InputError, TrainingWarning, blame, require
from ortgrad.opset.core.numerics import DATA_TYPES, Array
from ortgrad.opset.core.table import describe, record_of
from ortgrad.opset.core.traits import Trait

_CALLER = 3  # Counted from `import_model`: whoever made the Trainer.


@dataclasses.dataclass(frozen=True)
class ImportedModel:
    weightless: WeightlessModel
    tensors: Mapping[str, ir.TensorProtocol]
    output: str
    new_head: list[str]
    files: list[Role]

    def weight(self, name: str) -> Array:
        return tensor_array(self.tensors[name])


def read_loss(loss: ModelSource) -> tuple[str | bytes, list[Role]]:
    """A built-in's name, or a model that holds all its data, and the files that were read."""
    if isinstance(loss, str) and loss in LOSSES:
        return loss, []
    is_word = isinstance(loss, str) and not Path(loss).suffix and not Path(loss).is_file()
    if is_word or callable(loss) or loss is None:
        raise InputError(f"loss must be one of {list(LOSSES)} or an ONNX model, not {loss!r}")
    with blame("the loss"):
        model = read_model(loss)
        files = model_files("the loss", loss, model)
        return to_proto(model).SerializeToString(), files


def import_model(
    source: ModelSource, output: str | None, classes: int | None, seed: int, *, quiet_outputs: bool
) -> ImportedModel:
    model = read_model(source)
    files = model_files("the model", source, model)
    model = load_model(model)
    floats = {v.name or "": v for v in model.graph.outputs if v.dtype in (None, *DATA_TYPES)}
    require(bool(floats), "the model has no float32, bf16 or fp16 output")
    chosen = next(iter(floats)) if output is None else output
    known = isinstance(chosen, str) and chosen in floats
    require(known, f"output must be one of {list(floats)}, not {output!r}")
    if output is None and len(floats) > 1 and not quiet_outputs:
        message = f"the loss receives only {chosen!r} of {list(floats)}; choose one with output="
        warnings.warn(message, TrainingWarning, stacklevel=_CALLER)
    if has_folded_batch_norm(model):
        warnings.warn(ADVICE, TrainingWarning, stacklevel=_CALLER)
    random = next(filter(_draws_from_ort, model.graph.all_nodes()), None)
    if random is not None:
        message = f"{describe(random)} draws from ORT's generator, so runs will not repeat"
        warnings.warn(message, TrainingWarning, stacklevel=_CALLER)
    new_head = [] if classes is None else replace_head(model, floats[chosen], classes, seed)
    return ImportedModel(*WeightlessModel.of(model), chosen, new_head, files)


def _draws_from_ort(node: ir.Node) -> bool:
    """The trainer draws a Dropout's mask itself."""
    return Trait.RANDOM in record_of(node).traits and node.op_type != "Dropout"
