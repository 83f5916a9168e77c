"""Implements `ortgrad.validate`: prepares a model and its inputs, and picks the backend to test."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ortgrad.graphs.convert.api import finish_conversion, map_model
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import ModelSource, copy_model
from ortgrad.graphs.ir.subgraphs import make_names_unique
from ortgrad.kernels.devices import choose_gpu
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.report import Report
from ortgrad.tools.validate.backends import foreign
from ortgrad.tools.validate.backends.own import validate_own
from ortgrad.tools.validate.backward import Feeds, Shapes, validate_backward
from ortgrad.tools.validate.feeds import complete_feeds
from ortgrad.tools.validate.replay.verdicts import Progress
from ortgrad.tools.validate.static_checks import check_standard_nodes


def validate(
    model: ModelSource,
    feeds: Mapping[str, Array] | None = None,
    *,
    device: str = "auto",
    precision: str | None = None,
    math: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    trace: Mapping[str, Array] | None = None,
    provider: str | None = None,
    backward: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Replay every node in float64 on the inputs that it really received, and judge its outputs.

    What is judged is a run on `device`, or on another ORT `provider`, or a `trace` of tensors from
    any runtime, keyed by the model's value names. Inputs that `feeds` lacks are drawn from `seed`,
    in the sizes that `shapes` gives them. `progress(done, total)` is called as nodes are judged.
    With `backward`, the model is replaced by `ortgrad.gradient` of it, and each node's gradient
    rule is also held against a finite difference.
    """
    require(isinstance(seed, int) and seed >= 0, f"seed must be a whole number, not {seed!r}")
    for name, given in (("feeds", feeds), ("shapes", shapes), ("trace", trace)):
        require(given is None or isinstance(given, Mapping), f"{name} must be keyed by input name")
    backends = (trace is not None) + (provider is not None) + (device != "auto")
    require(backends <= 1, "only one of device, provider and trace can be given")

    # An optimized file is judged node by node as it is, wherever a session would run it so.
    rewritten = backward or precision is not None or math is not None
    on_gpu = trace is None and provider is None and choose_gpu(device) is not None
    loaded = load_model(model, keep_fused=not rewritten and not on_gpu)
    make_names_unique(loaded)
    feeds, shapes = feeds or {}, shapes or {}
    judge = functools.partial(
        _judge,
        device=device,
        trace=trace,
        provider=provider,
        precision=precision,
        math=math,
        seed=seed,
    )
    if not backward:
        return judge(loaded, feeds, shapes, progress)
    return validate_backward(
        loaded, feeds, shapes, judge, seed=seed, trace=trace, progress=progress
    )


def _judge(
    loaded: ir.Model,
    feeds: Feeds,
    shapes: Shapes,
    progress: Progress | None,
    *,
    device: str,
    trace: Feeds | None,
    provider: str | None,
    precision: str | None,
    math: str | None,
    seed: int,
) -> Report:
    """Validates one run of the model on the chosen backend. The model is modified in place."""
    # A provider gets the user's own nodes, unless another precision has to be built in.
    untouched = copy_model(loaded) if provider is not None and precision is None else None
    mapped = map_model(loaded, precision=precision, math=math)
    own = trace is None and provider is None
    spare = mapped if own else dataclasses.replace(mapped, model=copy_model(mapped.model))
    # Converting also finds the faults that show without a run.
    converted = finish_conversion(spare, precision)
    check_standard_nodes(converted.model)

    graph = (converted if own else mapped).model.graph
    if trace is not None:
        trace = foreign.checked_trace(graph, trace)
        feeds = foreign.with_traced_inputs(graph, trace, feeds)
    feeds, notes = complete_feeds(graph, feeds, shapes, seed)
    if trace is not None:
        notes += foreign.unknown_names(mapped.model, trace)
    elif provider is not None:
        trace = foreign.record_provider(untouched or converted.model, provider, feeds)
    else:
        return validate_own(converted, device, feeds, notes, progress)
    backend = provider or "a trace"
    return foreign.validate_trace(mapped, {**trace, **feeds}, precision, backend, notes, progress)
