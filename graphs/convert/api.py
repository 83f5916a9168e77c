"""Moves a model onto our operators."""

import dataclasses
import warnings

import onnx
import onnx_ir as ir

from ortgrad.graphs.convert.casts import insert_casts
from ortgrad.graphs.convert.mapping.apply import OLDEST_OPSET, RULES, LeftToOrt, map_operators
from ortgrad.graphs.convert.optimized import optimized_file
from ortgrad.graphs.convert.precision import set_precision
from ortgrad.graphs.convert.splitting import split_fused_nodes
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import ModelSource, to_proto
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import set_attributes
from ortgrad.graphs.ir.onnx_tools import raise_opset, standard_opset
from ortgrad.graphs.runtime.miscompiles import hide_from_optimizers
from ortgrad.opset.conv.operators import MATH, MATH_NOTE
from ortgrad.opset.core.errors import ConversionWarning, require
from ortgrad.opset.core.numerics import NARROW_TYPES, PRECISIONS
from ortgrad.opset.core.operator import DOMAINS
from ortgrad.opset.core.table import attributes_of, operator_of, subgraphs_of

_FIRST_OPSET_WITH_BF16 = 13


@dataclasses.dataclass(frozen=True)
class Conversion:
    model: ir.Model
    left_to_ort: list[LeftToOrt]
    op_types: dict[str, str]  # Of the nodes in the user's file, by name.


def convert(
    model: ModelSource,
    *,
    precision: str | None = None,
    math: str | None = None,
    optimize: bool = False,
) -> onnx.ModelProto:
    """Return the model with ortgrad's operators, ready for stock ORT with the library loaded.

    Conv, ConvTranspose, BatchNormalization and nearest Resize or Upsample are mapped. Each one that
    cannot be stays as it is, with a ConversionWarning that says why.

    `precision` is the activations' type: "fp32", "bf16", "fp16", or None for the file's own.
    `math` is "fast", "strict" or "tf32" for every convolution, or None for each node's own.
    "strict" also forbids the rewrites that would round in a new place.
    With `optimize`, the result is the fused graph that a CPU session runs. Each of our nodes then
    carries its lowering, so the file also runs with another release's library, or with none.
    """
    converted, cautions = converted_file(model, precision=precision, math=math, optimize=optimize)
    for message in cautions:
        warnings.warn(message, ConversionWarning, stacklevel=2)
    return to_proto(converted)


def converted_file(
    source: ModelSource | ir.Model, *, precision: str | None, math: str | None, optimize: bool
) -> tuple[ir.Model, list[str]]:
    """Returns the model to save, and what its user should be warned of."""
    require(isinstance(optimize, bool), f"optimize must be True or False, not {optimize!r}")
    conversion = convert_model(source, precision=precision, math=math)
    model, cautions = conversion.model, list(map(str, conversion.left_to_ort))
    return optimized_file(model) if optimize else hide_from_optimizers(model), cautions


def convert_model(
    source: ModelSource | ir.Model, *, precision: str | None = None, math: str | None = None
) -> Conversion:
    """An `ir.Model` is used up."""
    return finish_conversion(map_model(source, precision=precision, math=math), precision)


def convert_for_session(
    source: ModelSource, *, precision: str | None, math: str | None, gpu: bool
) -> Conversion:
    """Converts a model. An optimized file stays as it is, if it was made for such a session."""
    as_saved = not gpu and precision is None and math is None
    mapped = map_model(source, precision=precision, math=math, keep_fused=as_saved)
    return finish_conversion(mapped, precision)


def finish_conversion(conversion: Conversion, precision: str | None) -> Conversion:
    """The second half, after `map_model`: types and Casts. The argument is used up."""
    model = conversion.model
    if precision is not None:
        set_precision(model, PRECISIONS[precision])
    insert_casts(model)
    if standard_opset(model) == 0 or _has_standard_bf16(model):
        model = raise_opset(model, _FIRST_OPSET_WITH_BF16)
    infer_shapes(model, check_types=True)
    return dataclasses.replace(conversion, model=model)


def convert_additions(model: ir.Model) -> ir.Model:
    """Finishes a model from `map_model` to which nodes were added. The argument is used up.

    Most training steps hold only float32 and nothing to map. Those are not analysed here, because
    the passes do that anyway, and a step is many times the size of its model.
    """
    model.graph.sort()
    if any(map(_needs_conversion, model.graph)):
        infer_shapes(model)
        map_operators(model)
        return finish_conversion(Conversion(model, [], {}), None).model
    return model


def _needs_conversion(node: ir.Node) -> bool:
    if node.domain not in ("", *DOMAINS) or node.op_type in RULES or subgraphs_of(node):
        return True
    narrows = attributes_of(node).get("to") in NARROW_TYPES
    return narrows or any(
        each and each.dtype in NARROW_TYPES for each in (*node.inputs, *node.outputs)
    )


def map_model(
    source: ModelSource | ir.Model,
    *,
    precision: str | None,
    math: str | None,
    raise_old: bool = False,
    keep_fused: bool = False,
) -> Conversion:
    """The first half of conversion: our operators, on the file's own types, with no Cast added.

    With `raise_old`, which a gradient needs, operators of the oldest opsets are mapped too.
    """
    known = precision is None or (isinstance(precision, str) and precision in PRECISIONS)
    require(known, f"precision must be one of {list(PRECISIONS)}, not {precision!r}")
    math = math if math is None else MATH.parse(math)

    model = load_model(source, keep_fused=keep_fused)
    if raise_old and 0 < standard_opset(model) < OLDEST_OPSET:
        model = raise_opset(model, OLDEST_OPSET)
        infer_shapes(model)
    op_types = {node.name or "": node.op_type for node in model.graph.all_nodes()}
    split_fused_nodes(model, for_gradient=raise_old)
    left_to_ort = map_operators(model, for_gradient=raise_old)

    if math is not None:
        _set_math(model, math)
    return Conversion(model, left_to_ort, op_types)


def _set_math(model: ir.Model, math: str) -> None:
    model.metadata_props.pop(MATH_NOTE, None)
    if math == "strict":
        model.metadata_props[MATH_NOTE] = math
    for node in model.graph.all_nodes():
        operator = operator_of(node)
        if operator is not None and MATH in operator.attributes:
            set_attributes(node, math=math)


def _has_standard_bf16(model: ir.Model) -> bool:
    return any(
        value is not None and value.dtype == ir.DataType.BFLOAT16
        for node in model.graph.all_nodes()
        if node.domain == ""
        for value in (*node.inputs, *node.outputs)
    )
