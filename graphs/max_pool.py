"""MaxPool on Pool's reference. onnx.reference loops over elements, and drops any NaN."""

import onnx_ir as ir

from ortgrad.opset.errors import InputError
from ortgrad.opset.internal.pool import POOL
from ortgrad.opset.numerics import Array
from ortgrad.opset.operator import Attributes
from ortgrad.opset.shapes import Known
from ortgrad.opset.table import attributes_of


def covers(node: ir.Node, x: Array) -> bool:
    try:
        POOL.infer(_shared(attributes_of(node)), [Known(shape=x.shape)])
    except InputError:
        return False
    return len(node.outputs) == 1 and x.dtype.kind == "f"


def max_pool(x: Array, attributes: Attributes) -> Array:
    return POOL.reference(_shared(attributes), [x])[0].astype(x.dtype, copy=False)


def _shared(attributes: Attributes) -> Attributes:
    return {attribute.name: attributes.get(attribute.name) for attribute in POOL.attributes}
