"""Fourier transforms, windows and the mel filter bank. onnx.reference rounds them, or loops."""

import dataclasses

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call


@dataclasses.dataclass(frozen=True)
class Transform:
    """Describes a DFT. Its `axis` counts from the front."""

    axis: int
    length: int
    inverse: bool
    onesided: bool

    @classmethod
    def of(cls, call: Call) -> "Transform":
        given, length = call.optional(2), call.optional(1)
        axis = call.attributes.get("axis", -2 if given is None else given.item()) % call.x.ndim
        inverse, onesided = bool(call.attributes["inverse"]), bool(call.attributes["onesided"])
        size = call.x.shape[axis]
        natural = 2 * (size - 1) if inverse and onesided else size
        return cls(axis, natural if length is None else length.item(), inverse, onesided)

    def __call__(self, x: Array) -> Array:
        """Transforms an array whose last axis holds the real and any imaginary part."""
        signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
        if self.inverse and self.onesided:
            return np.fft.irfft(signal, self.length, self.axis)[..., None]
        y = (np.fft.ifft if self.inverse else np.fft.fft)(signal, self.length, self.axis)
        y = y.take(np.arange(self.length // 2 + 1), self.axis) if self.onesided else y
        return np.stack([y.real, y.imag], -1)


def dft(call: Call) -> list[Array]:
    return [Transform.of(call)(call.x)]


def stft(call: Call) -> list[Array]:
    signal = call.x[..., None] if call.x.ndim == 2 else call.x  # PyTorch leaves the last axis out.
    window, given = call.optional(2), call.optional(3)
    if window is None:
        window = np.ones(signal.shape[1] if given is None else given.item())
    windows = np.lib.stride_tricks.sliding_window_view(signal, len(window), 1)
    frames = (windows[:, :: call.input(1).item()] * window).swapaxes(2, 3)
    return [Transform(2, len(window), False, bool(call.attributes["onesided"]))(frames)]


def cosine_window(call: Call, *weights: float) -> Array:
    """Returns the sum of the first harmonics, with these weights."""
    size = call.x.item()
    angles = 2 * np.pi * np.arange(size) / np.float64(size - 1 + call.attributes["periodic"])
    return np.asarray(sum(weight * np.cos(k * angles) for k, weight in enumerate(weights)))


def mel_edges(call: Call) -> Array:
    """Returns the corners of the triangles, in bins of the spectrum and before they are floored."""
    bands, length, rate, low, high = (each.item() for each in call.operands())
    first, last = np.log1p(np.array([low, high]) / 700)
    hertz = 700 * np.expm1(first + (last - first) * np.arange(bands + 2) / (bands + 2))
    return np.asarray(hertz * (length + 1) / rate)


def triangles(bins: int, left: Array, centre: Array, right: Array) -> Array:
    """Returns a column for each band, which is 1 at its centre and 0 from its ends on."""
    at = np.arange(bins)[:, None]
    rising = (at - left) / np.maximum(centre - left, 1)
    falling = (right - at) / np.maximum(right - centre, 1)
    return np.where(at == centre, 1, np.maximum(np.where(at < centre, rising, falling), 0))


def mel_weights(call: Call) -> Array:
    edges = np.floor(mel_edges(call))
    return triangles(call.input(1).item() // 2 + 1, edges[:-2], edges[1:-1], edges[2:])
