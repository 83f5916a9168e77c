"""ONNX's own node tests, from the installed package, as far as stock ORT runs them."""

import collections
import dataclasses
import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.loader import load_model_tests

import ortgrad
from ortgrad.graphs.runtime.runner import Runner, session_options


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    results: dict  # What stock ORT gives, by name.


def read_case(case):
    """Returns a model, its inputs and its outputs. Some onnx releases ship them as files."""
    if case.model is not None:
        model, groups = case.model, case.data_sets[0]
    else:
        folder = Path(case.model_dir)
        model = onnx.load(folder / "model.onnx")
        groups = [
            [
                _load(folder / f"test_data_set_0/{kind}_{index}.pb", value)
                for index, value in enumerate(values)
            ]
            for kind, values in (("input", model.graph.input), ("output", model.graph.output))
        ]
    return model, *([_as_value(item) for item in group] for group in groups)


def _load(path, value):
    kind = value.type.WhichOneof("value").removesuffix("_type").title()
    return getattr(onnx, f"{kind}Proto").FromString(path.read_bytes())


def _as_value(item):
    convert = {
        onnx.TensorProto: onnx.numpy_helper.to_array,
        onnx.SequenceProto: onnx.numpy_helper.to_list,
        onnx.OptionalProto: onnx.numpy_helper.to_optional,
    }.get(type(item))
    if convert:
        return convert(item)
    return item if item is None or isinstance(item, list) else np.asarray(item)


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: read_case(case) for case in load_model_tests(kind="node")}


@functools.cache
def _names_by_operator():
    """A case that holds a function's body counts towards that function."""
    found, cases = collections.defaultdict(list), all_cases()
    for name in cases:
        node = cases[name.partition("_expanded")[0]][0].graph.node[0]
        if not node.domain:
            found[node.op_type].append(name)
    return found


def cases_of(op_type, *, expanded=False, most=None):
    """Returns the operator's numeric cases that stock ORT runs, or so many spread over them.

    An `expanded` case holds the nodes of the operator's function body in its place.
    """
    names = [name for name in _names_by_operator()[op_type] if ("_expanded" in name) == expanded]
    count = min(len(names), most or len(names))
    groups = np.array_split(names, count) if count else ()
    found = (next(filter(None, (_run(str(n), op_type) for n in group)), None) for group in groups)
    return list(filter(None, found))


@functools.cache
def _run(name, op_type):
    """ORT lags behind ONNX, so a case that it refuses is tried at its operator's earlier opsets."""
    model, inputs, _ = all_cases()[name]
    values = (*model.graph.input, *model.graph.output)
    if any(value.type.tensor_type.elem_type == onnx.TensorProto.STRING for value in values):
        return None
    feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    (opset,) = (each for each in model.opset_import if not each.domain)
    for _ in range(1 if "_expanded" in name else 3):
        try:
            results = Runner(ir.from_proto(model), session_options(None, 1)).run_all(feeds)
            return Case(name, model, feeds, results)
        except ortgrad.InputError:
            opset.version = onnx.defs.get_schema(op_type, opset.version).since_version - 1
            if not _means_something(model.graph.node[0], opset.version):
                break
    return None


def _means_something(node, opset):
    """Whether that opset has the node's operator, and knows the choices that the node makes."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    known = onnx.defs.get_schema(node.op_type, opset).attributes
    return all(
        each.name in known and each.s.decode() in known[each.name].description
        for each in node.attribute
    )
