"""Each standard operator's bound admits ORT's result, and not one that is slightly off."""

import numpy as np
import pytest

import ortgrad
from support.data import floats, normal, sizes
from support.models import parse
from support.tracing import trace_of

pytestmark = pytest.mark.host_only

SHAPE = (2, 6, 9, 8)
UNARY = """
    Abs Ceil Cos Elu Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish
    LeakyRelu LogSoftmax Mish Neg ReduceL1 ReduceL2 ReduceMax ReduceMin ReduceSumSquare Relu Round
    Selu Sigmoid Sign Sin Softmax Softplus Softsign Tanh ThresholdedRelu
"""
BINARY = ("Add", "Div", "Max", "Mean", "Min", "Mul", "PRelu", "Sub", "Sum")
BODIES = [
    *(f"y = {op_type}(a)" for op_type in UNARY.split()),
    *(f"y = {op_type}(a, other)" for op_type in BINARY),
    *(f"p = Exp(a) y = {op_type}(p)" for op_type in ("Log", "Reciprocal", "Sqrt")),
    "p = Exp(a) y = Pow(p, other)",
    "y = Mul(a, a)",
    "y = Clip(a, , half)",
    "y = ReduceMean(a, axes)",
    "p = Abs(a) y = ReduceSum(p, axes)",
    "p = Abs(a) y = CumSum(p, three)",
    "y = MatMul(a, matrix)",
    "f = Flatten<axis=3>(a) y = Gemm<alpha=-0.5, beta=2.0, transB=1>(f, matrix, eight)",
    "y = MaxPool<kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], dilations=[1, 2]>(a)",
    "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(a)",
    "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(a)",
    'y = Resize<mode="linear">(a, , scales)',
    "y = InstanceNormalization(a, six, six)",
    "y = GroupNormalization<num_groups=2>(a, six, six)",
    "y, mean, inv_std = LayerNormalization(a, eight, eight)",
    "t = Transpose(a) y = Concat<axis=1>(t, t)",
    "y = Dropout(a)",
]


def build(body):
    constants = {
        "other": normal(SHAPE, seed=1),
        "matrix": normal((8, 8)),
        "six": normal((6,)),
        "eight": normal((8,)),
        "half": np.float32(0.5).reshape(()),
        "three": np.array(3),
        "axes": sizes(2, 3),
        "scales": floats(1, 1, 2, 1.5),
    }
    used = {name: np.asarray(array) for name, array in constants.items() if name in body}
    model = parse(f"(float[2, 6, 9, 8] x) => (float y) {{a = Add(x, x) {body}}}", **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("body", BODIES)
def test_bound_admits_ort_and_rejects_a_thousandth(body):
    model = build(body)
    trace = trace_of(model, {"x": normal(SHAPE)})
    assert {node.verdict for node in ortgrad.validate(model, trace=trace).nodes} == {"pass"}
    report = ortgrad.validate(model, trace=trace | {"y": trace["y"] * np.float32(1.001)})
    assert [node.verdict for node in report.nodes][-1] == "fail"


@pytest.mark.parametrize("body", BODIES)
def test_bound_allows_for_an_input_that_was_rounded_unseen(body):
    model = build(f"b = Sigmoid(a) c = Mul(a, b) {body.replace('(a', '(c').replace(' a)', ' c)')}")
    trace = trace_of(model, {"x": normal(SHAPE)}, bf16=True)
    report = ortgrad.validate(model, trace={name: trace[name] for name in "xay"}, precision="bf16")
    assert report.nodes[-1].verdict == "pass"
