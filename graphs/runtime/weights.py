"""Hands a model's weights to ORT with as few copies alive at once as possible.

Inside a serialized model they would exist five times over while the session loads, and ORT's
Python session would keep the serialized bytes for as long as it lives.
"""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.files.models import load_external_data, tensor_array
from ortgrad.graphs.ir.editing import is_constant
from ortgrad.graphs.runtime.arrays import to_feed
from ortgrad.opset.core.numerics import DATA_TYPES

_SMALLEST_LENT = 2**14  # Bytes. ORT's shape inference reads only far smaller tensors.
_WORTH_COLLECTING = 2**23  # Bytes. A collection takes tens of milliseconds.


@contextlib.contextmanager
def lent_weights(model: ir.Model, options: onnxruntime.SessionOptions) -> Iterator[bytes]:
    """Yields the serialized model without its large weights, which go into the options.

    ORT copies them as it makes a session, and then they are freed. So the model is used up, and the
    options serve for one session only.
    """
    load_external_data(model)
    lent = {
        name: weight
        for name, value in model.graph.initializers.items()
        if (weight := _take(value)) is not None
    }
    size = sum(each.tensor_size_in_bytes() for each in lent.values())
    options.add_external_initializers(list(lent), list(lent.values()))
    _release_memory(size)
    yield ir.serde.serialize_model(model).SerializeToString()
    lent.clear()
    _release_memory(size)


def _take(value: ir.Value) -> onnxruntime.OrtValue | None:
    """Returns a large weight, and leaves a reference to external data in its place."""
    tensor, name = value.const_value, value.name or ""
    if tensor is None or tensor.dtype == ir.DataType.STRING:
        return None
    array = tensor_array(tensor)
    if not is_constant(value) or tensor.dtype not in DATA_TYPES or tensor.nbytes < _SMALLEST_LENT:
        # One tensor that still lay in the file's proto would keep all of that alive.
        value.const_value = ir.Tensor(array, tensor.dtype, name=name)
        return None
    shape = ir.Shape(array.shape)
    value.const_value = ir.ExternalTensor("lent", 0, None, tensor.dtype, shape=shape, name=name)
    return to_feed(array, as_ort_value=True)


def _release_memory(size: int) -> None:
    """Frees the graphs that the passes left behind, and has glibc return their pages."""
    if size >= _WORTH_COLLECTING:
        gc.collect()
        with contextlib.suppress(AttributeError):  # Other C libraries lack this function.
            ctypes.CDLL(None).malloc_trim(0)
