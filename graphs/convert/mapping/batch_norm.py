"""BatchNormalization becomes BatchNormMixed."""

from ortgrad.graphs.convert.mapping.rule import Replacement, Source
from ortgrad.graphs.ir.editing import is_used
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED, RANKS
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.shapes import shape_of

_FIRST_OPSET_WITH_TRAINING_MODE = 14


def map_batch_norm(op: Builder, source: Source) -> Replacement:
    node, shape = source.node, shape_of(source.input(0))
    if shape is not None:
        decline_if(len(shape) not in RANKS, f"its input has rank {len(shape)}")
    attributes = source.pick("epsilon", "momentum", "training_mode")
    if source.opset < _FIRST_OPSET_WITH_TRAINING_MODE:
        used = any(map(is_used, node.outputs[4:]))
        decline_if(used, "its saved_var is used, and runtimes disagree on what that holds")
        attributes["training_mode"] = int(any(value.name for value in node.outputs[1:]))
    return Replacement(BATCH_NORM_MIXED, node.inputs, attributes)
