"""Judges our own kernels: on the converted model, and on the graph that a session makes of it."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping

import onnx_ir as ir

from ortgrad.graphs.convert.api import Conversion
from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir.provenance import original_tensors, roundings_by_origin
from ortgrad.graphs.passes.pipeline import optimize
from ortgrad.graphs.runtime.runner import session_options
from ortgrad.kernels.devices import choose_gpu
from ortgrad.kernels.library import instruction_set
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.table import operator_of
from ortgrad.tools.report import Report
from ortgrad.tools.validate.backends.blame import Replays
from ortgrad.tools.validate.backends.memory import check_memory
from ortgrad.tools.validate.backends.recording import computed_values, pin_dropout, record
from ortgrad.tools.validate.replay.containers import packed
from ortgrad.tools.validate.replay.rewrites import Rewrites
from ortgrad.tools.validate.replay.rounding import Rounding
from ortgrad.tools.validate.replay.verdicts import Progress, Verdicts, ticker
from ortgrad.tools.validate.whole_run.judge import judge_outputs

Digests = Mapping[str, object]

_OWN = Rounding(own=True)


def validate_own(
    converted: Conversion,
    device: str,
    feeds: Mapping[str, Array],
    notes: list[str],
    progress: Progress | None,
) -> Report:
    """Records three runs, replays them, and assigns the blame. The model is modified in place."""
    model, gpu, options = converted.model, choose_gpu(device), session_options(device)
    notes += map(str, converted.left_to_ort)
    output_names = {value.name for value in model.graph.outputs}
    pin_dropout(model)
    check_memory(model, feeds)
    optimized = optimize(copy_model(model), gpu=gpu is not None)
    fused = Rounding(own=True, rewrites=Rewrites(roundings_by_origin(model, optimized)))
    tick = ticker(progress, 3 * len(model.graph) + len(optimized.graph) + 1)

    # Each run's tensors are let go before the next run makes its own.
    trace = record(model, options, feeds, computed_values(model))
    plain, judged = Verdicts(converted, trace, _OWN, tick), _digests(trace)
    del trace

    trace = record(optimized, options, feeds, computed_values(optimized))
    session = dataclasses.replace(converted, model=optimized)
    kernels = Verdicts(session, trace, _OWN, tick, lambda node: node.domain == INTERNAL_DOMAIN)
    trace = original_tensors(optimized, trace)
    earlier, judged = judged, _digests(trace)
    rewrite = Verdicts(converted, trace, fused, tick, _changed(judged, earlier))
    del trace

    # Recording everything keeps ORT from fusing standard nodes. It never fuses ours, so recording
    # only their tensors shows the graph that really runs.
    ours = [v for n in optimized.graph if operator_of(n) for v in (*n.inputs, *n.outputs)]
    trace = original_tensors(optimized, record(optimized, options, feeds, ours))
    fusions = Verdicts(converted, trace, fused, tick, _changed(_digests(trace), judged))

    nodes, evidence = Replays(plain, kernels, rewrite, fusions).blame(notes)
    outputs = judge_outputs(model, output_names, trace, fused, nodes, notes)
    tick()
    backend = f"ortgrad on cpu ({instruction_set()})" if gpu is None else f"ortgrad on cuda:{gpu}"
    return Report(nodes, outputs, tuple(notes), backend, evidence)


def _changed(digests: Digests, judged: Digests) -> Callable[[ir.Node], bool]:
    """Selects the nodes with an output whose bits have not been judged before."""
    names = {name for name, digest in digests.items() if digest != judged.get(name)}
    return lambda node: any(value.name in names for value in node.outputs)


def _digests(trace: Mapping[str, Array]) -> Digests:
    arrays = ((name, packed(contents)) for name, contents in trace.items())
    return {name: (a.dtype, a.shape, hashlib.sha256(a.tobytes()).digest()) for name, a in arrays}
