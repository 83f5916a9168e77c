"""Compares the outputs of a run, and those of the lowered model, with a run in float64."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.evaluate import NoReference, evaluate
from ortgrad.graphs.lower import lower_model
from ortgrad.graphs.runner import Runner, session_options
from ortgrad.opset.errors import InputError
from ortgrad.opset.numerics import Array
from ortgrad.tools.compare import relative_error
from ortgrad.tools.report import OutputResult


def compare_outputs(
    model: ir.Model,
    names: Collection[str | None],
    feeds: Mapping[str, Array],
    trace: Mapping[str, Array],
    notes: list[str],
) -> tuple[OutputResult, ...]:
    """Uses up the model."""
    try:
        expected = evaluate(model, feeds, trace)
    except NoReference as reason:
        notes.append(f"the outputs were not compared: {reason}")
        return ()
    try:
        standard = Runner(lower_model(model), session_options(None)).run_all(feeds)
    except InputError as error:
        notes.append(f"the lowered model does not run: {error}")
        standard = {}
    return tuple(
        OutputResult(
            name,
            relative_error(trace[name], value),
            relative_error(standard[name], value) if name in standard else None,
        )
        for name, value in expected.items()
        if name in names
        and name in trace
        and isinstance(value, np.ndarray)
        and value.dtype.kind not in "OSU"
    )
