"""Relatives of the exported models, with dynamic batch and image sizes, from end to end."""

import numpy as np
import pytest

import ortgrad
from support.data import floats, normal
from support.gradients import check_gradient
from support.models import parse

pytestmark = pytest.mark.host_only

SAME = "pads=[1, 1, 1, 1]"


def weights(**shapes):
    return {name: normal(shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}


def detector():
    """A split bottleneck, pyramid pooling, an upsampled neck, and one box head for two scales."""
    pool = f"MaxPool<kernel_shape=[3, 3], {SAME}>"
    text = f"""(float[N, 3, H, W] x) => (float[N, 2, ?, 1] boxes, float[N, 2, ?] scores) {{
        a = Conv<{SAME}>(x, stem) n = BatchNormalization(a, scale, shift, mean, var)
        g = Sigmoid(n) s = Mul(n, g)
        left, right = Split<axis=1, num_outputs=2>(s)
        b = Conv<{SAME}>(right, inner) l = LeakyRelu<alpha=0.1>(b) r = Add(l, right)
        fine = Concat<axis=1>(left, r)
        d = Conv<strides=[2, 2], {SAME}>(fine, down)
        p = {pool}(d) q = {pool}(p) pyramid = Concat<axis=1>(d, p, q)
        coarse = Conv(pyramid, squeeze)
        up = Resize<mode="nearest">(coarse, , twice) neck = Add(up, fine)
        h1 = Conv(neck, head, bias) h2 = Conv(coarse, head, bias)
        f1 = Reshape(h1, flat) f2 = Reshape(h2, flat) cells = Concat<axis=2>(f1, f2)
        sides, logits = Split<axis=1>(cells, parts)
        grid = Reshape(sides, bins) turned = Transpose<perm=[0, 1, 3, 2]>(grid)
        odds = Softmax(turned) boxes = MatMul(odds, steps)
        scores = Sigmoid(logits)
    }}"""
    filters = weights(stem=(4, 3, 3, 3), inner=(2, 2, 3, 3), down=(2, 4, 3, 3), head=(8, 4, 1, 1))
    others = weights(squeeze=(4, 6, 1, 1), bias=(8,), scale=(4,), shift=(4,), mean=(4,))
    steps = floats(0, 1, 2).reshape(3, 1)
    lists = {"flat": [0, 8, -1], "parts": [6, 2], "bins": [0, 2, 3, -1]}
    constants = {name: np.array(items) for name, items in lists.items()}
    constants |= {"twice": floats(1, 1, 2, 2), "steps": steps, "var": floats(1, 2, 3, 4)}
    return parse(text, **filters, **others, **constants)


def style_transfer():
    """Reflection padding, instance norm, a residual block and a transposed convolution."""
    text = f"""(float[N, 3, H, W] x) => (float[N, 3, ?, ?] y) {{
        p = Pad<mode="reflect">(x, border) a = Conv<strides=[2, 2]>(p, w1)
        n = InstanceNormalization(a, scale1, shift1) r = Relu(n)
        q = Pad<mode="reflect">(r, border) b = Conv(q, w2)
        m = InstanceNormalization(b, scale2, shift2) s = Add(m, r)
        u = ConvTranspose<strides=[2, 2], output_padding=[1, 1], {SAME}>(s, w3, bias)
        y = Tanh(u)
    }}"""
    filters = weights(w1=(4, 3, 3, 3), w2=(4, 4, 3, 3), w3=(4, 3, 3, 3))
    vectors = weights(scale1=(4,), shift1=(4,), scale2=(4,), shift2=(4,), bias=(3,))
    return parse(text, border=np.array([0, 0, 1, 1] * 2), **filters, **vectors)


@pytest.mark.parametrize("network", [detector, style_transfer])
@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (1, 3, 6, 4)])
def test_finite_differences(network, shape):
    result, *_ = check_gradient(network(), {"x": normal(shape)}, together=shape[0] == 1)
    filters = {tensor.name for tensor in network().graph.initializer if len(tensor.dims) == 4}
    assert {f"{name}_grad" for name in filters} <= {value.name for value in result.graph.output}


@pytest.mark.parametrize(("network", "precision"), [(detector, None), (style_transfer, "bf16")])
def test_every_node_is_validated(network, precision):
    options = {"shapes": {"x": [2, 3, 4, 6]}, "precision": precision, "device": "cpu"}
    report = ortgrad.validate(network(), backward=True, **options)
    assert [node for node in report.nodes if node.verdict != "pass"] == []
