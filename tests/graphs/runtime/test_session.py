"""InferenceSession, register and ortgrad.ops, as a user calls them."""

import concurrent.futures
import gc
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import ortgrad
from ortgrad import ops
from support.data import BF16, F32, TYPES, flat, floats, ints, line, sizes
from support.models import parse
from support.nodes import Node, conv_nodes


def doubling(type_name="float"):
    text = f"({type_name}[N, 1, L] x) => ({type_name}[N, 1, L] y, int64[3] s) "
    return parse(text + "{y = Conv(x, w) s = Shape(y)}", 22, w=line(2))


@pytest.mark.parametrize(("type_name", "dtype"), [("float", F32), ("bfloat16", BF16)])
def test_feeds_may_have_any_strides(type_name, dtype):
    session, x = ortgrad.InferenceSession(doubling(type_name)), ints((4, 1, 6), dtype)
    for view in (x, x[::-1, :, ::2], np.asfortranarray(x), np.broadcast_to(x[:1], x.shape), x[:0]):
        y, shape = session.run(None, {"x": view})
        assert y.dtype == dtype and flat(y) == flat(view * 2) and tuple(shape) == view.shape


def test_big_endian_and_list_feeds_are_read_rightly():
    session = ortgrad.InferenceSession(doubling())
    for x in (line(1, 2).astype(">f4"), [[[1, 2]]]):
        assert flat(session.run(["y"], {"x": x})[0]) == [2, 4]


def test_a_bf16_result_outlives_its_session_and_later_runs():
    session = ortgrad.InferenceSession(doubling("bfloat16"))
    (y,) = session.run(["y"], {"x": line(1, 2, dtype=BF16)})
    session.run(["y"], {"x": line(5, 6, dtype=BF16)})
    del session
    gc.collect()
    assert flat(y) == [2, 4]


def test_an_output_that_is_listed_twice_is_returned_twice():
    model = doubling()
    model.graph.output.insert(0, model.graph.output[0])
    results = ortgrad.InferenceSession(model).run(None, {"x": line(3)})
    assert list(map(flat, results)) == [[6], [6], [1, 1, 1]]


def test_a_sequence_beside_a_bf16_output_is_fetched_by_itself():
    text = """(bfloat16[1, 1, 1] x) => (bfloat16[1, 1, 1] y, seq(float[1, 1, 1]) s) {
        y = Conv(x, w)
        s = SequenceConstruct(w)
    }"""
    session, feeds = (
        ortgrad.InferenceSession(parse(text, 22, w=line(2))),
        {"x": line(3, dtype=BF16)},
    )
    with pytest.raises(ortgrad.InputError, match="'s', which is no tensor"):
        session.run(None, feeds)
    assert [flat(session.run([name], feeds)[0]) for name in "ys"] == [[6], [2]]


def test_it_describes_itself_as_orts_session_does():
    session = ortgrad.InferenceSession(doubling("bfloat16"))
    (x,) = session.get_inputs()
    assert (x.name, x.type, x.shape) == ("x", "tensor(bfloat16)", ["N", 1, "L"])
    assert [output.name for output in session.get_outputs()] == ["y", "s"]
    assert session.get_providers()[-1] == "CPUExecutionProvider"
    assert session.get_modelmeta().graph_name == "test"


@pytest.mark.parametrize(
    ("names", "feeds", "cause"),
    [
        (None, {"x": line(1)}, "'x' must be bfloat16, not float32"),
        (None, {}, "x"),
        (None, {"x": line(1, dtype=BF16), "z": line(1)}, "z"),
        (["nothing"], {"x": line(1, dtype=BF16)}, "nothing"),
        (None, {"x": line(1, dtype=BF16)[0]}, "rank"),
    ],
)
def test_bad_feeds_are_named(names, feeds, cause):
    with pytest.raises(ortgrad.InputError, match=cause):
        ortgrad.InferenceSession(doubling("bfloat16")).run(names, feeds)


