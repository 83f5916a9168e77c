"""A program as the last stage of a convolution, on every path that a convolution can take."""

import onnx_ir as ir
import pytest

from ortgrad.opset.core.errors import InputError
from ortgrad.opset.pointwise.program import ProgramBuilder
from support.data import BF16, F16, F32, ints, normal, sizes
from support.nodes import Node

pytestmark = pytest.mark.host_only


def steps_of(write):
    build = ProgramBuilder()
    return build.finish([write(build)], [ir.DataType.FLOAT]).attributes()["steps"]


SILU = steps_of(lambda op: op("Mul", op.input(0), op("Sigmoid", op.input(0))))
# This is exact on integers, and shows an element that is missed or visited twice.
AFFINE = steps_of(lambda op: op("Sub", op.constant(1), op("Add", op.input(0), op.input(0))))
LAST = {"channels_last": 1}
PATHS = {
    "whole pixels": ((2, 30, 31, 5), (24, 5, 1, 1), LAST),
    "blocks of columns": ((1, 3, 3, 8), (1100, 8, 1, 1), LAST),
    "small groups": ((1, 5, 6, 32), (32, 16, 1, 1), LAST | {"group": 2}),
    "large groups": ((1, 5, 6, 4), (128, 2, 1, 1), LAST | {"group": 2}),
    "two filters": ((1, 9, 9, 32), (2, 32, 1, 1), LAST),
    "depthwise": ((2, 9, 9, 208), (208, 1, 5, 5), LAST | {"group": 208}),
    "depthwise multiplier": ((1, 4, 4, 80), (160, 1, 2, 2), LAST | {"group": 80}),
    "channels first": ((2, 3, 6, 7), (5, 3, 2, 2), {}),
    "planes": ((2, 6, 5, 7), (6, 1, 3, 3), {"group": 6, "pads": [1] * 4}),
    "one element": ((1, 2, 1, 1), (1, 2, 1, 1), {}),
    "no elements": ((0, 2, 3, 3), (4, 2, 1, 1), {}),
}


@pytest.mark.parametrize("path", PATHS)
def test_each_result_is_activated_once(backend, path):
    x_shape, w_shape, attributes = PATHS[path]
    inputs = [ints(x_shape), ints(w_shape, seed=1), ints(w_shape[:1])]
    Node("FusedConvFprop", inputs, attributes | {"activation": AFFINE}).check(exact=True)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_the_bound_holds_in_both_directions(backend, dtype):
    x, w = normal((2, 7, 9, 16), dtype), normal((16, 16, 1, 1), seed=1)
    attributes = LAST | {"activation": SILU, "highest": 5.0}
    Node("FusedConvFprop", [x, w, None, x], attributes).check()
    Node("FusedConvDgrad", [x, w, sizes(*x.shape)], attributes).check()


def test_tiles_that_direct_sums_replace_are_activated_once(backend, monkeypatch):
    monkeypatch.setenv("ORTGRAD_PLAN_SEED", "1")
    x, w = normal((1, 16, 16, 16)), normal((16, 16, 3, 3), seed=1)
    x[0, 5, 5] *= 1000
    Node("FusedConvFprop", [x, w], LAST | {"activation": AFFINE}).check()


@pytest.mark.parametrize("leaf", [lambda op: op.input(1), lambda op: op.scalar(0)])
def test_other_inputs_are_refused(backend, leaf):
    node = Node(
        "FusedConvFprop", [ints((1, 2, 3)), ints((2, 2, 1))], {"activation": steps_of(leaf)}
    )
    for run in (node.ours, node.reference):
        with pytest.raises(InputError, match="reads only X0 and constants"):
            run()
