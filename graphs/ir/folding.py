"""Constant folding: computes a standard node as the model loads, with the fold in its record."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.shapes import ValueInfo, element_count, is_short
from ortgrad.opset.core.sizes import Size
from ortgrad.opset.core.table import attributes_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.folds import Elementwise
from ortgrad.opset.standard.shape_rules import MALFORMED
from ortgrad.opset.standard.table import STANDARD

# The types that hold the size of an axis without rounding it.
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def can_fold(op_type: str) -> bool:
    return op_type in STANDARD and STANDARD[op_type].fold is not None


def fold(op_type: str, attributes: Attributes, inputs: Sequence[Array | None]) -> Array | None:
    """Returns None for anything doubtful: ORT then computes the node, or says what is wrong."""
    function = STANDARD[op_type].fold if op_type in STANDARD else None
    try:
        with np.errstate(all="ignore"):
            return None if function is None else np.asarray(function(attributes, *inputs))
    except MALFORMED:
        return None


def fold_value(value: ir.Value, depth: int = 4) -> Array | None:
    """Returns a value's contents if constants give it within `depth` nodes, without an analysis."""
    node = value.producer()
    if node is None or node.op_type == "Constant":
        tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor_array(tensor)
    if depth == 0 or node.domain != "" or not can_fold(node.op_type):
        return None
    inputs = {each: fold_value(each, depth - 1) for each in node.inputs if each is not None}
    if any(array is None for array in inputs.values()):
        return None
    arrays = [None if each is None else inputs[each] for each in node.inputs]
    return fold(node.op_type, attributes_of(node), arrays)


def fold_elements(
    op_type: str, attributes: Attributes, inputs: Sequence[ValueInfo | None], output: ValueInfo
) -> tuple[Any, ...] | None:
    """Returns the elements of a node's short output. They may be dynamic sizes, as may the inputs'.

    An element that cannot be told is None.
    """
    record, dtype = STANDARD[op_type], output.dtype
    if dtype is None or not any(inputs):
        return None
    if Trait.CASTS in record.traits and inputs[0] is not None:
        attributes, inputs = {"to": dtype}, inputs[:1]
    if dtype == ir.DataType.INT64 and Trait.MOVES_DATA in record.traits:
        inputs = [each and _with_elements(each) for each in inputs]
    arrays = [each.as_array() if each else None for each in inputs]
    given = [array for array in arrays if array is not None]
    if len(given) < sum(each is not None for each in inputs):
        return None
    if all(array.dtype != object for array in given):
        result = fold(op_type, attributes, arrays)
        result = result if result is not None and result.dtype == dtype.numpy() else None
    elif Trait.CASTS in record.traits or isinstance(record.fold, Elementwise):
        result = _each_element(op_type, attributes, [each for each in inputs if each], given, dtype)
    else:
        result = fold(op_type, attributes, arrays)
    fits = result is not None and result.shape == output.shape
    return tuple(result.ravel().tolist()) if result is not None and fits else None


def _with_elements(known: ValueInfo) -> ValueInfo:
    """A list of sizes stays useful even if some of them are only known in a run."""
    if known.values is not None or not is_short(known.shape):
        return known
    return ValueInfo(
        known.dtype, known.shape, (None,) * cast(int, element_count(known.shape or ()))
    )


def _each_element(
    op_type: str,
    attributes: Attributes,
    inputs: Sequence[ValueInfo],
    arrays: Sequence[Array],
    dtype: ir.DataType,
) -> Array | None:
    function = STANDARD[op_type].fold
    types = [(each.dtype or dtype).numpy() for each in inputs]

    def element(*operands: Any) -> Any:
        if None in operands:
            return None
        if not any(isinstance(each, Size) for each in operands):
            result = fold(op_type, attributes, list(map(np.array, operands, types)))
            return None if result is None else result.item()
        if not isinstance(function, Elementwise):  # It is a cast.
            return operands[0] if dtype in _SIZE_TYPES else None
        if any(isinstance(n, float) and not (math.isfinite(n) and n == int(n)) for n in operands):
            return None
        on_floats = function.on_float_sizes if dtype.is_floating_point() else None
        whole = [each if isinstance(each, Size) else int(each) for each in operands]
        return (on_floats or function.on_sizes)(*whole)

    try:
        return np.asarray(np.frompyfunc(element, len(arrays), 1)(*arrays), object)
    except MALFORMED:
        return None
