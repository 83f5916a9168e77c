"""Gets the tensors of a run, from our kernels or anyone's, and has every node judged on them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.arrays import native_array
from ortgrad.graphs.convert import Conversion, convert_model, map_model
from ortgrad.graphs.evaluate import NoReference, evaluate
from ortgrad.graphs.files import ModelSource
from ortgrad.graphs.loading import load_model
from ortgrad.graphs.lower import lower_model
from ortgrad.graphs.onnx_tools import standard_opset
from ortgrad.graphs.runner import Runner, session_options
from ortgrad.kernels.devices import choose_gpu
from ortgrad.kernels.library import instruction_set
from ortgrad.opset.builder import Names
from ortgrad.opset.errors import DeviceError, InputError, require
from ortgrad.opset.numerics import NARROW_TYPES, PRECISIONS, Array, is_float
from ortgrad.opset.table import operator_of
from ortgrad.tools.backward import backward_model, with_seed_shapes
from ortgrad.tools.compare import relative_error
from ortgrad.tools.feeds import complete_feeds
from ortgrad.tools.replay.rounding import Rounding
from ortgrad.tools.replay.verdicts import Progress, Verdicts
from ortgrad.tools.report import OutputResult, Report
from ortgrad.tools.static_checks import check_standard_nodes

_FIRST_OPSET_WITH_DROPOUT_SEED = 12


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
    With `backward`, the model is replaced by `ortgrad.gradient` of it.
    """
    require(isinstance(seed, int) and seed >= 0, f"seed must be a whole number, not {seed!r}")
    for name, given in (("feeds", feeds), ("shapes", shapes), ("trace", trace)):
        require(given is None or isinstance(given, Mapping), f"{name} must be keyed by input name")
    subjects = (trace is not None) + (provider is not None) + (device != "auto")
    require(subjects <= 1, "only one of device, provider and trace can be given")

    if backward:
        if trace is None:
            feeds, shapes = with_seed_shapes(model, feeds or {}, shapes or {}, seed)
        model = backward_model(model)

    own = trace is None and provider is None
    conversion = convert_model(model, precision=precision, math=math)  # Finds static faults.
    check_standard_nodes(conversion.model)
    if not own:  # Another runtime has none of our Casts.
        conversion = map_model(model, precision=precision, math=math)
    graph = conversion.model.graph
    if trace is not None:
        trace = _checked_trace(trace)
        feeds = {**_inputs_in(graph, trace, feeds or {}), **(feeds or {})}
    feeds, notes = complete_feeds(graph, feeds or {}, shapes or {}, seed)
    if own:
        return _validate_ours(conversion, device, feeds, notes, progress)

    if trace is None:
        assert provider is not None
        trace = _record_provider(model, provider, precision, feeds)
    else:
        notes += _unknown_names(graph, trace)
    verdicts = Verdicts(conversion.model, conversion.op_types, own=False)
    verdicts.judge({**trace, **feeds}, _foreign_rounding(graph, precision), progress)
    subject = provider or "a trace"
    return Report(verdicts.by_users_node(), (), tuple(notes), subject, verdicts.evidence)


def record(
    model: ir.Model,
    options: onnxruntime.SessionOptions,
    feeds: Mapping[str, Array],
    watched: Iterable[ir.Value | None],
    provider: str | None = None,
) -> dict[str, Array]:
    """The feeds, the outputs and the watched tensors of one run."""
    outputs = model.graph.outputs
    declared = len(outputs)
    for value in filter(None, watched):
        computed = bool(value.name) and value.producer() is not None and value.type is not None
        if computed and _is_recordable(value) and not value.is_graph_output():
            outputs.append(value)
    tensors = [value.name or "" for value in outputs if _is_recordable(value)]
    try:
        results = Runner(model, options, provider).run(tensors, feeds)
    finally:
        while len(outputs) > declared:
            outputs.pop()
    return {**feeds, **dict(zip(tensors, results, strict=False))}


def _is_recordable(value: ir.Value) -> bool:
    """ORT hands out neither strings beside bf16, nor types that NumPy lacks."""
    if not isinstance(value.type, ir.TensorType):
        return value.type is None
    dtype = value.type.dtype.numpy()
    return (is_float(dtype) and dtype.itemsize > 1) or dtype.kind in "biu"


