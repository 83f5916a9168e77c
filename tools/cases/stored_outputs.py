"""Judges the outputs that a test case stores, and blames the nodes that produce them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.files.loading import load_model
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array, is_float, widen
from ortgrad.opset.core.shapes import agree, shape_of, show
from ortgrad.tools.cases.files import MODEL_FILE, VERSION_KEY, DataSet
from ortgrad.tools.compare import compare, is_numeric
from ortgrad.tools.report import Element, Evidence, NodeResult, OutputResult, Report, Verdict
from ortgrad.tools.report.wording import failed_node
from ortgrad.tools.text import mismatch
from ortgrad.tools.validate.api import validate
from ortgrad.tools.validate.backends.foreign import foreign_rounding
from ortgrad.tools.validate.replay.rounding import Rounding
from ortgrad.tools.validate.whole_run.judge import WholeRun

# These are the tolerances of ONNX's own test runner. Foreign cases need them, because some of
# ONNX's expected outputs were typed in to four decimals.
ONNX_RTOL, ONNX_ATOL = 1e-3, 1e-7

Results = Callable[[], Mapping[str, Array]]


@dataclasses.dataclass(frozen=True)
class _Mismatch:
    """Says why a stored output does not pass. A ratio of None means that it was not compared."""

    detail: str
    ratio: float | None = math.inf
    worst: Element | None = None
    evidence: Evidence | None = None


def judge_stored(run: Report, folder: Path, data: DataSet, results: Results | None) -> Report:
    """Returns the report `run`, with a failure added for each stored output that is wrong.

    `results` runs the model again to get its outputs. It is None where that is not possible.
    """
    path = folder / MODEL_FILE
    model = load_model(path)
    values = {value.name or "": value for value in model.graph.outputs}
    notes: list[str] = []
    faults = {
        name: fault
        for name, stored in data.outputs.items()
        if (fault := _undeclared(values[name], stored))
    }
    if not faults and data.outputs:
        faults = _wrong_values(path, model, data, notes)
    for name in values:
        if name not in data.outputs:
            faults[name] = _Mismatch("was not compared: it is not a tensor", None)
    if not faults and results and [node.verdict for node in run.nodes] == ["unchecked"]:
        run = _held_to_stored(run, results(), data, path)
    return _with_faults(run, values, faults, data.name, notes)


def _held_to_stored(run: Report, results: Mapping[str, Array], data: DataSet, path: Path) -> Report:
    """Judges a single node that has no derived bound by comparing it with the stored outputs.

    The reference has confirmed those outputs by now.
    """
    if any(np.asarray(results[name]).dtype != array.dtype for name, array in data.outputs.items()):
        return run  # ORT returns float8 as raw bytes, and strings in a type of its own.
    (node,) = run.nodes
    note = f"{node.op_type} has no derived bound, so it was held to the stored outputs"
    node = dataclasses.replace(node, verdict="pass", detail="")
    judged = _whole_run(path, data, is_foreign=True).judge(results)
    for name, stored in data.outputs.items():
        if name in judged and judged[name].ok and judged[name].ratio is not None:
            continue
        if fault := _beyond_onnxs_tolerance(name, np.asarray(results[name]), stored):
            node = _blamed(node, fault, f"{name!r} {fault.detail}")
    return dataclasses.replace(run, nodes=(node,), notes=(*run.notes, note))


def _undeclared(value: ir.Value, stored: Array) -> _Mismatch | None:
    """Returns a mismatch if a stored output lacks the type or shape that the model declares."""
    if value.dtype is not None and stored.dtype != value.dtype.numpy():
        return _Mismatch(f"has type {stored.dtype}, not {value.dtype.numpy()}")
    shape = shape_of(value)
    if shape is None or (len(shape) == stored.ndim and all(map(agree, shape, stored.shape))):
        return None
    return _Mismatch(f"has shape {show(stored.shape)}, not {show(shape)}")


def _wrong_values(
    path: Path, model: ir.Model, data: DataSet, notes: list[str]
) -> dict[str, _Mismatch]:
    """Returns the stored outputs whose values are wrong.

    A single node is held to its derived bound, and a larger model to the whole run's allowance. A
    case that ortgrad did not write also passes within ONNX's tolerance.
    """
    is_foreign = VERSION_KEY not in model.metadata_props
    derived = _against_derived_bound(path, model, data)
    if derived is not None and not (derived and is_foreign):
        return derived
    try:
        run = _whole_run(path, data, is_foreign)
    except InputError as reason:
        return derived or dict.fromkeys(
            data.outputs, _Mismatch(f"was not compared: {reason}", None)
        )
    if derived and run.missing:
        return derived

    # A single node that misses its derived bound has only ONNX's tolerance to fall back on.
    judged = {} if derived else run.judge(data.outputs)
    faults = {
        name: fault
        for name, stored in data.outputs.items()
        if (fault := _fault_of(name, stored, run, judged.get(name), is_foreign))
    }
    if derived and not faults:
        notes.append("the stored outputs miss the derived bound, but meet ONNX's tolerance of 1e-3")
    return derived if derived and faults else faults


def _against_derived_bound(
    path: Path, model: ir.Model, data: DataSet
) -> dict[str, _Mismatch] | None:
    """Checks the stored outputs against the node's derived bound.

    Returns None unless the model is a single node that has such a bound.
    """
    if len(model.graph) != 1 or not all(value.producer() for value in model.graph.outputs):
        return None
    trace = data.inputs | data.outputs
    if not all(map(is_numeric, trace.values())):
        return None
    judged = validate(path, trace=trace)
    failure = failed_node(judged)
    if failure is None:
        return {} if judged.checked else None
    worst = failure.worst
    if worst is not None and worst.tensor in data.outputs:
        return {worst.tensor: _Mismatch(_describe(worst), failure.ratio, worst, judged.evidence)}
    named = (name for name in data.outputs if repr(name) in failure.detail)
    fault = _Mismatch(f"is wrong: {failure.detail}", evidence=judged.evidence)
    return {next(named, next(iter(data.outputs))): fault}


def _describe(worst: Element) -> str:
    return mismatch(worst.got, worst.expected, worst.bound, worst.index)


def _whole_run(path: Path, data: DataSet, is_foreign: bool) -> WholeRun:
    model = convert_model(path).model
    rounding = foreign_rounding(model, None) if is_foreign else Rounding()
    return WholeRun(model, data.inputs, rounding, notes=[])


def _fault_of(
    name: str, stored: Array, run: WholeRun, result: OutputResult | None, is_foreign: bool
) -> _Mismatch | None:
    """Returns what is wrong with one stored output, if anything.

    `result` is None if the whole run did not judge this output.
    """
    if name in run.missing:
        return _Mismatch(f"was not compared: {run.missing[name]}", None)
    if result is not None and result.ok and result.ratio is not None:
        return None
    if result is None or result.ok or is_foreign:
        fault = _beyond_onnxs_tolerance(name, stored, np.asarray(run.expected[name]))
        if fault is None or result is None:
            return fault
    if result.ok:
        return _Mismatch(f"was not compared: {result.detail}", None)
    detail = f"{result.detail}: it {_describe(result.worst)}" if result.worst else result.detail
    return _Mismatch(detail, result.ratio, result.worst)


def _beyond_onnxs_tolerance(name: str, stored: Array, expected: Array) -> _Mismatch | None:
    if stored.shape != expected.shape:
        return _Mismatch(f"has shape {show(stored.shape)}, not {show(expected.shape)}")
    if not is_float(stored.dtype):
        same = np.asarray(stored == expected) | ((stored != stored) & (expected != expected))
        if same.all():
            return None
        index = tuple(int(each) for each in np.argwhere(~same)[0])
        return _Mismatch(f"is {stored[index]} at {show(index)}, not {expected[index]}")

    expected = widen(expected)
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    result = compare(stored, expected, ONNX_RTOL * sizes + ONNX_ATOL)
    if result.ok or result.worst is None:
        return None
    return _Mismatch(result.detail, result.ratio, Element(name, *result.worst))


def _with_faults(
    run: Report,
    values: Mapping[str, ir.Value],
    faults: Mapping[str, _Mismatch],
    data_set: str,
    notes: list[str],
) -> Report:
    """Adds each mismatch to the report, under the node that produces the output."""
    nodes = {node.name: node for node in run.nodes}
    outputs = {output.name: output for output in run.outputs}
    evidence = {run.first_failure: run.evidence}
    for name, fault in faults.items():
        detail = f"{data_set}: stored output {name!r} {fault.detail}"
        producer = values[name].producer()
        node = None if producer is None else nodes.get(producer.name or "")
        if node is not None:
            nodes[node.name] = _blamed(node, fault, detail)
            evidence.setdefault(node.name, fault.evidence)
        elif fault.ratio is not None:  # The output is an input or a constant.
            outputs[name] = OutputResult(name, math.inf, ratio=fault.ratio, detail=fault.detail)
        if node is None or fault.ratio is None:
            notes.append(detail)
    judged = Report(
        tuple(nodes.values()), tuple(outputs.values()), (*run.notes, *notes), run.subject
    )
    return dataclasses.replace(judged, evidence=evidence.get(judged.first_failure))


def _blamed(node: NodeResult, fault: _Mismatch, detail: str) -> NodeResult:
    if node.verdict == "fail":
        return dataclasses.replace(node, detail=f"{node.detail}; {detail}")
    verdict: Verdict = "unchecked" if fault.ratio is None else "fail"
    return dataclasses.replace(
        node, verdict=verdict, ratio=fault.ratio, ort_ratio=None, detail=detail, worst=fault.worst
    )
