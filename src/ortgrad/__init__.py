"""Convolution gradients, resize gradients and bf16 batch norm for stock ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ortgrad.kernels.library import get_ep_name, get_ep_names, get_library_path
from ortgrad.opset.core.errors import (
    ConversionWarning,
    DeviceError,
    InputError,
    OrtGradError,
    TrainingWarning,
)

if TYPE_CHECKING:
    from ortgrad import ops, testing
    from ortgrad.graphs.autodiff.api import gradient, register_gradient
    from ortgrad.graphs.convert.api import convert
    from ortgrad.graphs.convert.lower import lower
    from ortgrad.graphs.runtime.session import InferenceSession
    from ortgrad.graphs.training.optimizers import SGD, AdamW
    from ortgrad.graphs.training.trainer import Trainer
    from ortgrad.kernels.devices import register
    from ortgrad.opset.core.schema import register_schemas
    from ortgrad.tools.report import Report
    from ortgrad.tools.validate.api import validate

__all__ = [
    "SGD",
    "AdamW",
    "ConversionWarning",
    "DeviceError",
    "InferenceSession",
    "InputError",
    "OrtGradError",
    "Report",
    "Trainer",
    "TrainingWarning",
    "convert",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "gradient",
    "lower",
    "ops",
    "register",
    "register_gradient",
    "register_schemas",
    "testing",
    "validate",
]

# Imported on first use, so that `get_library_path` costs no onnx, ORT or NumPy.
_HOMES = {
    "AdamW": "graphs.training.optimizers",
    "InferenceSession": "graphs.runtime.session",
    "Report": "tools.report",
    "SGD": "graphs.training.optimizers",
    "Trainer": "graphs.training.trainer",
    "convert": "graphs.convert.api",
    "gradient": "graphs.autodiff.api",
    "lower": "graphs.convert.lower",
    "register": "kernels.devices",
    "register_gradient": "graphs.autodiff.api",
    "register_schemas": "opset.core.schema",
    "validate": "tools.validate.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in ("ops", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
