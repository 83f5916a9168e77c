"""ORT's own float operators, one node at a time: reference, bound, parts, kernels and gradient."""

import dataclasses

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

import ortgrad
from ortgrad.graphs.convert.api import map_model
from ortgrad.graphs.reference.evaluate import evaluate
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.records.contrib import RECORDS, legacy
from ortgrad.opset.standard.schemas import MICROSOFT, has_cpu_kernel
from support.gradients import check_gradient
from support.models import declare, model_of, run_stock
from support.optimized import assert_close, optimized, run


@dataclasses.dataclass
class Case:
    """Of the inputs, a tuple is the shape of random floats, and a list holds int32 values."""

    op_type: str
    inputs: tuple
    attributes: dict
    outputs: tuple = ("y",)
    label: str = ""
    on_cpu: bool = True  # Whether ORT's CPU kernel, if there is one, takes this form.

    @property
    def domain(self):
        return next(each.domain for each in FUSED if each.name == self.op_type)

    @property
    def runs_in_ort(self):
        return self.on_cpu and has_cpu_kernel(self.op_type, self.domain)

    def build(self, opset=17, *, dynamic=False):
        """Returns the model and its feeds. With `dynamic`, the first input's batch is."""
        random, feeds = np.random.default_rng(0), {}
        names = ["" if item is None else f"x{at}" for at, item in enumerate(self.inputs)]
        for name, item in zip(names, self.inputs, strict=True):
            if isinstance(item, tuple):
                feeds[name] = random.uniform(-1.5, 1.5, item).astype(np.float32)
            elif name:
                feeds[name] = item if isinstance(item, np.ndarray) else np.array(item, np.int32)
        node = helper.make_node(
            self.op_type, names, self.outputs, "example", domain=self.domain, **self.attributes
        )
        inputs = [declare(*each, [0] * (dynamic and each[0] == "x0")) for each in feeds.items()]
        model = model_of(node, inputs, 9 if self.op_type in LEGACY else opset)
        results = evaluate(ir.from_proto(model), feeds)
        for value in model.graph.output:
            result = results[value.name]
            value.CopyFrom(declare(value.name, like_ort(result), range(result.ndim * dynamic)))
        return model, feeds


def like_ort(array):
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def case(op_type, *inputs, outputs="y", label="", on_cpu=True, **attributes):
    return Case(op_type, inputs, attributes, tuple(outputs.split(",")), label, on_cpu)


def conv(activation, *parameters, z=None):
    listed = {"activation_params": parameters} if parameters else {}
    given = {"activation": activation, "pads": [1, 0, 1, 0], "group": 2, **listed}
    return case("FusedConv", (2, 4, 3, 4), (6, 2, 3, 2), (6,), z, label=activation, **given)


def gemm(activation, **parameters):
    given = {f"activation_{name}": value for name, value in parameters.items()}
    given |= {"activation": activation, "transB": 1, "alpha": 0.5, "beta": 2.0}
    return case("FusedGemm", (3, 4), (5, 4), (5,), label=activation, **given)


def attention(label, *more, **given):
    return case("Attention", X, (8, 24), (24,), *more, label=label, num_heads=2, **given)


def multi_head(label, *inputs, **given):
    return case("MultiHeadAttention", *inputs, label=label, num_heads=2, **given)


def rotary(label, x, ids, pairs, **given):
    ids = np.array(ids, np.int64)
    return case("RotaryEmbedding", x, ids, (7, pairs), (7, pairs), label=label, **given)


def grouped(label, count, room, lengths, *more, packed=False, **given):
    new = [(2, count, 128), None, None] if packed else [(2, count, 64), *[(2, count, 32)] * 2]
    past, last = [room and (2, 2, room, 16)] * 2, [each - 1 for each in lengths]
    given |= {"num_heads": 4, "kv_num_heads": 2, "outputs": "y,keys,values", "label": label}
    return case("GroupQueryAttention", *new, *past, last, max(lengths), *more, **given)


FUSED = [record for record in RECORDS if Trait.FUSED in record.traits]
LEGACY = {record.name for record in legacy.RECORDS}
X, KEYS, IMAGE = (2, 3, 8), (2, 5, 8), (2, 3, 4, 6)
IDS, SEGMENTS, MASK = [[1, 4, 0], [2, 2, 3]], [[0, 1, 1], [0, 0, 1]], [[1, 1, 0], [1, 0, 0]]
TABLES = (7, 8), (7, 8)

