"""Quantising and dequantising, per tensor, per axis or per block."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.standard.call import Arguments, Call

UINT8 = np.dtype(np.uint8)
# The index of an input that an operator lacks. Like an omitted one, it lies past the last.
ABSENT = sys.maxsize


def is_minifloat(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def code_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    info: Any = ml_dtypes.finfo(dtype) if is_minifloat(dtype) else ml_dtypes.iinfo(dtype)
    return float(info.min), float(info.max)


def aligned(parameter: Array | None, shape: Sequence[int], axis: int, block: int = 0) -> Array:
    """Returns a scale or a zero point so that it broadcasts to `shape`. A missing one is zero."""
    values = widen(np.zeros(()) if parameter is None else parameter)
    if values.size == 1:
        return values.reshape(())
    if block:
        return values.take(np.arange(shape[axis]) // block, axis)
    if values.ndim == 1:
        return values.reshape(-1, *[1] * (len(shape) - 1 - range(len(shape))[axis]))
    return values


@dataclasses.dataclass(frozen=True)
class Grid:
    """Holds the codes of one type around a zero point."""

    dtype: np.dtype[Any]
    zero: Array
    saturates: bool = True

    def nearest(self, steps: Array) -> Array:
        """Returns the code that is nearest to so many steps from the zero point."""
        low, high = code_range(self.dtype)
        if not is_minifloat(self.dtype):
            codes = np.clip(np.rint(np.nan_to_num(steps)) + self.zero, low, high)
            return np.asarray(codes).astype(np.int64).astype(self.dtype)
        codes = steps + self.zero
        return np.asarray(np.clip(codes, low, high) if self.saturates else codes).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Ports:
    """Tells which inputs of a fused operator hold one quantised tensor.

    A scale or zero point with several elements lies along `axis`. A result has no `codes` input.
    """

    codes: int
    scale: int
    zero: int
    axis: int = -1

    def centred(self, call: Arguments[Array]) -> Array:
        codes = call.input(self.codes)
        return widen(codes) - aligned(call.optional(self.zero), codes.shape, self.axis)

    def real(self, call: Arguments[Array]) -> Array:
        centred = self.centred(call)
        return np.asarray(centred * aligned(call.optional(self.scale), centred.shape, self.axis))

    def grid(self, call: Arguments[Array], default: np.dtype[Any]) -> Grid:
        zero = call.optional(self.zero)
        return Grid(default if zero is None else zero.dtype, aligned(zero, (0, 0), -2))


def spread_over_x(call: Arguments[Array], parameter: Array | None) -> Array:
    """Aligns a scale or a zero point of QuantizeLinear or DequantizeLinear, or an error of one."""
    axis, block = call.attributes.get("axis", 1), call.attributes.get("block_size", 0)
    return aligned(parameter, call.x.shape, axis, block)


def output_grid(call: Arguments[Array]) -> Grid:
    zero, wanted = call.optional(2), call.attributes.get("output_dtype")
    dtype = ir.DataType(wanted).numpy() if wanted else UINT8 if zero is None else zero.dtype
    saturates = call.attributes.get("saturate", 1) or not dtype.name.startswith("float8")
    return Grid(dtype, spread_over_x(call, zero), bool(saturates))


def quantize(call: Call) -> list[Array]:
    return [output_grid(call).nearest(call.x / spread_over_x(call, call.input(1)))]


def dequantize(call: Call) -> list[Array]:
    scale, zero = spread_over_x(call, call.input(1)), spread_over_x(call, call.optional(2))
    return [(widen(call.x) - zero) * scale]


def dynamic_range(x: Array) -> tuple[Array, Array]:
    """Returns the scale that fits x and zero into uint8, and the zero point before rounding.

    ONNX's formula divides by zero if x is all zeros. Any scale is right then, and ORT takes 1.
    """
    low, high = widen(x).min(initial=0), widen(x).max(initial=0)
    scale = np.asarray((high - low) / 255 or 1.0)
    return scale, np.asarray(-low / scale)


def quantize_dynamically(call: Call) -> list[Array]:
    scale, offset = dynamic_range(call.x)
    zero = Grid(UINT8, np.zeros(())).nearest(offset)
    return [Grid(UINT8, widen(zero)).nearest(call.x / scale), scale, zero]


def unpack(packed: Array, bits: int) -> Array:
    """Splits each byte of the last axis into codes, from its lowest bits to its highest."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = (packed[..., None] >> shifts) & np.uint8(2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], -1))
