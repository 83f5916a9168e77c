"""A malformed Pointwise, Reduce or Noise is an error, in the library and in Python."""

import numpy as np
import onnx
import pytest
from onnx import helper

import ortgrad
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import INTERNAL_OPERATORS
from ortgrad.opset.pointwise.operators import port_inputs
from ortgrad.opset.pointwise.program import OPCODES, Program
from support.data import floats, ints, sizes
from support.models import bare_session, declare, model_of

pytestmark = pytest.mark.host_only

X, KEY, COPY = ints((2, 3)), sizes(1, 2), Program.identity().attributes()
INPUT, SCALAR, CONSTANT, ADD = map(OPCODES.index, ("Input", "Scalar", "Constant", "Add"))

# The operator, its inputs and attributes, and what the message must say.
MALFORMED = [
    ("Pointwise", [X], {"steps": None}, "steps is required"),
    ("Pointwise", [X], {"steps": [len(OPCODES), 0]}, "unknown opcode"),
    ("Pointwise", [X], {"steps": [-1, 0]}, "-1"),
    ("Pointwise", [X], {"steps": [INPUT, 0, ADD, 0]}, "ends in the middle of step 1"),
    ("Pointwise", [X], {"steps": [INPUT]}, "ends in the middle of step 0"),
    ("Pointwise", [X], {"steps": [INPUT, 0, ADD, 0, 1]}, "reads step 1, which is not before"),
    ("Pointwise", [X], {"steps": [INPUT, 12]}, "below 12"),
    ("Pointwise", [X], {"steps": [CONSTANT, 2**32]}, "below 4294967296"),
    ("Pointwise", [X], {"steps": [INPUT, 0] * 257}, "at most 256 steps"),
    ("Pointwise", [X], {"steps": [INPUT, 1]}, "reads X1, which is missing"),
    ("Pointwise", [X], {"steps": [SCALAR, 0]}, "needs 1 scalars, but has 0"),
    ("Pointwise", port_inputs([X], floats(1)), {"steps": [SCALAR, 1]}, "needs 2 scalars"),
    ("Pointwise", port_inputs([X], X), {}, "scalars must have shape"),
    ("Pointwise", port_inputs([X], KEY), {}, "scalars must be float32"),
    ("Pointwise", [X], {"results": [1]}, "names step 1"),
    ("Pointwise", [X], {"results": [0] * 7, "types": [1] * 7}, "1 to 6 results"),
    ("Pointwise", [X], {"types": [1, 1]}, "one item for each result"),
    ("Pointwise", [X], {"types": [7]}, "not ONNX type 7"),
    ("Pointwise", [X.astype(np.float64)], {}, "X0 must be .* not float64"),
    ("Pointwise", [X, ints((2,))], {}, "do not broadcast"),
    ("Reduce", [X], {"results": [0, 0], "types": [1, 1]}, "one result"),
    ("Reduce", [X], {"axes": [2]}, "axis 2 is out of range"),
    ("Reduce", [X], {"axes": [1, -1]}, "twice"),
    ("Reduce", [X], {"kind": "min"}, "kind must be one of"),
    ("Reduce", [X], {"keepdims": 2}, "keepdims"),
    ("Reduce", port_inputs([X], None, sizes(2)), {}, "does not broadcast"),
    ("Reduce", port_inputs([X], None, sizes(1, 2, 3)), {}, "does not broadcast"),
    ("Reduce", port_inputs([X], None, sizes(3)), {"axes": [0]}, "cannot both"),
    ("Noise", [sizes(1), KEY], {}, r"key must have shape \[2\]"),
    ("Noise", [floats(1, 2), KEY], {}, "key must be int64"),
    ("Noise", [KEY, sizes(-1)], {}, "negative"),
    ("Noise", [KEY, KEY], {"stream": -1}, "stream must be at least 0"),
]


def run_unchecked(op_type, inputs, attributes, outputs=("y",)):
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
    node = helper.make_node(
        op_type, names, outputs, "culprit", domain=INTERNAL_DOMAIN, **attributes
    )
    model = model_of(node, [declare(name, array) for name, array in feeds.items()])
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    bare_session(model, ours=True).run(None, feeds)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "cause"), MALFORMED)
def test_both_sides_name_the_cause(op_type, inputs, attributes, cause):
    attributes = attributes if op_type == "Noise" else COPY | attributes
    with pytest.raises(Exception, match=f"{op_type} node 'culprit': .*{cause}"):
        run_unchecked(op_type, inputs, attributes)
    known = [None if array is None else ValueInfo.of_array(array) for array in inputs]
    with pytest.raises(ortgrad.InputError, match=cause):
        INTERNAL_OPERATORS[op_type].infer(attributes, known)


def test_the_model_must_declare_the_programs_type():
    with pytest.raises(Exception, match="Y0 must be bfloat16, not float32"):
        run_unchecked("Pointwise", [X], Program.identity(onnx.TensorProto.BFLOAT16).attributes())


def test_each_output_needs_a_result():
    with pytest.raises(Exception, match="at most 1 outputs, not 2"):
        run_unchecked("Pointwise", [X], COPY, ["y", "z"])
