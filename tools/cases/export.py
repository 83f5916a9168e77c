"""Builds test cases, with expected outputs from the float64 reference."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.convert.lower import lower
from ortgrad.graphs.files.models import INLINE_LIMIT, to_proto
from ortgrad.graphs.files.writing import check_distinct
from ortgrad.graphs.ir.single_node import by_port, single_node_model
from ortgrad.graphs.reference.evaluate import evaluate
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.memory import REFERENCE_BYTES, require_memory
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import show
from ortgrad.opset.problems.problem import Problem, sizes_of
from ortgrad.tools.cases.catalogue import Case
from ortgrad.tools.cases.files import case_files, check_replaceable, write_case
from ortgrad.tools.validate.feeds import complete_feeds


def export_cases(
    folder: Path, cases: Mapping[str, Case], *, standard: bool = False, seed: int = 0
) -> Iterator[Path]:
    """Write each case, and yield its folder.

    Whatever can be checked in advance is checked for all cases before the first is written.
    """
    check_distinct(
        (each for name in cases for each in case_files(f"case {name!r}", folder / name)), []
    )
    for name, case in cases.items():
        check_replaceable(folder / name)
        if isinstance(case.source, Problem):
            with blame(f"problem {name!r}"):
                _check_fits(case.source)
    for name, case in cases.items():
        try:
            model, inputs, outputs = _build(case, seed)
            write_case(folder / name, lower(model) if standard else model, inputs, outputs)
        except MemoryError as error:
            raise InputError(f"{name}: there is not enough memory for this case") from error
        yield folder / name


def _check_fits(problem: Problem) -> None:
    """Refuses a problem whose tensors exceed a .pb file, or whose reference exceeds memory."""
    operator = problem.operator
    tensors = (*problem.inputs, *operator.infer(problem.attributes, problem.inputs))
    for port, known in zip((*operator.inputs, *operator.outputs), tensors, strict=True):
        if known is not None and known.dtype is not None:
            sizes = sizes_of(known)
            fits = math.prod(sizes) * known.dtype.itemsize < INLINE_LIMIT
            require(
                fits, f"{port.name} {show(sizes)} is too large for a .pb file, of 2 GiB at most"
            )
    require_memory("its reference", problem.elements() * REFERENCE_BYTES)


def _build(case: Case, seed: int) -> tuple[onnx.ModelProto, dict[str, Array], dict[str, Array]]:
    if isinstance(problem := case.source, Problem):
        model = single_node_model(problem.operator, problem.attributes, problem.inputs)
        model.doc_string = case.summary
        arrays = problem.make_inputs(seed)
        inputs = by_port(problem.operator, arrays)
        exact = problem.operator.reference(problem.attributes, arrays)
    else:
        model = convert_model(problem()).model
        inputs, _ = complete_feeds(model.graph, {}, {}, seed)
        exact = list(evaluate(model, inputs).values())
    outputs = {}
    for value, array in zip(model.graph.outputs, exact, strict=True):
        assert value.name and value.dtype is not None
        with np.errstate(over="ignore"):
            outputs[value.name] = array.astype(value.dtype.numpy())
    return to_proto(model), inputs, outputs
