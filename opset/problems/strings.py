"""Problem strings, such as `wgrad:bf16:nhwc:x=1x23x56x98:w=128x3x3x98:stride=3:pad=4x5`.

A gradient is described by its forward problem, so only the first word tells the two apart.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED, BATCH_NORM_MIXED_GRAD, RANKS
from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP, CONV_WGRAD
from ortgrad.opset.conv.problem import ConvProblem
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.numerics import FLOAT32, PRECISIONS, Array
from ortgrad.opset.core.operator import Attributes, Operands, Operator
from ortgrad.opset.core.shapes import ValueInfo, show
from ortgrad.opset.problems.fields import Fields, join
from ortgrad.opset.problems.problem import DATA_KINDS, Problem, sizes_of
from ortgrad.opset.resize.nearest import NEAREST_INTERP, NEAREST_INTERP_GRAD

# A tensor may have this many elements, which are 16 GiB of float32.
LARGEST_TENSOR = 2**32

_LAYOUTS = ("nchw", "nhwc")
_AUTO_PADS = ("valid", "same_upper", "same_lower")
_TYPE_WORDS = {dtype: word for word, dtype in PRECISIONS.items()}
# The attributes that a field holds as they are, and the fields' names.
_PLAIN_FIELDS = {
    "group": "group",
    "mode": "mode",
    "math": "math",
    "split_k": "split_k",
    "coordinate_transformation_mode": "coord",
    "nearest_mode": "round",
    "epsilon": "epsilon",
    "momentum": "momentum",
}


def parse_problem(text: str, default_data: str = DATA_KINDS[0]) -> Problem:
    """Parses a problem string. Raises InputError unless the operator accepts the problem."""
    with blame(f"problem {text!r}"):
        word, *rest = text.split(":")
        require(word in _FORMS, f"it must start with one of {', '.join(_FORMS)}, not {word!r}")
        form, fields = _FORMS[word], Fields(rest)
        operator = form.operator
        x = ValueInfo(
            PRECISIONS[fields.word(tuple(PRECISIONS))], fields.integers("x", required=True)
        )
        _check_size("x", x)
        attributes = _read_attributes(operator, fields)
        data = fields.choice("data", DATA_KINDS) or default_data
        ports = form.read(operator, fields, x, attributes)
        fields.finish()

        inputs = tuple(ports.get(port.name) for port in operator.inputs)
        tensors = (*inputs, *operator.infer(attributes, inputs))
        for port, known in zip((*operator.inputs, *operator.outputs), tensors, strict=True):
            _check_size(port.name, known or ValueInfo())
        return Problem(operator, operator.parse_attributes(attributes), inputs, data)


def format_problem(
    operator: Operator, attributes: Attributes, inputs: Sequence[Array | None]
) -> str:
    """Returns the problem string of a node that received these inputs, without the defaults."""
    known = tuple(None if array is None else ValueInfo.of_array(array) for array in inputs)
    return problem_string(Problem(operator, attributes, known))


def problem_string(problem: Problem) -> str:
    operator = problem.operator
    word, form = next(item for item in _FORMS.items() if item[1].operator.name == operator.name)
    node = operator.bind(problem.attributes, problem.inputs)
    words = [word, _type_word(node[operator.inputs[0].name])]
    if "channels_last" in node.attributes:
        words.append(_LAYOUTS[node.attributes["channels_last"]])
    x = node["X"].shape if "X" in node.inputs else node["x_shape"].values
    words += [f"x={join(x or ())}", *form.write(node)]
    if node.attributes.get("training_mode"):
        words.append("training")
    for attribute in operator.attributes:
        value = node.attributes[attribute.name]
        if attribute.name in _PLAIN_FIELDS and value != attribute.default:
            words.append(f"{_PLAIN_FIELDS[attribute.name]}={join([value])}")
    if problem.data != DATA_KINDS[0]:
        words.append(f"data={problem.data}")
    return ":".join(words)


def _read_attributes(operator: Operator, fields: Fields) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for attribute in operator.attributes:
        name, key = attribute.name, _PLAIN_FIELDS.get(attribute.name)
        if name == "channels_last":
            attributes[name] = _LAYOUTS.index(fields.word(_LAYOUTS)) or None
        elif name == "training_mode":
            attributes[name] = int(fields.flag("training")) or None
        elif key and attribute.choices:
            attributes[name] = fields.choice(key, tuple(map(str, attribute.choices)))
        elif key:
            whole = attribute.kind == ir.AttributeType.INT
            values = fields.integers(key) if whole else fields.floats(key)
            require(values is None or len(values) == 1, f"{key} takes one value")
            attributes[name] = values[0] if values else None
    return attributes


def _check_size(name: str, known: ValueInfo) -> None:
    # An empty axis does not make the others free: tables and loops still follow them.
    count = math.prod(max(size, 1) for size in sizes_of(known))
    require(count <= LARGEST_TENSOR, f"{name} {show(sizes_of(known))} has over 2^32 elements")


def _type_word(known: ValueInfo) -> str:
    return _TYPE_WORDS.get(known.dtype or FLOAT32, "fp32")


def _listed(dtype: ir.DataType, values: Sequence[float]) -> ValueInfo:
    return ValueInfo(dtype, (len(values),), tuple(np.array(values, dtype.numpy()).tolist()))


def _read_conv(
    operator: Operator, fields: Fields, x: ValueInfo, attributes: dict[str, Any]
) -> dict[str, ValueInfo]:
    w, rank = fields.integers("w", required=True) or (), len(sizes_of(x)) - 2
    require(1 <= rank <= 3, f"x must have 3 to 5 sizes, not {rank + 2}")
    require(len(w) == rank + 2, f"w must have {rank + 2} sizes, as x has, not {len(w)}")
    attributes["strides"] = _per_axis(fields, "stride", rank)
    attributes["dilations"] = _per_axis(fields, "dilation", rank)
    if fields.peek("pad")[:1].isalpha():
        attributes["auto_pad"] = str(fields.choice("pad", _AUTO_PADS)).upper()
    else:
        attributes["pads"] = _per_axis(fields, "pad", rank, 2 * rank)
    last = attributes["channels_last"]
    ports = {"X": x, "W": ValueInfo(x.dtype, w), "x_shape": _listed(ir.DataType.INT64, sizes_of(x))}
    shared = {name: value for name, value in attributes.items() if name != "split_k"}
    (ports["dY"],) = CONV_FPROP.infer(shared, [x, ports["W"]])
    if operator is CONV_WGRAD:
        attributes["kernel_shape"] = w[1:-1] if last else w[2:]
        return ports

    def parameter_type(key: str) -> ir.DataType | None:
        word = fields.choice(key, tuple(dict.fromkeys((_type_word(x), "fp32"))))
        return PRECISIONS[word] if word else None

    ports["W"] = ValueInfo(parameter_type("wtype") or x.dtype, w)
    if bias_type := x.dtype if fields.flag("bias") else parameter_type("bias"):
        channels = w[0] if operator is CONV_FPROP else sizes_of(x)[-1 if last else 1]
        ports["B"] = ValueInfo(bias_type, (channels,))
    return ports


def _per_axis(fields: Fields, key: str, *counts: int) -> tuple[int, ...] | None:
    """Reads a list and repeats it to the last count, so one value serves all axes or both ends."""
    values = fields.integers(key)
    if values is None:
        return None
    allowed = " or ".join(map(str, sorted({1, *counts})))
    require(len(values) in (1, *counts), f"{key} takes {allowed} value(s), not {len(values)}")
    return values * (counts[-1] // len(values))


def _write_conv(node: Operands[ValueInfo]) -> Iterator[str]:
    data = next(iter(node.inputs.values()))
    conv = ConvProblem.of(node.attributes, len(sizes_of(data)) - 2)
    if "W" in node.inputs:
        yield f"w={join(sizes_of(node['W']))}"
    else:
        filters = conv.split("dY", node["dY"].shape)[1]
        channels = conv.per_group("input", conv.split("X", node["X"].shape)[1])
        yield f"w={join(conv.join(filters, channels, node.attributes['kernel_shape']))}"
    begins, ends = ([axis.pads[side] for axis in conv.axes] for side in (0, 1))
    for key, values, default in (
        ("stride", [axis.stride for axis in conv.axes], 1),
        ("pad", begins if begins == ends else begins + ends, 0),
        ("dilation", [axis.dilation for axis in conv.axes], 1),
    ):
        if set(values) != {default}:
            yield f"{key}={join(values if len(set(values)) > 1 else values[:1])}"
    if node.attributes["auto_pad"] != "NOTSET":
        yield f"pad={node.attributes['auto_pad'].lower()}"
    if "W" in node.inputs and _type_word(node["W"]) != _type_word(data):
        yield f"wtype={_type_word(node['W'])}"
    if "B" in node.inputs:
        word = _type_word(node["B"])
        yield "bias" if word == _type_word(data) else f"bias={word}"


def _read_nearest(
    operator: Operator, fields: Fields, x: ValueInfo, attributes: dict[str, Any]
) -> dict[str, ValueInfo]:
    scales, y = fields.floats("scales"), fields.integers("y")
    require((scales is None) != (y is None), "it needs exactly one of scales= and y=")
    ports = {"X": x, "x_shape": _listed(ir.DataType.INT64, sizes_of(x))}
    if scales is not None:
        ports["scales"] = _listed(FLOAT32, scales)
    if y is not None:
        ports["sizes"] = _listed(ir.DataType.INT64, y)
    (ports["dY"],) = NEAREST_INTERP.infer(attributes, [x, ports.get("scales"), ports.get("sizes")])
    return ports


def _write_nearest(node: Operands[ValueInfo]) -> Iterator[str]:
    if "scales" in node.inputs and (scales := node["scales"].values):
        yield f"scales={join(scales)}"
    else:
        y = node["dY"].shape if "dY" in node.inputs else node["sizes"].values
        yield f"y={join(y or ())}"


def _read_batch_norm(
    operator: Operator, fields: Fields, x: ValueInfo, attributes: dict[str, Any]
) -> dict[str, ValueInfo]:
    sizes = sizes_of(x)
    require(len(sizes) in RANKS, f"x must have 2 to 5 sizes, not {len(sizes)}")
    parameter = ValueInfo(FLOAT32, (sizes[-1 if attributes["channels_last"] else 1],))
    return {port.name: parameter for port in operator.inputs} | {"X": x, "dY": x}


@dataclasses.dataclass(frozen=True)
class _Form:
    operator: Operator
    # Takes the operator's own fields, adds to the attributes, and returns the inputs by port.
    read: Callable[[Operator, Fields, ValueInfo, dict[str, Any]], dict[str, ValueInfo]]
    write: Callable[[Operands[ValueInfo]], Iterator[str]] = lambda node: iter(())


_FORMS = {
    "fprop": _Form(CONV_FPROP, _read_conv, _write_conv),
    "dgrad": _Form(CONV_DGRAD, _read_conv, _write_conv),
    "wgrad": _Form(CONV_WGRAD, _read_conv, _write_conv),
    "nearest": _Form(NEAREST_INTERP, _read_nearest, _write_nearest),
    "nearest_grad": _Form(NEAREST_INTERP_GRAD, _read_nearest, _write_nearest),
    "batch_norm": _Form(BATCH_NORM_MIXED, _read_batch_norm),
    "batch_norm_grad": _Form(BATCH_NORM_MIXED_GRAD, _read_batch_norm),
}
