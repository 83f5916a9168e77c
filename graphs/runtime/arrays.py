"""Carries arrays in and out of ORT, whose own `run` does not support bf16."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnxruntime import OrtValue

from ortgrad.opset.core.numerics import Array


def is_cupy(value: object) -> bool:
    """Tests for a CuPy array without importing CuPy: whoever holds one has already done that."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def native_array(array: Array) -> Array:
    """Returns the array contiguous, aligned and in native byte order.

    ORT reads raw memory, and would ignore all three.
    """
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def to_feed(value: Any, *, as_ort_value: bool) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = native_array(np.asarray(value))
    if array.dtype == ml_dtypes.bfloat16:
        bits = array.view(np.uint16)
        return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    return OrtValue.ortvalue_from_numpy(array) if as_ort_value else array


def from_ort_value(value: OrtValue, *, borrowed: bool = False) -> Array:
    """Returns an OrtValue as a NumPy array. A `borrowed` value is copied.

    That is for an output that is also an input, where ORT hands back the input's own memory.
    """
    if borrowed:
        return from_ort_value(value).copy()
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return np.asarray(value.numpy())
    if 0 in value.shape():
        return np.empty(value.shape(), ml_dtypes.bfloat16)
    array: Array = np.asarray(_Bits(value)).view(ml_dtypes.bfloat16)
    return array


class _Bits:
    """Lends an OrtValue's memory to NumPy, and keeps the OrtValue alive as long as the array."""

    def __init__(self, value: OrtValue) -> None:
        self._owner = value
        self.__array_interface__ = {
            "version": 3,
            "typestr": "<u2",
            "shape": tuple(value.shape()),
            "data": (value.data_ptr(), False),
        }
