"""Turns what processes tell each other into bytes and back, without a pickle.

A message is one line of JSON, followed by the contents of the arrays that it mentions.
"""

import io
import json
import math
from typing import Any

import numpy as np

from ortgrad.opset.core.errors import DeviceError, InputError, OrtGradError, RelayedError
from ortgrad.opset.core.signals import Stopped

_ARRAY = "\0array"
# Maps each kind of error to the one that the other processes raise for it.
_RELAYED = {InputError: RelayedError, DeviceError: DeviceError, OrtGradError: OrtGradError}


def encode(value: Any) -> bytes:
    contents = []

    def mention(array: Any) -> dict[str, Any]:
        contents.append(array.tobytes())
        return {_ARRAY: [array.dtype.name, array.shape]}

    return b"".join([json.dumps(value, default=mention).encode(), b"\n", *contents])


def decode(data: bytes) -> Any:
    """Returns the value, in which tuples have become lists and arrays are read-only."""
    stream = io.BytesIO(data)

    def restore(fields: dict[str, Any]) -> Any:
        if _ARRAY not in fields:
            return fields
        dtype, shape = np.dtype(fields[_ARRAY][0]), fields[_ARRAY][1]
        return np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    return json.loads(stream.readline(), object_hook=restore)


def described(error: BaseException) -> tuple[str, str]:
    """Returns an exception as the name of a kind that `raised_for` knows, and a text."""
    for kind in (KeyboardInterrupt, Stopped, *_RELAYED):
        if isinstance(error, kind):
            return kind.__name__, str(error)
    cause = (
        "out of memory" if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}"
    )
    return OrtGradError.__name__, cause


def raised_for(rank: int, kind: str, text: str) -> BaseException:
    """Returns the exception that the other processes raise for that of one."""
    if kind == Stopped.__name__:
        return Stopped(int(text))
    if kind == KeyboardInterrupt.__name__:
        return KeyboardInterrupt(f"process {rank} was interrupted")
    relayed = next(theirs for own, theirs in _RELAYED.items() if own.__name__ == kind)
    return relayed(f"process {rank}: {text}")
