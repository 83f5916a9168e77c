"""`ortgrad.gradient` and `ortgrad.register_gradient`."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from ortgrad.graphs.autodiff.backward import AppliedRule, add_backward, apply_rules
from ortgrad.graphs.autodiff.prepare import prepare
from ortgrad.graphs.autodiff.rules import RULES
from ortgrad.graphs.convert.api import map_model
from ortgrad.graphs.convert.lower import lower_model
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import ModelSource, to_proto
from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.quantization.simulate import simulate
from ortgrad.graphs.quantization.view import trainable_names
from ortgrad.graphs.runtime.miscompiles import hide_from_optimizers
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.shapes import declarable, shape_of
from ortgrad.opset.standard.record import GradientRule


def gradient(
    model: ModelSource, wrt: Iterable[str] | None = None, *, batch_norm: str = "file"
) -> onnx.ModelProto:
    """Return the model with its backward pass, for stock ORT with the library loaded.

    It has one more input, `<name>_grad`, for each float output, and one more output,
    `<name>_grad`, for each name in `wrt`, in that tensor's own type and shape. `wrt` names
    initializers or inputs; None means every trainable parameter.

    `batch_norm` is "batch" for the batch's statistics, "frozen" for the running ones, or "file"
    for what each node says.
    """
    return to_proto(hide_from_optimizers(gradient_model(model, wrt, batch_norm)))


def register_gradient(op_type: str, rule: GradientRule, *, domain: str = "") -> None:
    """Use `rule` for every node of this operator from now on, in place of any earlier rule.

    It is called as `rule(op, node, dy)`, with one `dy` for each output; that of an output which no
    gradient reaches is None. It returns a list with the gradient of each input, or None for zero.
    `node` has `inputs`, `outputs` and `attributes`. `op` adds nodes:

        op("Mul", dy, 2.0)                      the output of a new node; keywords are attributes
        op.several(2, "Split", dy, [1, 3])      the outputs of a node that has more than one
        op.sum_to(dy, node.inputs[0])           undoes broadcasting to the node's first output
    """
    require(isinstance(op_type, str) and bool(op_type), f"op_type must be a name, not {op_type!r}")
    require(isinstance(domain, str), f"domain must be a string, not {domain!r}")
    require(callable(rule), f"rule must be a function, not {rule!r}")
    RULES["" if domain == "ai.onnx" else domain, op_type] = rule


def gradient_name(name: str | None) -> str:
    return f"{name}_grad"


def gradient_model(
    source: ModelSource | ir.Model, wrt: Iterable[str] | None, batch_norm: str
) -> ir.Model:
    """An `ir.Model` is used up."""
    model, seeds, variables = _seeded(source, wrt, batch_norm)
    for value, result in add_backward(model, seeds, variables).items():
        result.name = gradient_name(value.name)
        model.graph.outputs.append(result)
    model = lower_model(model, [INTERNAL_DOMAIN])
    infer_shapes(model)
    return model


def applied_rules(
    source: ir.Model, wrt: Iterable[str] | None
) -> tuple[ir.Model, list[AppliedRule]]:
    """Returns the rules of `gradient_model` one by one, and the model that holds their nodes.

    That model cannot be run. The argument is used up.
    """
    model, seeds, variables = _seeded(source, wrt, "file")
    return model, apply_rules(model, seeds, variables)


def _seeded(
    source: ModelSource | ir.Model, wrt: Iterable[str] | None, batch_norm: str
) -> tuple[ir.Model, dict[ir.Value, ir.Value], list[ir.Value]]:
    """Returns the prepared model, its new input for each output, and the values of `wrt`."""
    source = simulate(load_model(source))
    model = prepare(map_model(source, precision=None, math=None, raise_old=True).model, batch_norm)
    graph = model.graph
    variables = _variables(model, wrt)
    outputs = list(dict.fromkeys(value for value in graph.outputs if is_float_tensor(value)))
    require(bool(outputs), "the model has no float output to differentiate")
    _check_names(model, outputs, variables)

    names = [gradient_name(value.name) for value in outputs]
    analysis = ShapeAnalysis(model)
    seeds = {
        value: ir.Value(name=name, type=value.type, shape=_seed_shape(graph, analysis, value))
        for value, name in zip(outputs, names, strict=True)
    }
    graph.inputs.extend(seeds.values())
    return model, seeds, variables


def is_float_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _variables(model: ir.Model, wrt: Iterable[str] | None) -> list[ir.Value]:
    if wrt is None:
        parameters = [model.graph.initializers[name] for name in trainable_names(model)]
        require(bool(parameters), "the model has no trainable parameter; name some tensors in wrt")
        return parameters
    listed = isinstance(wrt, Iterable) and not isinstance(wrt, str | bytes)
    require(listed, f"wrt must be a list of names, or None, not {wrt!r}")
    known = {value.name: value for value in model.graph.inputs} | dict(model.graph.initializers)
    variables = {}
    for name in wrt:
        found = isinstance(name, str) and name in known
        require(found, f"wrt names {name!r}, which is neither an initializer nor an input")
        require(is_float_tensor(known[name]), f"wrt names {name!r}, which is not a float tensor")
        variables[name] = known[name]
    require(bool(variables), "wrt is empty")
    return list(variables.values())


def _seed_shape(graph: ir.Graph, analysis: ShapeAnalysis, output: ir.Value) -> ir.Shape | None:
    """Returns the output's declared shape, less any name of an input's axis that is not proved.

    Users name the height of an output like that of the input even if it is twice as large.
    """
    declared, proved = shape_of(output), analysis.shape(output)
    if declared is None or proved is None:
        return output.shape
    axes = {
        pair
        for value in graph.inputs
        for pair in zip(shape_of(value) or (), analysis.shape(value) or (), strict=False)
    }
    names = {name for name, _ in axes if isinstance(name, str)}
    pairs = zip(declared, proved, strict=True)
    return ir.Shape(
        declarable(n if n not in names or (n, size) in axes else None for n, size in pairs)
    )


def _check_names(model: ir.Model, outputs: list[ir.Value], variables: list[ir.Value]) -> None:
    names = Names(model)
    for value in (*outputs, *variables):
        name = gradient_name(value.name)
        free = names.fresh(name) == name
        require(free, f"the gradient of {value.name!r} would be named {name!r}, which is taken")
