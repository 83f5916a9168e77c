"""ORT's operators that take float data, and weights of a few bits with a scale for each block."""

import dataclasses

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.standard.call import Arguments, Call
from ortgrad.opset.standard.reference.quantized.linear import UINT8, aligned, unpack

# What the 16 codes of MatMulBnb4 stand for, by its `quant_type`: FP4, and NormalFloat.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_BNB4_VALUES = (
    np.concatenate([_FP4, -_FP4]),
    np.array(
        [
            *(-1, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302),
            *(-0.0910500363, 0, 0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417),
            *(0.4407098293, 0.5626170039, 0.7229568362, 1),
        ]
    ),
)


@dataclasses.dataclass(frozen=True)
class Weights:
    """Holds unpacked codes, with a zero point and a scale that broadcast to them."""

    codes: Array
    zero: Array
    scale: Array

    def real(self) -> Array:
        return np.asarray((widen(self.codes) - self.zero) * self.scale)

    def sizes(self) -> Array:
        """Returns the size of the terms that a kernel may compute each weight from."""
        return np.asarray((np.abs(widen(self.codes)) + np.abs(self.zero)) * np.abs(self.scale))


def n_bit_codes(call: Arguments[Array]) -> tuple[Array, Array]:
    """Returns MatMulNBits' codes in the shape [N, K], and its zero points as [N, blocks]."""
    rows, depth, block = (call.attributes[name] for name in ("N", "K", "block_size"))
    bits, zero, blocks = call.attributes.get("bits", 4), call.optional(3), -(-depth // block)
    require(8 % bits == 0, f"its codes of {bits} bits do not fill a byte")
    require(not call.attributes.get("weight_prepacked"), "its weights are packed for one GPU")
    if zero is None:
        zero = np.full((rows, blocks), 2 ** (bits - 1), np.uint8)
    elif zero.dtype == UINT8:
        zero = unpack(zero.reshape(rows, -1), bits)[:, :blocks]
    return unpack(call.input(1).reshape(rows, -1), bits)[:, :depth], zero.reshape(rows, blocks)


def n_bit_weights(call: Arguments[Array]) -> Weights:
    """Returns the matrix that MatMulNBits multiplies by."""
    (codes, zero), groups = n_bit_codes(call), call.optional(4)
    if groups is None:
        groups = np.arange(codes.shape[1]) // call.attributes["block_size"]
    scale, groups = call.input(2).reshape(zero.shape), groups[: codes.shape[1]]
    return Weights(codes.T, widen(zero).T[groups], widen(scale).T[groups])


def bnb4_weights(call: Arguments[Array]) -> Weights:
    """Returns the matrix that MatMulBnb4 multiplies by. A byte's high bits come first."""
    shape, block = (call.attributes["N"], call.attributes["K"]), call.attributes["block_size"]
    codes = unpack(call.input(1).reshape(-1, 1), 4)[:, ::-1].ravel()[: shape[0] * shape[1]]
    values = _BNB4_VALUES[call.attributes["quant_type"]][codes].reshape(shape)
    scale = widen(call.input(2)).ravel()[np.arange(codes.size) // block].reshape(shape)
    if call.attributes.get("transB", 1):
        values, scale = values.T, scale.T
    return Weights(values, np.zeros(()), scale)


def matmul_n_bits(call: Call) -> list[Array]:
    y, bias = call.x @ n_bit_weights(call).real(), call.optional(5)
    return [y if bias is None else y + bias]


def matmul_bnb4(call: Call) -> list[Array]:
    return [call.x @ bnb4_weights(call).real()]


def gathered_weights(call: Arguments[Array]) -> Weights:
    """Returns what GatherBlockQuantized picks. An index that is out of range picks zeros."""
    codes, indices, scale, zero = call.x, call.input(1), call.input(2), call.optional(3)
    along, axis = call.attributes.get("gather_axis", 0), call.attributes.get("quantize_axis", 1)
    if codes.dtype == UINT8:
        bits = call.attributes.get("bits", 4)
        codes = unpack(codes, bits)
        middle = np.array(2 ** (bits - 1))
        zero = middle if zero is None else unpack(zero, bits)[..., : scale.shape[-1]]
    block = call.attributes.get("block_size", 128) or codes.shape[axis]
    inside = (indices >= -codes.shape[along]) & (indices < codes.shape[along])

    def picked(array: Array) -> Array:
        return np.broadcast_to(array, codes.shape).take(indices * inside, along)

    zeros, scales = (picked(aligned(each, codes.shape, axis, block)) for each in (zero, scale))
    trailing = codes.ndim - 1 - along % codes.ndim
    return Weights(picked(codes), zeros, scales * inside.reshape(*inside.shape, *[1] * trailing))
