"""Reads the user's model and loss for a new trainer."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import ModelSource, model_files, read_model, tensor_array, to_proto
from ortgrad.graphs.files.writing import Role
from ortgrad.graphs.ir.parameters import trainable
from ortgrad.graphs.ir.subgraphs import lift_initializers
from ortgrad.graphs.quantization.view import without_rounding
from ortgrad.graphs.training.build.losses import LOSSES
from ortgrad.graphs.training.build.quantized import open_head
from ortgrad.graphs.training.build.weightless_model import WeightlessModel
from ortgrad.graphs.training.coverage import unsupported_weights
from ortgrad.graphs.training.head.api import set_head
from ortgrad.graphs.training.head.class_names import Classes
from ortgrad.graphs.training.head.logits import fit_activation
from ortgrad.graphs.training.head.meaning import choose_output, describe_output, float_outputs
from ortgrad.graphs.training.norms.statistics import lift_statistics
from ortgrad.graphs.training.settings import PythonLoss, checked_integer
from ortgrad.opset.core.errors import InputError, TrainingWarning, blame, require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import describe, record_of
from ortgrad.opset.core.traits import Trait

_CALLER = 3  # Counted from `import_model`: whoever made the Trainer.
_EXACT_IN_FLOAT32 = 2**24  # Labels are compared as floats.


@dataclasses.dataclass(frozen=True)
class ImportedModel:
    weightless: WeightlessModel
    tensors: Mapping[str, ir.TensorProtocol]
    output: str
    new_head: list[str]
    files: list[Role]

    def weight(self, name: str) -> Array:
        return tensor_array(self.tensors[name])


def read_loss(loss: ModelSource | PythonLoss) -> tuple[str | bytes | PythonLoss, list[Role]]:
    """Returns a built-in's name, a function or a self-contained model, and the files it read."""
    if callable(loss) or (isinstance(loss, str) and loss in LOSSES):
        return loss, []
    is_word = isinstance(loss, str) and not Path(loss).suffix and not Path(loss).is_file()
    if is_word or loss is None:
        kinds = f"one of {list(LOSSES)}, an ONNX model or a function"
        raise InputError(f"loss must be {kinds}, not {loss!r}")
    with blame("the loss"):
        model = read_model(loss)
        files = model_files("the loss", loss, model)
        return to_proto(model).SerializeToString(), files


def import_model(
    source: ModelSource,
    output: str | None,
    classes: int | Sequence[str] | Classes | None,
    seed: int,
    *,
    loss: str | None,
) -> ImportedModel:
    """`loss` is a built-in's name, or None for the user's own, which may read every output."""
    classes = None if classes is None else _checked_classes(classes)
    model = read_model(source)
    files = model_files("the model", source, model)
    model = load_model(model)
    lift_initializers(model)
    plain = without_rounding(model)
    if not trainable(plain):  # Some exporters write every weight as a Constant node.
        LiftConstantsToInitializersPass(size_limit=1)(model)
    lift_statistics(model)
    random = next(filter(_draws_from_ort, model.graph.all_nodes()), None)
    if random is not None:
        message = f"{describe(random)} draws from ORT's generator, so runs will not repeat"
        warnings.warn(message, TrainingWarning, stacklevel=_CALLER)

    open_head(model, plain, output, loss, replaced=classes is not None)
    chosen = default = choose_output(model, output)
    new_head: list[str] = []
    if classes is not None:
        classifies = loss not in (None, "mse", "l1")
        if "dice" in (loss or "") and classes.width > 1 == describe_output(model, output).width:
            loss = "cross_entropy"  # Dice takes either activation. One unit's gives way to classes.
        chosen, new_head = set_head(
            model, output, classes, seed, classifies=classifies, stacklevel=_CALLER
        )
    name, names = chosen.name or "", [value.name for value in float_outputs(model)]
    if output is None and loss is not None and len(names) > 1 and chosen is default:
        message = f"the loss receives only {name!r} of {names}; choose one with output="
        warnings.warn(message, TrainingWarning, stacklevel=_CALLER)
    fit_activation(model, chosen, loss, _CALLER)
    if left_out := unsupported_weights(plain):
        warnings.warn(f"some weights cannot train: {left_out}", TrainingWarning, stacklevel=_CALLER)
    return ImportedModel(*WeightlessModel.of(model), name, new_head, files)


def _checked_classes(classes: object) -> Classes:
    if isinstance(classes, Classes):
        return Classes(_checked_classes(classes.width).width, classes.names)
    if not isinstance(classes, list | tuple):
        return Classes(checked_integer("classes", classes, 1, _EXACT_IN_FLOAT32))
    named = bool(classes) and all(isinstance(name, str) for name in classes)
    require(named, "classes must be an integer, or a list of names")
    require(len(set(classes)) == len(classes), "classes must not repeat a name")
    return Classes(len(classes), list(classes))


def _draws_from_ort(node: ir.Node) -> bool:
    """The trainer draws a Dropout's mask itself."""
    return Trait.RANDOM in record_of(node).traits and node.op_type != "Dropout"
