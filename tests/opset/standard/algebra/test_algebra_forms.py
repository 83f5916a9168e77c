"""Each operator in its several forms: its verdict, its decomposition and its gradient."""

import numpy as np
import pytest

import ortgrad
from support.forms import floats, form, run_by_name, verdict
from support.optimized import optimized, run

pytestmark = pytest.mark.host_only

RANDOM = np.random.default_rng(0)


def einsum(equation, *shapes):
    inputs = dict(zip("abcd", shapes, strict=False))
    return form(f'y = Einsum<equation="{equation}">({", ".join(inputs)})', **inputs)


def attention(body, opset=24, fed=None, **inputs):
    shapes = {"q": (2, 4, 3, 4), "k": (2, 2, 5, 4), "v": (2, 2, 5, 3)}
    return form(body, opset, fed, **shapes | inputs)


def scatter(name, reduction, indices, updates, axis=""):
    body = f'y = {name}<reduction="{reduction}"{axis}>(x, i, u)'
    return form(body, x=(3, 4), i=indices, u=updates)


# One query of each example sees no key at all.
MASK = (RANDOM.random((2, 1, 3, 5)) < 0.7) & (np.arange(3) != 1)[:, None]
REDUCTIONS = ("none", "add", "mul", "max", "min")

FORMS = [
    einsum("ij->ji", (2, 3)),
    einsum("ij", (2, 3)),
    einsum("ii", (3, 3)),
    einsum("iiji->ij", (2, 2, 3, 2)),
    einsum("...ii->...i", (2, 3, 3)),
    einsum("i,i", (4,), (4,)),
    einsum(",i->i", (), (4,)),
    einsum("j,i", (2,), (3,)),
    einsum("bA,Ac", (2, 3), (3, 4)),
    einsum("oi, bti -> bto", (5, 4), (2, 3, 4)),
    einsum("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
    einsum("bqnc,bnchw->bqnhw", (2, 3, 2, 4), (2, 2, 4, 2, 3)),
    einsum("...ij,...jk", (2, 1, 3, 4), (2, 5, 4, 2)),
    einsum("ijx,jky->ki", (2, 3, 2), (3, 4, 2)),
    einsum("ij,jk->ik", (2, 1), (3, 4)),
    einsum("abc,cbd->ad", (2, 3, 4), (4, 3, 2)),
    einsum("bi,oij,bj->bo", (2, 3), (4, 3, 5), (2, 5)),
    einsum("ij,jk,kl,li->", (2, 3), (3, 4), (4, 2), (2, 2)),
    attention("y = Attention(q, k, v)", 23),
    attention("y = Attention<is_causal=1, scale=0.3, softcap=1.5>(q, k, v)"),
    attention("y = Attention(q, k, v, m)", m=(3, 5)),
    attention("y = Attention<is_causal=1>(q, k, v, m)", fed={"m": MASK}),
    attention(
        "y = Attention(q, k, v, m)", fed={"m": np.where(MASK | MASK[:, :, :1], *floats(0, -3e38))}
    ),
    attention("y = Attention<is_causal=1>(q, k, v, , , , n)", fed={"n": np.array([2, 5])}),
    attention("y = Attention(q, k, v, m, , , n)", fed={"n": np.array([2, 4])}, m=(2, 4, 3, 5)),
    attention(
        "y, pk, pv, s = Attention<is_causal=1, qk_matmul_output_mode=3>(q, k, v, m, a, b)",
        m=(3, 7),
        a=(2, 2, 2, 4),
        b=(2, 2, 2, 3),
    ),
    attention(
        "y = Attention<q_num_heads=2, kv_num_heads=1>(q, k, v)",
        q=(2, 3, 8),
        k=(2, 5, 4),
        v=(2, 5, 3),
    ),
    form("y = RotaryEmbedding(x, c, s)", 23, x=(2, 2, 3, 4), c=(2, 3, 2), s=(2, 3, 2)),
    form(
        "y = RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=4>(x, c, s, p)",
        23,
        x=(2, 3, 12),
        c=(5, 2),
        s=(5, 2),
        p=[[0, 1, 2], [4, 4, 1]],
    ),
    *(scatter("ScatterND", each, [[2], [0], [2]], (3, 4)) for each in REDUCTIONS),
    *(scatter("ScatterElements", each, [[1, -1, 1]], (1, 3), ", axis=1") for each in REDUCTIONS),
    form("y = Scatter(x, i, u)", 9, x=(3, 2), i=[[2, 0]], u=(1, 2)),
    form("y = TensorScatter(x, u)", 24, x=(2, 4, 3), u=(2, 2, 3)),
    form(
        'y = TensorScatter<mode="circular">(x, u, i)', 24, x=(2, 2, 4, 3), u=(2, 2, 2, 3), i=[3, 1]
    ),
    form("y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)", x=(2, 4, 2), n=[3, 4]),
    form("y, i = TopK<axis=0, largest=0>(x, k)", x=(5, 3), k=[2]),
    form("y = ReduceProd<keepdims=0>(x)", x=(2, 3)),
    form("y = ReduceProd<axes=[0, 2]>(x)", 13, x=(2, 3, 2)),
    form("y = CumProd<exclusive=1, reverse=1>(x, a)", 26, x=(2, 4), a=np.array(-1)),
    form("y = Det(x)", x=(1, 1)),
    form("y = Det(x)", x=(2, 6, 6)),
    form("y = Mod<fmod=1>(a, b)", a=(3, 4), b=(4,)),
    form("y = DFT(x)", 17, x=(2, 8, 3, 1)),
    form("y = DFT<inverse=1>(x, n, a)", x=(6, 2, 2), n=np.array(8), a=np.array(0)),
    form("y = DFT<onesided=1>(x, n)", x=(2, 10, 1), n=np.array(8)),
    form("y = DFT<onesided=1>(x)", x=(2, 7, 1)),
    form("y = DFT<onesided=1, inverse=1>(x)", x=(2, 5, 2)),
    form("y = DFT<onesided=1, inverse=1>(x, n)", x=(2, 4, 2), n=np.array(7)),
    form("y = STFT(x, s, w)", 17, x=(2, 20, 1), s=np.array(3), w=(6,)),
    form("y = STFT(x, s, , n)", x=(2, 20, 1), s=np.array(4, np.int32), n=np.array(8, np.int32)),
    form("y = STFT<onesided=0>(x, s, , n)", x=(1, 12, 2), s=np.array(2), n=np.array(4)),
]
# These need the sizes of some axes to be fixed.
STATIC_FORMS = [
    form(
        'y, s = CausalConvWithState<activation="silu">(x, w, b, p)',
        27,
        x=(2, 3, 5),
        w=(3, 1, 4),
        b=(3,),
        p=(2, 3, 3),
    ),
    form(
        "y, s = LinearAttention<q_num_heads=4, kv_num_heads=2>(q, k, v, p, g, b)",
        27,
        q=(2, 3, 8),
        k=(2, 3, 4),
        v=(2, 3, 6),
        p=(2, 2, 2, 3),
        g=(2, 3, 4),
        b=(2, 3, 1),
    ),
]


@pytest.mark.parametrize("case", FORMS + STATIC_FORMS)
def test_its_bound_admits_ort_and_rejects_a_small_fault(case):
    case.check_verdict()


@pytest.mark.parametrize("case", FORMS + STATIC_FORMS)
def test_it_passes_as_a_training_step_runs_it(case):
    model, feeds = case.build(dynamic=any(case is each.values[0] for each in FORMS))
    results = run(optimized(model, training=True), feeds)
    names = [value.name for value in model.graph.output]
    assert verdict(model, feeds | dict(zip(names, results, strict=True))) == "pass"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", FORMS)
def test_its_gradient_matches_finite_differences(case, dynamic):
    case.check_gradient(dynamic=dynamic)


@pytest.mark.parametrize("case", STATIC_FORMS)
def test_its_gradient_needs_fixed_sizes(case):
    case.check_gradient(dynamic=False)
    with pytest.raises(ortgrad.InputError, match="is not fixed"):
        ortgrad.gradient(case.build(dynamic=True)[0], list(case.inputs))


@pytest.mark.parametrize("case", FORMS)
def test_it_passes_on_inputs_that_were_not_recorded(case):
    model, feeds = case.build()
    node = model.graph.node[-1]
    for name in (name for name in feeds if name not in case.fed):
        node.input[list(node.input).index(name)] = f"{name}_inexact"
        source = type(node)(op_type="Tanh", input=[name], output=[f"{name}_inexact"])
        model.graph.node.insert(0, source)
    assert verdict(model, feeds | run_by_name(model, feeds)) == "pass"
