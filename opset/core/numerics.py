"""The float types, and how much rounding in them can cost."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]

FLOAT32 = ir.DataType.FLOAT
NARROW_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
DATA_TYPES = (FLOAT32, *NARROW_TYPES)
PRECISIONS = dict(zip(("fp32", "bf16", "fp16"), DATA_TYPES, strict=True))

UNIT_ROUNDOFF = 2.0**-24
TF32_ROUNDOFF = 2.0**-11
# CuPy compiles float32 arithmetic to flush anything smaller than this to zero.
FLUSHED = 2.0**-126

# Independent roundings exceed 8·√n·u with a probability under 2·exp(-32), or 3e-14.
DEVIATIONS = 8


def sum_roundoff(terms: int) -> float:
    """Bounds the error of a float32 sum of products in any order, relative to their total size.

    It takes the roundings to be independent. `sums.py` also allows for terms that repeat.
    """
    return min(terms, DEVIATIONS * math.sqrt(terms)) * UNIT_ROUNDOFF


def rounding_error(size: Array, dtype: np.dtype[Any]) -> Array:
    """Returns half a unit in the last place of `dtype`, for numbers of this size."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(size)
    half_unit = np.where(size == 0, 0, np.ldexp(float(info.eps) / 4, exponent))
    return np.maximum(half_unit, max(float(info.smallest_subnormal) / 2, FLUSHED))


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether arithmetic is done in this type. Floats of 8 bits or fewer only store results."""
    return (dtype.kind == "f" and dtype.itemsize > 1) or dtype == ml_dtypes.bfloat16


def is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether this is one of the types that NumPy itself lacks, such as bf16, float8 and int4."""
    return dtype.type.__module__ == ml_dtypes.__name__


def is_number(dtype: np.dtype[Any]) -> bool:
    """Whether this is a type of real numbers, integers or booleans."""
    return dtype.kind in "biuf" or is_foreign(dtype)


def widen(array: Array) -> Array:
    return np.asarray(array, np.float64)


def type_name(dtype: ir.DataType) -> str:
    return str(dtype.numpy().name)
