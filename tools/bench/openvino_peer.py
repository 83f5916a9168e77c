"""Runs a model's inference on OpenVINO's CPU plugin, in float32."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np


def openvino_run(model: Path, feeds: Mapping[str, np.ndarray], threads: int) -> Callable[[], Any]:
    """The model is compiled for the feeds' shapes, which is OpenVINO at its best."""
    # Importing OpenVINO reports the event to its maker, unless this package seems to be missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(network, "CPU", options).create_infer_request()
    return lambda: request.infer(dict(feeds), share_inputs=True)[0]
