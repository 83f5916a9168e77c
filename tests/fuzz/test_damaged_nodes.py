"""A damaged node gives the reference's result or an error that names it, through a real session."""

import math
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import ortgrad
from fuzz.damage import damage_node
from fuzz.seeds import valid_case
from ortgrad.graphs.runner import Runner, session_options
from ortgrad.kernels.library import supported_instruction_sets
from ortgrad.opset.memory import machine_memory
from ortgrad.opset.table import ALL_OPERATORS
from ortgrad.tools.compare import compare
from support.models import declare, model_of

NAME = "culprit"
MOST_ELEMENTS = 2**18
LONGEST_AXIS = 2**12
# The library may refuse these although they have a meaning.
STATED_LIMITS = r"too large|must lie between|memory"


def build(case, static):
    names = ["" if array is None else f"in{index}" for index, array in enumerate(case.inputs)]
    feeds = {name: array for name, array in zip(names, case.inputs, strict=True) if name}
    outputs = [f"out{index}" if wanted else "" for index, wanted in enumerate(case.outputs)]
    domain = case.operator.domain
    node = helper.make_node(case.op_type, names, outputs, NAME, domain=domain, **case.attributes)
    model = model_of(node, [declare(n, a, () if static else range(9)) for n, a in feeds.items()])
    if case.op_type in ("Pointwise", "Reduce"):  # ORT takes their output types from the model.
        for output in model.graph.output:
            output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model, feeds


def expected_outputs(case):
    """What Python's shape rule says of the outputs, or None if it refuses the node."""
    try:
        outputs = case.infer()
    except ortgrad.InputError:
        return None
    floats = (each.name for each in case.operator.attributes if each.kind == ir.AttributeType.FLOAT)
    if any(isinstance(case.attributes.get(name), int) for name in floats):
        return None  # Python's functions take an integer for a float, but a node may not.
    ports = list(zip(case.operator.outputs, [*case.outputs, *[False] * 9], strict=False))
    complete = all(wanted or port.optional for port, wanted in ports)
    return outputs if complete and len(case.outputs) <= len(outputs) else None


def is_slow(outputs):
    """Valid, but too much work to try: large, yet not so large that it must be refused."""
    counts = [math.prod(output.shape) for output in outputs]
    return MOST_ELEMENTS < max(counts) <= machine_memory()


def check_results(case, outputs, results):
    wanted = [index for index, flag in enumerate(case.outputs) if flag]
    assert [result.shape for result in results] == [outputs[index].shape for index in wanted]
    if not any(result.size for result in results):
        return "empty"
    lengths = [size for array in case.inputs if array is not None for size in array.shape]
    lengths += [n for name in ("pads", "dilations") for n in case.attributes.get(name, ())]
    lengths += case.attributes.get("kernel_shape", ())
    if max(lengths, default=0) > LONGEST_AXIS:
        return "right shape"  # The reference pads its inputs, and would not fit in memory.
    values = case.operator.reference(case.attributes, case.inputs)
    bounds = case.operator.bounds(case.attributes, case.inputs, values)
    for index, result in zip(wanted, results, strict=True):
        comparison = compare(result, values[index], bounds[index])
        assert comparison.ok, f"output {index} {comparison.detail}"
    return "right"


def attempt(random, op_type, monkeypatch):
    case = damage_node(random, valid_case(random, op_type))
    monkeypatch.setenv("ORTGRAD_ISA", random.choice(supported_instruction_sets()))
    outputs = expected_outputs(case)
    if outputs is not None and is_slow(outputs):
        return "left out"
    # Mostly with none of our Python in the way, as from C.
    bare, threads = random.random() < 0.75, random.choice([1, 1, 1, 2])
    model, feeds = build(case, static=random.random() < 0.5)
    try:
        if bare:
            options = session_options("cpu", threads)
            options.enable_cpu_mem_arena = False  # So that AddressSanitizer sees each tensor's end.
            session = Runner(ir.from_proto(model), options)
        else:
            session = ortgrad.InferenceSession(model, device="cpu", threads=threads)
        results = session.run(None, feeds)
    except ortgrad.InputError as error:
        assert NAME in str(error), f"{case}: {error}"
        assert outputs is None or re.search(STATED_LIMITS, str(error)), f"{case}: {error}"
        return "refused"
    assert outputs is not None, f"{case} was accepted"
    try:
        with np.errstate(all="ignore"):
            return check_results(case, outputs, results)
    except Exception as error:
        error.add_note(str(case))
        raise


@pytest.mark.parametrize("op_type", ALL_OPERATORS)
def test_a_damaged_node(op_type, fuzz, monkeypatch):
    outcomes = fuzz(lambda random: attempt(random, op_type, monkeypatch), 1 / len(ALL_OPERATORS))
    assert outcomes["right"] and outcomes["refused"]
