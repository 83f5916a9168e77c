"""GatherRows and FusedTranspose, against NumPy."""

import random

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from fuzz.seeds import valid_case
from ortgrad.graphs.ir.single_node import by_port
from ortgrad.opset.copies.transpose import FUSED_TRANSPOSE
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.shapes import ValueInfo
from support.data import normal, sizes
from support.models import bare_session
from support.nodes import Node

pytestmark = pytest.mark.host_only


def gather(x, rows, x_shape, y_shape, z=None):
    return Node("GatherRows", [x, sizes(*rows), z], {"x_shape": x_shape, "y_shape": y_shape})


@pytest.mark.parametrize("op_type", ["GatherRows", "FusedTranspose"])
def test_random_nodes(backend, op_type):
    for seed in range(4):
        case = valid_case(random.Random(seed), op_type)
        Node(case.op_type, case.inputs, case.attributes).check(exact=True, lowered=seed < 2)


def test_rows_are_gathered_within_each_example():
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    (y,) = gather(x, [2, -1], [1, 3, 2], [2, 2]).check(exact=True)
    assert y.tolist() == [[4, 5], [0, 0], [10, 11], [0, 0]]


def test_an_example_of_several_tasks():
    rows, x = np.random.default_rng(0).permutation(700), normal((2, 700, 24))
    (y,) = gather(x, rows, [1, 700, 24], [1, 700, 24], z=x).ours()
    np.testing.assert_array_equal(y, x[:, rows] + x)


@pytest.mark.parametrize(
    "side", [3, 70, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 4, 5))]
)
def test_transposes_of_several_tiles(backend, side):
    for shape in ((2, side, 2101), (2, 2101, side)):
        for given, made, code in (
            (np.float32, ml_dtypes.bfloat16, 16),
            (np.float16, np.float32, 1),
        ):
            x = normal(shape).astype(given)
            (y,) = Node("FusedTranspose", [x], {"perm": [0, 2, 1], "types": [code]}).ours()
            assert y.tobytes() == x.transpose(0, 2, 1).astype(made).tobytes()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (gather(normal((2, 3, 2)), [3], [1, 3, 2], [1, 2]), "rows must lie between -1 and 2"),
        (gather(normal((2, 3, 2)), [-2], [1, 3, 2], [1, 2]), "rows must lie between -1 and 2"),
        (gather(normal((3, 3, 2)), [0], [2, 3, 2], [1, 2]), "X must be examples of"),
        (gather(normal((2, 3, 2)), [0], [1, 3, 2], [1, 2], normal((3, 2))), "Z must have shape"),
    ],
)
def test_rows_that_do_not_fit_are_refused(node, message):
    with pytest.raises(InputError, match=message):
        node.reference()
    with pytest.raises((Fail, InvalidArgument, RuntimeException), match=message):
        bare_session(node.model(), 1, ours=True).run(None, by_port(node.operator, node.inputs))


def test_an_axis_far_beyond_the_rank_is_refused_at_once():
    with pytest.raises(InputError, match="must exchange the last two groups"):
        FUSED_TRANSPOSE.infer(
            {"perm": [0, 2**62, 1], "types": [1]}, [ValueInfo(FLOAT32, (1, 2, 3))]
        )
