"""Judges our own kernels: on the converted model, and on the graph that a session makes of it."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert import Conversion
from ortgrad.graphs.files import copy_model
from ortgrad.graphs.optimize import optimize, original_tensors
from ortgrad.graphs.runner import session_options
from ortgrad.kernels.devices import choose_gpu
from ortgrad.kernels.library import instruction_set
from ortgrad.opset.numerics import Array
from ortgrad.opset.operator import INTERNAL_DOMAIN
from ortgrad.opset.table import operator_of
from ortgrad.tools.replay.rounding import Rounding
from ortgrad.tools.replay.verdicts import Progress, Verdicts, judge
from ortgrad.tools.report import Report
from ortgrad.tools.subjects.blame import Replays
from ortgrad.tools.subjects.recording import computed_values, pin_dropout, record
from ortgrad.tools.subjects.whole_run import compare_outputs

_OWN = Rounding(own=True)


def validate_own(
    converted: Conversion,
    device: str,
    feeds: Mapping[str, Array],
    notes: list[str],
    progress: Progress | None,
) -> Report:
    """Uses up the model."""
    model, gpu, options = converted.model, choose_gpu(device), session_options(device)
    notes += map(str, converted.left_to_ort)
    output_names = {value.name for value in model.graph.outputs}
    pin_dropout(model)
    plain = record(model, options, feeds, computed_values(model))

    optimized = optimize(copy_model(model), gpu=gpu is not None)
    inside = record(optimized, options, feeds, computed_values(optimized))
    rewritten = original_tensors(model, inside)
    # Recording everything keeps ORT from fusing standard nodes. It never fuses ours, so recording
    # only their tensors shows the graph that really runs.
    ours = [v for n in optimized.graph if operator_of(n) for v in (*n.inputs, *n.outputs)]
    real = original_tensors(model, record(optimized, options, feeds, ours))

    session = dataclasses.replace(converted, model=optimized)
    replays = Replays(
        nodes=Verdicts(converted, plain, _OWN),
        kernels=Verdicts(session, inside, _OWN, lambda node: node.domain == INTERNAL_DOMAIN),
        rewrite=Verdicts(converted, rewritten, _OWN, _changed(rewritten, plain)),
        fusions=Verdicts(converted, real, _OWN, _changed(real, rewritten)),
    )
    judge(replays, progress)
    nodes, evidence = replays.blame(notes)
    outputs = compare_outputs(model, output_names, feeds, real, notes)
    subject = f"ortgrad on cpu ({instruction_set()})" if gpu is None else f"ortgrad on cuda:{gpu}"
    return Report(nodes, outputs, tuple(notes), subject, evidence)


def _changed(trace: Mapping[str, Array], judged: Mapping[str, Array]) -> Callable[[ir.Node], bool]:
    """Bits that have been judged once need no second look."""
    names = {name for name, array in trace.items() if not _same(array, judged.get(name))}
    return lambda node: any(value.name in names for value in node.outputs)


def _same(array: object, earlier: object) -> bool:
    if not isinstance(array, np.ndarray) or not isinstance(earlier, np.ndarray):
        return not isinstance(array, np.ndarray)
    alike = (array.dtype, array.shape) == (earlier.dtype, earlier.shape)
    return alike and array.tobytes() == earlier.tobytes()
