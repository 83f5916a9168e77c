"""The quantised operators: ORT's results pass, and a step is a fault unless it is at a tie."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import ortgrad
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.table import CONTRIB, STANDARD
from support.models import declare, model_of, parse
from support.quantized import run_unfused

pytestmark = pytest.mark.host_only

_random = np.random.default_rng(0)
U8, S8 = np.uint8, np.int8
MS = "com.microsoft."


def codes(dtype, *shape, most=127):
    """`most` keeps int8 weights from saturating ORT's products on some CPUs."""
    info = ml_dtypes.iinfo(dtype)
    low, high = (max(info.min, -most), min(info.max, most)) if info.min else (0, info.max)
    return _random.integers(low, high + 1, shape).astype(dtype)


def scales(*shape, size=0.05):
    return np.asarray(_random.uniform(size / 2, size, shape), np.float32)


def floats(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def operand(*shape, dtype=U8):
    return [codes(dtype, *shape), *grid(dtype)]


def grid(dtype=U8, size=0.05):
    return [scales(size=size), np.array(120 if dtype == U8 else -9, dtype)]


def weight(*shape, channels):
    return [codes(S8, *shape, most=64), scales(channels), np.zeros(channels, S8)]


def case(name, *inputs, outputs=1, **attributes):
    return pytest.param(name, inputs, outputs, attributes, id=name.removeprefix(MS))


_BIAS = codes(np.int32, 6, most=2000)
_TABLES = [codes(U8, *shape) for shape in ((9, 8), (5, 8), (2, 8), (8,), (8,))]
_BLOCKS = {"K": 40, "N": 6, "block_size": 16}
CASES = [
    case("QuantizeLinear", floats(4, 6), scales(6), codes(S8, 6), axis=-1),
    case("QuantizeLinear", floats(4, 7), scales(4, 3), codes(np.uint16, 4, 3), block_size=3),
    case(MS + "QuantizeLinear", floats(4, 6), scales(), np.array(9, np.int16)),
    case("DequantizeLinear", codes(np.int32, 6, most=2**30), scales(1)),
    case("DequantizeLinear", codes(S8, 7, 4), scales(3, 4), codes(S8, 3, 4), axis=0, block_size=3),
    case(MS + "DequantizeLinear", codes(np.uint16, 4, 6), scales(4), codes(np.uint16, 4), axis=0),
    case("DynamicQuantizeLinear", floats(4, 6), outputs=3),
    case("ConvInteger", codes(U8, 2, 4, 5, 5), codes(U8, 6, 2, 3, 3), U8(9), U8(99), group=2),
    case("MatMulInteger", codes(U8, 2, 3, 8), codes(U8, 8, 6), U8(9), codes(U8, 6)),
    case(
        "QLinearConv",
        *(*operand(2, 4, 5, 5), *weight(6, 4, 3, 3, channels=6), *grid(size=1), _BIAS),
        pads=[1, 0, 1, 2],
    ),
    case(
        MS + "QLinearConv",
        *(*operand(2, 5, 5, 4), *weight(6, 4, 3, 3, channels=6), *grid(size=1), _BIAS),
        channels_last=1,
    ),
    case("QLinearMatMul", *operand(2, 3, 8), *weight(8, 6, channels=6), *grid(size=0.5)),
    case(MS + "QGemm", *operand(3, 8), *weight(6, 8, channels=6), _BIAS, transB=1, alpha=0.5),
    case(MS + "QGemm", *operand(8, 3), *weight(8, 6, channels=6), _BIAS, *grid(size=1), transA=1),
    case(
        MS + "MatMulIntegerToFloat",
        *(codes(U8, 3, 8), codes(U8, 8, 6), scales(), scales(6), U8(9), codes(U8, 6), floats(6)),
    ),
    case(MS + "DynamicQuantizeMatMul", floats(2, 3, 8), *weight(8, 6, channels=6), floats(6)),
    case(MS + "QLinearAdd", *operand(4, 6), *operand(6), *grid(size=0.1)),
    case(MS + "QLinearMul", *operand(4, 6, dtype=S8), *operand(4, 1, dtype=S8), *grid(S8, 0.3)),
    case(MS + "QLinearSigmoid", *operand(4, 6), np.float32(1 / 256), None),
    case(MS + "QLinearLeakyRelu", *operand(4, 6), *grid(), alpha=0.2),
    case(MS + "QLinearSoftmax", *operand(2, 3, 4), np.float32(1 / 256), U8(0), axis=1, opset=13),
    case(MS + "QLinearSoftmax", *operand(2, 3, 4), np.float32(1 / 256), U8(0), axis=1, opset=11),
    case(MS + "QLinearWhere", floats(4, 6) > 0, *operand(4, 6), *operand(4, 6), *grid()),
    case(MS + "QLinearConcat", *grid(), *operand(4, 2), *operand(4, 3), *operand(4, 1), axis=1),
    case(
        MS + "QLinearAveragePool",
        *(*operand(2, 5, 5, 3), *grid()),
        kernel_shape=[2, 3],
        pads=[1, 1, 0, 1],
        channels_last=1,
    ),
    case(MS + "NhwcMaxPool", codes(U8, 2, 5, 5, 3), kernel_shape=[2, 3], pads=[1, 1, 0, 1]),
    case(MS + "QLinearGlobalAveragePool", *operand(2, 3, 5, 5), *grid(size=0.02)),
    case(
        MS + "QAttention",
        *(codes(U8, 2, 3, 8), codes(U8, 8, 24), floats(24), scales(size=0.01)),
        *(scales(24, size=0.01), np.array([3, 2], np.int32), U8(120), codes(U8, 24)),
        num_heads=2,
    ),
    case(
        MS + "QEmbedLayerNormalization",
        *(np.array([[1, 8, 0]], np.int32), np.array([[0, 1, 1]], np.int32), *_TABLES),
        *(np.array([[1, 1, 0]], np.int32), *scales(5), *codes(U8, 5)),
        outputs=2,
    ),
    case(MS + "MatMulNBits", floats(2, 3, 40), codes(U8, 6, 3, 8), scales(18), **_BLOCKS),
    case(
        MS + "MatMulNBits",
        *(floats(3, 40), codes(U8, 6, 3, 8), scales(6, 3), codes(U8, 6, 2), None, floats(6)),
        **_BLOCKS,
    ),
    case(MS + "MatMulBnb4", floats(3, 40), codes(U8, 120), scales(15), quant_type=0, **_BLOCKS),
    case(MS + "MatMulBnb4", floats(3, 40), codes(U8, 120), scales(15), quant_type=1, **_BLOCKS),
    case(
        MS + "GatherBlockQuantized",
        *(codes(U8, 5, 16), np.array([[4, -1, 0]]), scales(5, 2), codes(U8, 5, 1)),
        block_size=16,
    ),
]


def example(name, inputs, outputs, attributes):
    """Returns a model of one node, and a feed for its first input. The others are constants."""
    arrays = {f"in{at}": np.asarray(each) for at, each in enumerate(inputs) if each is not None}
    names = [f"in{at}" if each is not None else "" for at, each in enumerate(inputs)]
    domain, _, op_type = name.rpartition(".")
    results = [f"out{at}" for at in range(outputs)]
    node = helper.make_node(op_type, names, results, "example", domain=domain, **attributes)
    feeds = {"in0": arrays.pop("in0")}
    return model_of(node, [declare("in0", feeds["in0"])], **arrays), feeds


def verdict(model, trace):
    (node,) = ortgrad.validate(model, trace=trace).nodes
    return node.verdict


def test_every_operator_has_a_case():
    records = (*STANDARD.values(), *CONTRIB.values())
    wanted = {
        f"{each.domain}.{each.name}".lstrip(".")
        for each in records
        if Trait.QUANTIZED in each.traits and each.reference
    }
    assert {each.values[0] for each in CASES} == wanted


@pytest.mark.parametrize(("name", "inputs", "outputs", "attributes"), CASES)
def test_ort_passes_and_one_wrong_element_fails(name, inputs, outputs, attributes):
    model, feeds = example(name, inputs, outputs, attributes)
    results = {f"out{at}": each for at, each in enumerate(run_unfused(model, feeds))}
    assert verdict(model, feeds | results) == "pass"
    for output, array in results.items():
        wrong = np.array(array)
        if array.dtype == np.float32:
            wrong.flat[-1] += 1e-3 * np.abs(array).max()
        else:
            wrong.flat[-1] ^= 1
        assert verdict(model, feeds | results | {output: wrong}) == "fail", output


@pytest.mark.parametrize(
    ("y", "expected"),
    [([2, 4, 4], "pass"), ([3, 3, 4], "pass"), ([1, 4, 4], "fail"), ([2, 4, 3], "fail")],
)
def test_a_tie_may_round_either_way_and_no_further(y, expected):
    model = parse("(float[3] x) => (uint8[3] y) {y = QuantizeLinear(x, s)}", s=np.float32(0.1))
    x = np.array([0.25, 0.35, 0.35001], np.float32)
    assert verdict(model, {"x": x, "y": np.array(y, U8)}) == expected


def test_a_long_sum_does_not_widen_a_tie():
    """The sum is 0.499 steps, out of terms whose sizes add up to 66,000 steps."""
    a = np.append(np.full(4096, 127), 1)[None].astype(U8)
    b = np.append(np.tile([127, -127], 2048), 0)[:, None].astype(S8)
    a[0, -1], b[-1] = 5, 100
    text = (
        "(uint8[1, 4097] a) => (uint8[1, 1] y) {y = QLinearMatMul(a, one, u, b, one, s, step, u)}"
    )
    model = parse(text, b=b, one=np.float32(1), u=U8(0), s=S8(0), step=np.float32(1002))
    assert [verdict(model, {"a": a, "y": np.full((1, 1), y, U8)}) for y in (0, 1)] == [
        "pass",
        "fail",
    ]


def test_a_sum_wraps_around_as_int32_does():
    """ORT's quantizer gives a dead channel a tiny scale, and a bias at the end of the range."""
    one, bias = np.float32(1), np.array([-(2**31) + 5], np.int32)
    inputs = [np.full((1, 1), 9, U8), one, U8(0), np.full((1, 1), -1, S8), one, S8(0), bias]
    model, feeds = example(MS + "QGemm", inputs, 1, {})
    (y,) = run_unfused(model, feeds)
    assert y > 0 and verdict(model, feeds | {"out0": y}) == "pass"


def test_codes_follow_the_zero_point_that_won_a_tie():
    text = """(float[3] x) => (uint8[3] y, float s, uint8 z) {y, s, z = DynamicQuantizeLinear(x)}"""
    known = {"x": np.array([-1, 0.1, 1], np.float32), "s": np.array(2 / 255, np.float32)}

    def judged(y, z):
        return verdict(parse(text), known | {"y": np.array(y, U8), "z": np.array(z, U8)})

    assert judged([0, 141, 255], 128) == judged([0, 140, 255], 127) == "pass"
    assert judged([0, 141, 255], 127) == "fail"


def test_an_accuracy_level_allows_int8_data_and_no_more():
    inputs = [floats(3, 40), codes(U8, 6, 3, 8), scales(18)]
    model, feeds = example(MS + "MatMulNBits", inputs, 1, _BLOCKS | {"accuracy_level": 4})
    (y,) = run_unfused(model, feeds)
    assert verdict(model, feeds | {"out0": y}) == "pass"
    assert verdict(model, feeds | {"out0": y * np.float32(1.05)}) == "fail"


@pytest.mark.parametrize(
    "name", ["int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
)
def test_codes_that_numpy_lacks_are_checked(name):
    text = """(float[5, 6] x) => (float[5, 6] y) {
        q = QuantizeLinear(x, s, z)
        y = DequantizeLinear(q, s, z)
    }"""
    model = parse(text, s=scales(6, size=0.3), z=np.zeros(6, getattr(ml_dtypes, name)))
    feeds = {"x": floats(5, 6) * np.float32([[0.01], [1], [1], [1], [1e6]])}
    report = ortgrad.validate(model, feeds, device="cpu")
    assert report.ok and {node.verdict for node in report.nodes} == {"pass"}
    (y,) = run_unfused(model, feeds)
    assert not ortgrad.validate(model, trace=feeds | {"y": y * np.float32(1.001)}).ok
