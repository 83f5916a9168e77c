"""The table of references, and the way from a node to its row."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.reference import (
    activations,
    convolution,
    grid_sample,
    indexing,
    movement,
    normalization,
    pooling,
    resize,
)
from ortgrad.graphs.reference.call import Call, Reference
from ortgrad.opset.numerics import Array, is_float, widen
from ortgrad.opset.table import attributes_of

_FAMILIES = (
    activations,
    convolution,
    grid_sample,
    indexing,
    movement,
    normalization,
    pooling,
    resize,
)

REFERENCES: dict[str, Reference] = {
    op_type: reference for family in _FAMILIES for op_type, reference in family.REFERENCES.items()
}


def run_reference(node: ir.Node, opset: int, inputs: Sequence[Array | None]) -> list[Array]:
    """Returns an array for each output of a standard node. It is empty for an omitted one."""
    wide = [widen(each) if each is not None and is_float(each.dtype) else each for each in inputs]
    wanted = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=1)
    attributes = _defaults(node.op_type, opset) | attributes_of(node)
    with np.errstate(all="ignore"):
        results = REFERENCES[node.op_type](Call(opset, attributes, wide, wanted))
    return [np.asarray(results[i]) if i < wanted else np.empty(0) for i in range(len(node.outputs))]


@functools.cache
def _defaults(op_type: str, opset: int) -> dict[str, Any]:
    """ORT runs LayerNormalization in opsets that lack it, with the defaults that it got later."""
    version = opset if onnx.defs.has(op_type, opset) else onnx.defs.onnx_opset_version()
    listed = onnx.defs.get_schema(op_type, version).attributes.items()
    return {
        name: ir.serde.deserialize_attribute(each.default_value).value
        for name, each in listed
        if each.default_value.name
    }
