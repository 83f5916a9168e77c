"""Judges the tensors of another runtime: a trace, or a run on another ORT provider."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.convert.api import Conversion
from ortgrad.graphs.convert.lower import lower_model
from ortgrad.graphs.runtime.arrays import native_array
from ortgrad.graphs.runtime.runner import session_options
from ortgrad.opset.core.errors import DeviceError, InputError, blame, require
from ortgrad.opset.core.numerics import NARROW_TYPES, PRECISIONS, Array
from ortgrad.tools.compare import is_numeric
from ortgrad.tools.report import Report
from ortgrad.tools.validate.backends.memory import check_memory
from ortgrad.tools.validate.backends.recording import computed_values, record
from ortgrad.tools.validate.feeds import as_typed
from ortgrad.tools.validate.replay.rounding import Rounding
from ortgrad.tools.validate.replay.verdicts import Progress, Verdicts, ticker
from ortgrad.tools.validate.whole_run.judge import judge_outputs


def validate_trace(
    mapped: Conversion,
    trace: Mapping[str, Array],
    precision: str | None,
    backend: str,
    notes: list[str],
    progress: Progress | None,
) -> Report:
    """Judges a trace. `mapped` is only half converted, as another runtime has none of our Casts."""
    model, rounding = mapped.model, foreign_rounding(mapped.model, precision)
    check_memory(model, trace, records=False)
    tick = ticker(progress, len(model.graph) + 1)
    verdicts = Verdicts(mapped, trace, rounding, tick)
    nodes = tuple(verdicts.by_users_node().values())
    names = {value.name for value in model.graph.outputs}
    outputs = judge_outputs(model, names, trace, rounding, nodes, notes)
    tick()
    return Report(nodes, outputs, tuple(notes), backend, verdicts.evidence())


def record_provider(model: ir.Model, provider: str, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Runs the model on a provider, and returns its tensors. The model is lowered in place."""
    installed = onnxruntime.get_available_providers()
    if provider not in installed:
        raise DeviceError(f"provider {provider!r} is not installed; ORT has {', '.join(installed)}")
    check_memory(model, feeds)
    names = {value.name for value in computed_values(model)}
    model = lower_model(model)
    watched = [value for value in computed_values(model) if value.name in names]
    return record(model, session_options(None), feeds, watched, provider)


def checked_trace(graph: ir.Graph, trace: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the trace as arrays. A sequence is a list of those, and an empty optional is None."""
    values = (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs))
    types = {value.name: value.type for value in values}
    checked = {}
    for name, given in trace.items():
        with blame(f"the trace's {name!r}"):
            checked[name] = as_typed(types.get(name), given, _traced_array)
    return checked


def _traced_array(given: object) -> Array:
    try:
        array = native_array(np.asarray(given))
    except (TypeError, ValueError) as error:
        raise InputError("it is not an array") from error
    require(is_numeric(array), f"it is {array.dtype}, which is not a numeric type")
    return array


def with_traced_inputs(
    graph: ir.Graph, trace: Mapping[str, Array], feeds: Mapping[str, Array]
) -> dict[str, Array]:
    for value in graph.inputs:
        given = value.is_initializer() or value.name in trace or value.name in feeds
        require(given, f"the trace lacks the model's input {value.name!r}")
    traced = {name: trace[name] for value in graph.inputs if (name := value.name or "") in trace}
    return {**traced, **feeds}


def unknown_names(model: ir.Model, trace: Mapping[str, Array]) -> list[str]:
    known = {value.name for value in (*model.graph.inputs, *computed_values(model))}
    unknown = sorted(trace.keys() - model.graph.initializers.keys() - known)
    if not unknown:
        return []
    return [
        f"the model has no value for {len(unknown)} tensor(s) of the trace, such as {unknown[0]!r}"
    ]


def foreign_rounding(model: ir.Model, precision: str | None) -> Rounding:
    declared = (value.dtype for value in computed_values(model))
    types = declared if precision is None else [PRECISIONS[precision]]
    narrow = next((dtype.numpy() for dtype in types if dtype in NARROW_TYPES), None)
    return Rounding(narrow, follows_types=precision is None)