def _validate_ours(
    conversion: Conversion,
    device: str,
    feeds: Mapping[str, Array],
    notes: list[str],
    progress: Progress | None,
) -> Report:
    model, gpu, options = conversion.model, choose_gpu(device), session_options(device)
    notes += map(str, conversion.left_to_ort)
    output_names = [value.name or "" for value in model.graph.outputs]
    _pin_dropout(model)
    verdicts = Verdicts(model, conversion.op_types, own=True)
    whole = record(model, options, feeds, [v for node in model.graph for v in node.outputs])
    verdicts.judge(whole, Rounding(), progress)

    # Recording everything keeps ORT from fusing standard nodes. It never fuses ours, so recording
    # only their tensors shows the graph that really runs.
    ours = [node for node in model.graph if operator_of(node)]
    fused = record(
        model, options, feeds, [v for node in ours for v in (*node.inputs, *node.outputs)]
    )
    changed = {name for name, array in fused.items() if not _same(array, whole.get(name))}
    verdicts.judge(fused, Rounding(), wanted=lambda n: any(v.name in changed for v in n.outputs))

    nodes = verdicts.by_users_node()
    outputs = _compare_outputs(model, output_names, feeds, fused, notes)
    subject = f"ortgrad on cpu ({instruction_set()})" if gpu is None else f"ortgrad on cuda:{gpu}"
    return Report(nodes, outputs, tuple(notes), subject, verdicts.evidence)


def _same(first: object, second: object) -> bool:
    arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return not arrays or np.asarray(first).tobytes() == np.asarray(second).tobytes()


def _record_provider(
    source: ModelSource, provider: str, precision: str | None, feeds: Mapping[str, Array]
) -> dict[str, Array]:
    """The provider gets the user's own nodes, unless another precision has to be built in."""
    installed = onnxruntime.get_available_providers()
    if provider not in installed:
        raise DeviceError(f"provider {provider!r} is not installed; ORT has {', '.join(installed)}")
    model = convert_model(source, precision=precision).model if precision else load_model(source)
    names = {value.name for node in model.graph for value in node.outputs}
    model = lower_model(model)
    watched = [value for node in model.graph for value in node.outputs if value.name in names]
    return record(model, session_options(None), feeds, watched, provider)


def _checked_trace(trace: Mapping[str, Array]) -> dict[str, Array]:
    arrays = {}
    for name, given in trace.items():
        try:
            arrays[name] = array = native_array(np.asarray(given))
        except (TypeError, ValueError) as error:
            raise InputError(f"the trace's {name!r} is not an array") from error
        numeric = is_float(array.dtype) or array.dtype.kind in "biu"
        require(numeric, f"the trace's {name!r} is {array.dtype}, which is not a numeric type")
    return arrays


def _inputs_in(
    graph: ir.Graph, trace: Mapping[str, Array], feeds: Mapping[str, Array]
) -> dict[str, Array]:
    for value in graph.inputs:
        given = value.is_initializer() or value.name in trace or value.name in feeds
        require(given, f"the trace lacks the model's input {value.name!r}")
    return {name: trace[name] for value in graph.inputs if (name := value.name or "") in trace}


def _unknown_names(graph: ir.Graph, trace: Mapping[str, Array]) -> list[str]:
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    unknown = sorted(trace.keys() - graph.initializers.keys() - {value.name for value in values})
    if not unknown:
        return []
    return [
        f"the model has no value for {len(unknown)} tensor(s) of the trace, such as {unknown[0]!r}"
    ]


def _foreign_rounding(graph: ir.Graph, precision: str | None) -> Rounding:
    declared = (value.dtype for node in graph for value in node.outputs)
    types = declared if precision is None else [PRECISIONS[precision]]
    narrow = next((dtype.numpy() for dtype in types if dtype in NARROW_TYPES), None)
    return Rounding(narrow, follows_types=precision is None)


def _pin_dropout(model: ir.Model) -> None:
    """Make every session draw the same masks, and output them for the reference to use."""
    if standard_opset(model) < _FIRST_OPSET_WITH_DROPOUT_SEED:
        return
    names = Names(model)
    for index, node in enumerate(model.graph):
        if node.domain == "" and node.op_type == "Dropout" and len(node.inputs) == 3:
            node.attributes.setdefault("seed", ir.AttrInt64("seed", index))
            node.resize_outputs(2)
            mask = node.outputs[1]
            mask.name = mask.name or names.fresh(f"{node.name}/mask")
            mask.type = ir.TensorType(ir.DataType.BOOL)
            if not mask.is_graph_output():
                model.graph.outputs.append(mask)


def _compare_outputs(
    model: ir.Model,
    names: list[str],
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