@pytest.mark.parametrize(
    "option", [{"precision": "int8"}, {"math": "exact"}, {"device": "tpu"}, {"threads": 0}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ortgrad.InputError, match=f"{next(iter(option))} must be"):
        ortgrad.InferenceSession(doubling(), **option)


@pytest.mark.host_only
@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_cuda_never_falls_back_silently(device):
    with pytest.raises(ortgrad.DeviceError, match=r"no GPU|CuPy is not installed"):
        ortgrad.InferenceSession(doubling(), device=device)
    assert ortgrad.InferenceSession(doubling()).get_providers() == ["CPUExecutionProvider"]


@pytest.mark.host_only
def test_without_cupy_cuda_says_how_to_install_it():
    code = """import sys
sys.modules["cupy"] = None
import numpy, ortgrad
x = numpy.ones((1, 1, 1), "f")
print(ortgrad.ops.conv_fprop(x, x).item())
ortgrad.ops.conv_fprop(x, x, device="cuda")"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "1.0\n"
    assert "CuPy is not installed" in result.stderr and "pip install '.[cuda13]'" in result.stderr


def test_threads_share_a_session():
    session = ortgrad.InferenceSession(doubling(), threads=2)
    inputs = [ints((3, 1, 500 * length)) for length in range(1, 41)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda x: session.run(["y"], {"x": x})[0], inputs)
    assert all(np.array_equal(y, 2 * x) for x, y in zip(inputs, results, strict=True))


def test_register_prepares_a_users_own_options():
    options = onnxruntime.SessionOptions()
    ortgrad.register(options)
    ortgrad.register(options)
    model = ortgrad.convert(doubling()).SerializeToString()
    for _ in range(2):
        session = onnxruntime.InferenceSession(model, options)
        assert flat(session.run(["y"], {"x": line(3)})[0]) == [6]


def test_finding_the_library_loads_nothing_heavy():
    code = "import sys, ortgrad; ortgrad.get_library_path(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "onnx", "onnxruntime"} & set(loaded)
    assert all(hasattr(ortgrad, name) for name in ortgrad.__all__)


def assert_same(results, node):
    assert [r.tobytes() for r in results] == [r.tobytes() for r in node.check()]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_convolution_functions(dtype):
    x, w, b = ints((2, 4, 6, 5), dtype), ints((6, 2, 3, 2)), ints((6,))
    options = {"strides": (2, 1), "group": 2}
    dy = ops.conv_fprop(x, w, b, **options)
    forward, dgrad, wgrad = conv_nodes(x, w, dy, b, **options)
    assert_same([dy], forward)
    assert_same([ops.conv_dgrad(dy, w, x.shape, **options)], dgrad)
    dw, db = ops.conv_wgrad(dy, x, kernel_shape=(3, 2), bias=True, **options)
    assert_same([dw, db], wgrad)
    assert np.array_equal(ops.conv_wgrad(dy, x, kernel_shape=(3, 2), **options), dw)


def test_nearest_functions():
    x = ints((2, 5), BF16)
    y = ops.nearest_interp(x, scales=[1, 1.5])
    assert_same([y], Node("NearestInterp", [x, floats(1, 1.5)]))
    assert ops.nearest_interp(x, sizes=(2, 9), nearest_mode="floor").shape == (2, 9)
    dx = ops.nearest_interp_grad(y, x.shape, [1, 1.5])
    assert_same([dx], Node("NearestInterpGrad", [y, sizes(2, 5), floats(1, 1.5)]))


def test_batch_norm_functions():
    x, one, training = ints((4, 3, 5), BF16), np.ones(3, F32), {"training_mode": True}
    outputs = ops.batch_norm_mixed(x, *[one] * 4, statistics=True, **training)
    assert_same(outputs, Node("BatchNormMixed", [x, *[one] * 4], training))
    assert np.array_equal(ops.batch_norm_mixed(x, *[one] * 4, **training), outputs[0])
    inputs = [x[::-1], x, one, *outputs[3:]]
    gradients = ops.batch_norm_mixed_grad(*inputs, **training)
    assert_same(gradients, Node("BatchNormMixedGrad", inputs, training))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.conv_fprop(line(1), line(1), stride=2), "unknown attribute 'stride'"),
        (lambda: ops.conv_fprop(line(1), line(1), strides=2), "strides must be a list"),
        (lambda: ops.conv_fprop(np.ones((1, 1, 1)), line(1)), "X must be .*, not float64"),
        (lambda: ops.conv_fprop(line(1), line(1), threads=[1]), "threads must be"),
        (lambda: ops.conv_fprop(line(1), line(1), device=[]), "device must be"),
        (lambda: ops.conv_fprop("text", line(1)), "X must be numeric"),
        (lambda: ops.conv_fprop(line(1), None), "input W is missing"),
        (lambda: ops.conv_wgrad(line(1), line(1)), "kernel_shape is required"),
        (lambda: ops.conv_dgrad(line(1), line(1), (1, 1, 1.5)), "x_shape must be int64"),
    ],
)
def test_functions_name_a_bad_argument(call, cause):
    with pytest.raises(ortgrad.InputError, match=f"Conv.*: .*{cause}"):
        call()


def test_arrays_that_no_node_could_hold_are_input_errors():
    with pytest.raises(ortgrad.InputError, match="ONNX has no type for"):
        ops.conv_fprop(line(1, dtype=np.longdouble), line(1))
    with pytest.raises(ortgrad.InputError, match="strides must be a list"):
        ops.conv_fprop(line(1), line(1), strides=np.array(1))
