"""Validates all of ONNX's node tests that stock ORT runs, and plants faults in their outputs.

For one operator: pytest tests/opset/standard/test_conformance.py -k "[TopK]"
"""

import ml_dtypes
import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad.opset.core.numerics import is_float
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.table import STANDARD
from support.node_cases import cases_of

pytestmark = pytest.mark.host_only

# The cases in which ORT's result is wrong, with what is wrong. The validator must fail them.
ORT_IS_WRONG = {
    **dict.fromkeys(
        (
            f"test_attention_4d_with_past_and_present_qk_matmul_bias_{n}d_mask_causal"
            for n in (3, 4)
        ),
        "Its masked scores are the lowest finite float, where ONNX gives -Inf.",
    ),
    "test_mvn_zero_variance": "It leaves out ONNX's epsilon, and so divides zero by zero.",
    "test_averagepool_1d_dilations_same_lower": "It pads for the kernel without its dilation.",
    "test_averagepool_1d_dilations_same_upper": "It pads for the kernel without its dilation.",
}

# A result that is smaller than this may be the difference of larger ones, as a small loss is.
SMALLEST_SCALE = 0.1

# Without --all-node-tests, so many of an operator's cases get a fault, or run as its function body.
SAMPLE = 3

OPERATORS = [
    name
    for name in sorted({each.name for each in onnx.defs.get_all_schemas() if not each.domain})
    if name == "Dropout" or name not in STANDARD or Trait.RANDOM not in STANDARD[name].traits
]


def faults(report):
    """Describes each node that did not pass, and each output that failed."""
    nodes = [f"{n.name} {n.verdict}: {n.detail}" for n in report.nodes if n.verdict != "pass"]
    return nodes + [f"{each.name}: {each.detail}" for each in report.outputs if not each.ok]


@pytest.fixture
def most(request):
    return None if request.config.option.all_node_tests else SAMPLE


def test_the_cases_are_found():
    assert sum(len(cases_of(op_type)) for op_type in OPERATORS) > 1000


@pytest.mark.parametrize("op_type", OPERATORS)
def test_every_node_passes(op_type, most):
    found = {}
    for case in (*cases_of(op_type), *cases_of(op_type, expanded=True, most=most)):
        try:
            report = ortgrad.validate(case.model, case.feeds, device="cpu")
        except ortgrad.InputError as error:
            found[case.name] = [f"refused: {error}"]
            continue
        if case.name in ORT_IS_WRONG:
            assert report.first_failure, f"{case.name} no longer fails"
        elif faults(report):
            found[case.name] = faults(report)[:3]
    assert not found, "\n".join(f"{name}: {each}" for name, each in found.items())


def with_a_fault(array):
    """Yields copies with one element slightly wrong, at the start, the middle and the end.

    The fault is a thousandth of the largest element, or more in a narrow float type, since a layer
    may round to that several times. In integers and float8, it is the lowest bit.
    """
    for place in dict.fromkeys((0, array.size // 2, array.size - 1)):
        wrong = array.copy().reshape(-1)
        if is_float(array.dtype):
            sizes = np.abs(array.astype(np.float64))
            share = max(1e-3, 16 * float(ml_dtypes.finfo(array.dtype).eps))
            step = share * sizes[np.isfinite(sizes)].max(initial=SMALLEST_SCALE)
            value = float(wrong[place]) if np.isfinite(sizes.flat[place]) else 0
            wrong[place] = value - np.copysign(step, value)
        else:
            wrong.view(f"u{array.itemsize}")[place] ^= 1
        yield wrong.reshape(array.shape)


def is_named(case, output):
    """Whether a fault in the output fails its node. One of the three places may be at a tie."""
    node = next(node.name for node in case.model.graph.node if output in node.output)
    tensors = {name: each for name, each in case.results.items() if isinstance(each, np.ndarray)}
    return any(
        ortgrad.validate(case.model, case.feeds, trace=tensors | {output: wrong}).first_failure
        == node
        for wrong in with_a_fault(case.results[output])
    )


@pytest.mark.parametrize("op_type", OPERATORS)
def test_a_small_fault_is_named(op_type, most):
    missed = [
        f"{case.name}: {output}"
        for case in cases_of(op_type, most=most)
        if case.name not in ORT_IS_WRONG
        for output, array in case.results.items()
        if isinstance(array, np.ndarray) and array.size and not is_named(case, output)
    ]
    assert not missed