CASES = [
    case("Gelu", X),
    case("BiasGelu", X, (8,)),
    case("FastGelu", X),
    case("FastGelu", X, (8,), label="bias"),
    case("QuickGelu", X),
    case("BiasAdd", X, (8,), X),
    case("BiasSplitGelu", X, (8,)),
    case("BiasSoftmax", IMAGE, (2, 1, 1, 6), axis=3, is_inner_broadcast=1),
    case("BiasSoftmax", IMAGE, (3, 4, 6), axis=2, is_inner_broadcast=0, label="two axes"),
    case("BiasDropout", X, (8,), X),
    conv("Relu"),
    conv("Relu", z=(2, 6, 3, 3)),
    conv("Sigmoid"),
    conv("Tanh"),
    conv("LeakyRelu", 0.2),
    conv("Clip", -0.5, 2.0),
    conv("HardSigmoid", 0.3, 0.4),
    case("FusedConv", (2, 3, 5), (4, 3, 2), activation="HardSwish", on_cpu=False, label="1d"),
    case("FusedConv", (2, 3, 5), (4, 3, 2), activation="Silu", on_cpu=False, label="Silu"),
    case("NhwcConv", IMAGE, (5, 2, 3, 6), (5,), strides=[1, 2]),
    case("NhwcFusedConv", IMAGE, (5, 6, 2, 3), None, (2, 2, 2, 5), activation="Relu", on_cpu=False),
    *map(gemm, ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
    *(gemm(name, alpha=0.3) for name in ("Celu", "Elu", "LeakyRelu", "ThresholdedRelu")),
    *(gemm(name, alpha=0.3, beta=0.6) for name in ("HardSigmoid", "ScaledTanh")),
    gemm("ParametricSoftplus", alpha=0.3, beta=0.6),
    gemm("Selu", alpha=0.3, gamma=1.5),
    case("FusedMatMul", X, (8, 5), alpha=0.25),
    case("FusedMatMul", X, (2, 5, 3), transA=1, transB=1, label="both"),
    case("FusedMatMul", (3,), X, transA=1, label="vector"),
    case("FusedMatMul", IMAGE, (3, 4, 6, 5), transBatchA=1, label="batch A"),
    case("FusedMatMul", IMAGE, (5, 3, 4, 2), transA=1, transB=1, transBatchA=1, transBatchB=1),
    case("TransposeMatMul", X, KEYS, transB=1),
    case("GemmFastGelu", X, (8, 5), (5,)),
    case("SimplifiedLayerNormalization", X, (8,)),
    case("SimplifiedLayerNormalization", X, (3, 8), axis=1, outputs="y,inverse", label="two axes"),
    case("SkipLayerNormalization", X, X, (8,), (8,)),
    case("SkipLayerNormalization", X, (3, 8), (8,), None, (8,), outputs="y,,,sum", label="sum"),
    case("SkipSimplifiedLayerNormalization", X, X, (8,), (8,), outputs="y,,,sum"),
    case(
        "EmbedLayerNormalization",
        *(IDS, SEGMENTS, (5, 8), (4, 8), (2, 8), (8,), (8,), MASK),
        outputs="y,lengths,sum",
    ),
    case(
        "EmbedLayerNormalization",
        *(IDS, None, (5, 8), (4, 8), None, (8,), (8,), None, [[3, 1, 2]]),
        outputs="y,lengths",
        label="positions",
    ),
    case("GroupNorm", IMAGE, (6,), (6,), groups=2, activation=1),
    case("GroupNorm", (2, 6, 3, 4), (6,), (6,), groups=3, activation=0, channels_last=0),
    case("SkipGroupNorm", IMAGE, (6,), (6,), (2, 6), (6,), groups=3, activation=1, outputs="y,sum"),
    attention("plain"),
    attention("ends", [2, 1], mask_filter_value=float(np.finfo(np.float32).min)),
    attention("ends and starts", [3, 2, 1, 0]),
    attention("packed ends", [2, 3, 0, 3, 6, 0, 3, 6]),
    attention("raw mask", MASK, scale=0.7),
    attention("mask of rank 3", [np.tri(3, dtype=int).tolist(), np.eye(3, dtype=int).tolist()]),
    attention("bias", None, None, (2, 2, 3, 3)),
    attention("causal", MASK, unidirectional=1),
    attention("past", [[0, 1, 1, 1, 1]] * 2, (2, 2, 2, 2, 4), unidirectional=1, outputs="y,both"),
    case("Attention", X, (8, 14), (14,), num_heads=2, qkv_hidden_sizes=[4, 4, 6], label="widths"),
    multi_head("cross", X, KEYS, (2, 5, 4), (20,), [4, 2]),
    multi_head("bias", X, X, X, None, MASK, (1, 2, 3, 3), unidirectional=1),
    multi_head("cache", X, (2, 2, 5, 4), (2, 2, 5, 4), (24,)),
    multi_head(
        "past",
        *(X, X, X, (24,), None, None, (2, 2, 2, 4), (2, 2, 2, 4)),
        unidirectional=1,
        outputs="y,keys,values",
    ),
    multi_head("packed", (2, 3, 2, 3, 4), None, None, (24,), on_cpu=False),
    multi_head("packed keys", X, (2, 5, 2, 2, 4), on_cpu=False),
    rotary("halves", X, IDS, 2),
    rotary("interleaved", (2, 2, 3, 4), [2], 2, interleaved=1),
    rotary("partial", (2, 3, 12), IDS, 2, num_heads=2, rotary_embedding_dim=4),
    grouped("prompt", 3, None, [3, 2]),
    grouped("token", 1, 3, [4, 2], *TABLES, do_rotary=1, packed=True),
    grouped("buffer", 3, 5, [3, 3], *TABLES, do_rotary=1, rotary_interleaved=1, softcap=2.0),
    grouped("ids", 1, 3, [4, 3], *TABLES, np.array([[5], [1]]), (2, 1, 1, 4), do_rotary=1),
    grouped("window", 4, None, [4, 4], local_window_size=2, smooth_softmax=1),
    grouped("sink", 3, None, [3, 3], None, None, None, None, (4,)),
    case("Affine", X, alpha=2.0, beta=-1.0),
    case("Scale", X, scale=0.3),
    case("ScaledTanh", X, alpha=2.0, beta=0.5),
    case("ParametricSoftplus", X, alpha=2.0, beta=0.5),
    case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, -2.0, 3.0]),
    case("Crop", IMAGE, border=[1, 2, 2, 0]),
    case("Crop", IMAGE, border=[1, 2, 0, 0], scale=[1, 3], label="size"),
]
# Its limits are fed, which no Slice of its opset takes, so it has no parts.
ALL = [*CASES, case("DynamicSlice", IMAGE, [1, -3], [9, -1], [1, 3])]


