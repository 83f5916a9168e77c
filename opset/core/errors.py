"""The errors that ortgrad raises on purpose."""

import contextlib
from collections.abc import Iterator


class OrtGradError(Exception):
    """The base of every error that ortgrad raises on purpose."""


class InputError(OrtGradError, ValueError):
    """A model, file, array or argument that cannot be used."""


class RelayedError(InputError):
    """Another process's InputError, which has nothing to do with what this one is working on."""


class DeviceError(OrtGradError, RuntimeError):
    """A device, instruction set or version of ONNX Runtime that is not available."""


class Declined(Exception):  # Not an error: the node stays as it is.
    """The reason why a node cannot be rewritten."""


class ConversionWarning(UserWarning):
    """A node that resembles one of ortgrad's operators was left to ONNX Runtime."""


class TrainingWarning(UserWarning):
    """A step was skipped, or something about the model is likely to spoil its training."""


def require(condition: bool, cause: str) -> None:
    if not condition:
        raise InputError(cause)


def decline_if(condition: bool, reason: str) -> None:
    if condition:
        raise Declined(reason)


@contextlib.contextmanager
def blame(subject: str) -> Iterator[None]:
    """Start the message of any InputError with the node or file that it is about."""
    try:
        yield
    except RelayedError:
        raise
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__
