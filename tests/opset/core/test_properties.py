"""Random shapes and attributes, on every instruction set, against both oracles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import strategies
from support.data import F32, TYPES, ints, normal, sizes
from support.nodes import Node, check_conv, conv_nodes

pytestmark = pytest.mark.usefixtures("backend")
types = st.sampled_from(TYPES)


@given(strategies.convolutions(), types, st.booleans(), st.sampled_from([0, 0, 1, 3]))
def test_strict_convolution_is_exact_on_integers(problem, dtype, master, split_k):
    x_shape, w_shape, attributes = problem
    x, w = ints(x_shape, dtype), ints(w_shape, F32 if master else dtype, seed=1)
    bias = ints(w_shape[:1], w.dtype)
    check_conv(x, w, bias=bias, make_dy=ints, split_k=split_k, **attributes)


@given(strategies.convolutions(), types)
def test_fast_convolution_is_within_its_bound(problem, dtype):
    x_shape, w_shape, attributes = problem
    x, w = normal(x_shape, dtype), normal(w_shape, seed=1)
    nodes = conv_nodes(x, w, make_dy=normal, math="fast", **attributes)
    nodes[1].inputs.append(normal([x_shape[-1 if attributes["channels_last"] else 1]]))
    for node in nodes:
        node.check(lowered=node.op_type == "ConvDgrad")


@given(strategies.convolutions(), st.integers(0, 2), st.integers(0, 2**30))
def test_a_nan_reaches_only_what_depends_on_it(problem, poisoned, place):
    x_shape, w_shape, attributes = problem
    x, w = ints(x_shape), ints(w_shape, seed=1)
    dy = conv_nodes(x, w, make_dy=ints, **attributes)[1].inputs[0]
    array = (x, w, dy)[poisoned]
    array.flat[place % array.size] = np.nan
    check_conv(x, w, dy, lowered=False, **attributes)


@given(strategies.resizes(), types)
def test_nearest_is_exact_on_integers(problem, dtype):
    x_shape, scales, y_sizes, attributes = problem
    forward = Node("NearestInterp", [normal(x_shape, dtype), scales, y_sizes], attributes)
    (y,) = forward.check(exact=True)
    inputs = [ints(y.shape, dtype), sizes(*x_shape), scales]
    Node("NearestInterpGrad", inputs, attributes).check(exact=True)


@given(strategies.batch_norms(), types, st.sampled_from([0, 3, 200]), st.floats(0, 1, width=32))
def test_batch_norm_is_within_its_bound(problem, dtype, offset, momentum):
    shape, channels, flags = problem
    x = (normal(shape) + offset).astype(dtype)
    scale, bias, mean, spread = (normal([channels], seed=seed) for seed in range(4))
    inputs = [x, scale, bias, mean + offset, spread**2]
    outputs = Node("BatchNormMixed", inputs, flags | {"momentum": momentum}).check()
    Node("BatchNormMixedGrad", [normal(shape, dtype, 1), x, scale, *outputs[3:]], flags).check()