def each_of(cases):
    labels = [f"{each.op_type} {each.label}".strip() for each in cases]
    return pytest.mark.parametrize("example", list(cases), ids=labels)


def verdicts(model, trace):
    return [(node.name, node.verdict) for node in ortgrad.validate(model, trace=trace).nodes]


def assert_matches_reference(model, feeds, results, tolerance):
    for expected, got in zip(evaluate(ir.from_proto(model), feeds).values(), results, strict=True):
        assert_close(got, expected, tolerance)


@pytest.mark.host_only
def test_every_fused_operator_has_a_case():
    assert {each.op_type for each in ALL} == {record.name for record in FUSED}


@pytest.mark.host_only
@each_of(ALL)
def test_its_bound_admits_ort_and_rejects_a_fault_in_any_output(example):
    """Where ORT has no kernel for the CPU, the reference's rounded result stands in."""
    model, feeds = example.build()
    trace = {name: like_ort(y) for name, y in evaluate(ir.from_proto(model), feeds).items()}
    if example.runs_in_ort:
        results = run_stock(model, feeds)
        assert_matches_reference(model, feeds, results, 1e-5)
        trace = dict(zip(trace, results, strict=True))
    assert verdicts(model, feeds | trace) == [("example", "pass")]
    for name, y in trace.items():
        wrong = y.copy()
        wrong.flat[0] += np.abs(y).max() * 1e-3 if y.dtype.kind == "f" else 1
        assert verdicts(model, feeds | trace | {name: wrong}) == [("example", "fail")]


@pytest.mark.host_only
@each_of(CASES)
def test_its_parts_compute_the_same_in_an_old_opset(example):
    model, feeds = example.build(12, dynamic=True)
    split = map_model(model, precision=None, math="strict", raise_old=True).model
    assert (example.domain, example.op_type) not in {(n.domain, n.op_type) for n in split.graph}
    assert_matches_reference(model, feeds, run(split, feeds), 1e-5)


@each_of({each.op_type: each for each in CASES if each.on_cpu}.values())
def test_it_runs_on_our_kernels(example, request):
    model, feeds = example.build(13)
    fast = optimized(model, training=True, math="strict")
    assert MICROSOFT not in {node.domain for node in fast.graph}
    if request.config.option.cuda or request.config.option.simulate_cuda:
        results = ortgrad.InferenceSession(model, device="cuda", math="strict").run(None, feeds)
    else:
        results = run(fast, feeds)
    assert_matches_reference(model, feeds, results, 1e-5)


@pytest.mark.host_only
@each_of([each for each in CASES if each.on_cpu])
def test_its_gradient_matches_finite_differences(example):
    model, feeds = example.build(23, dynamic=True)
    floats = [name for name, array in feeds.items() if array.dtype.kind == "f"]
    check_gradient(model, feeds, floats, together=True)
