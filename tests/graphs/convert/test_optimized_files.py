"""An optimized file is fast with this library, right with any other, and open to every call."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.graphs.files import models as files
from ortgrad.opset.core.revision import REVISION, REVISION_DOMAIN, REVISION_PREFIX
from ortgrad.tools.cli import main
from ortgrad.tools.compare import relative_error
from ortgrad.tools.models import builtin
from ortgrad.tools.models.resnet import resnet18
from support.models import all_nodes, bare_session, parse, run_stock

ALLOWED = 1e-5  # The promise of math="fast".


def drawn(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(np.float32)


def gated(opset=17):
    """A classifier with a batch norm, SiLU, squeeze-and-excite, a residual sum and Relu6."""
    graph = """(float[n, 3, 8, 8] x) => (float[n, 4] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1)
        b = BatchNormalization(a, scale, shift, mean, variance)
        s = Sigmoid(b)
        c = Mul(b, s)
        p = GlobalAveragePool(c)
        q = Conv(p, w2, b2)
        g = Sigmoid(q)
        d = Mul(c, g)
        e = Conv<group=8, pads=[1, 1, 1, 1]>(d, w3, b3)
        f = Add(e, c)
        h = Clip(f, zero, six)
        m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(h)
        o = GlobalAveragePool(m)
        v = Flatten(o)
        y = Gemm<transB=1>(v, w4, b4)
    }"""
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 1, 1), "w3": (8, 1, 3, 3), "w4": (4, 8), "b4": (4,)}
    shapes |= dict.fromkeys(["scale", "shift", "mean", "b2", "b3"], (8,))
    weights = {name: drawn(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    limits = {"zero": np.zeros((), "f4"), "six": np.full((), 6, "f4")}
    model = parse(graph, opset, **weights, **limits, variance=np.abs(drawn(8)) + 0.5)
    model.ir_version = 7
    return model


MODELS = {
    "gated": gated,
    "old_opset": lambda: gated(11),
    "resnet": lambda: resnet18(width=4, image=32, classes=4),
    "unet": builtin.unet,
    "volume": builtin.volume,
    "batch_norm_gradients": builtin.batch_norm_gradients,
    "conv_gradients": builtin.conv_gradients,
}


def feeds_for(model):
    defaults = {tensor.name for tensor in model.graph.initializer}
    return {
        value.name: drawn(
            *(
                dim.dim_value or (8 if axis else 2)
                for axis, dim in enumerate(value.type.tensor_type.shape.dim)
            )
        )
        for value in model.graph.input
        if value.name not in defaults
    }


def of_a_later_revision(model):
    """The file as a release with other fused operators would write it."""
    later = onnx.ModelProto()
    later.CopyFrom(model)
    for each in (*later.graph.node, *later.functions, *later.opset_import):
        if each.domain == REVISION_DOMAIN:
            each.domain = f"{REVISION_PREFIX}{REVISION + 1}"
    for node in later.graph.node:
        for attribute in node.attribute if node.domain.startswith(REVISION_PREFIX) else ():
            attribute.ints[:] = [size + 1 for size in attribute.ints]  # Wrong for our kernels.
    return later


def plain_session(model, profile=None):
    """ORT with its default options, and the library loaded as any language loads it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling, options.profile_file_prefix = profile is not None, str(profile)
    options.register_custom_ops_library(ortgrad.get_library_path())
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def own_run(model, feeds, **options):
    return ortgrad.InferenceSession(model, threads=1, **options).run(None, feeds)


def assert_close(got, expected, allowed=ALLOWED):
    for mine, theirs in zip(got, expected, strict=True):
        assert relative_error(mine, theirs) <= allowed


@pytest.fixture(scope="module", params=["this revision", "a later one"])
def saved(request):
    optimized = ortgrad.convert(gated(), optimize=True)
    return optimized if request.param == "this revision" else of_a_later_revision(optimized)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_right_with_this_library_with_another_and_with_none(name):
    model = MODELS[name]()
    feeds, optimized = feeds_for(model), ortgrad.convert(model, optimize=True)
    onnx.checker.check_model(optimized)
    expected, later = own_run(model, feeds, device="cpu"), of_a_later_revision(optimized)
    assert_close(plain_session(optimized).run(None, feeds), expected, 0)
    assert_close(own_run(optimized, feeds, device="cpu"), expected, 0)
    assert_close(bare_session(optimized).run(None, feeds), expected)
    assert_close(plain_session(later).run(None, feeds), expected)
    assert_close(own_run(later, feeds), expected)
    assert_close(own_run(optimized, feeds), expected)


@pytest.mark.host_only
def test_plain_ort_runs_each_fused_node_on_our_kernel(tmp_path):
    optimized = ortgrad.convert(gated(), optimize=True)
    session = plain_session(optimized, tmp_path / "profile")
    session.run(None, feeds_for(optimized))
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = [event["args"]["op_name"] for event in events if event["cat"] == "Node"]
    fused = [node.op_type for node in optimized.graph.node if node.domain == REVISION_DOMAIN]
    assert len(fused) >= 5
    assert sorted(name for name in ran if name in fused) == sorted(fused)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", ml_dtypes.bfloat16), ("fp16", "f2")])
def test_narrow_types(precision, dtype):
    model = gated(11)
    feeds, optimized = feeds_for(model), ortgrad.convert(model, precision=precision, optimize=True)
    expected = own_run(model, feeds, device="cpu", precision=precision)
    assert_close(plain_session(optimized).run(None, feeds), expected, 0)
    assert_close(own_run(optimized, feeds, device="cpu"), expected, 0)
    # The bodies round where the kernels do, but a sum near a tie may round the other way.
    allowed = float(ml_dtypes.finfo(dtype).eps)
    assert_close(run_stock(optimized, feeds), expected, allowed)
    assert_close(own_run(of_a_later_revision(optimized), feeds), expected, allowed)


def test_convert_and_lower_give_back_a_plain_graph(saved):
    feeds = feeds_for(saved)
    expected, lowered = run_stock(gated(), feeds), ortgrad.lower(saved)
    assert not lowered.functions
    assert [each.domain for each in lowered.opset_import] == [""]
    assert not {"Transpose", "Where", "Exp"} & {node.op_type for node in all_nodes(lowered)}
    assert_close(run_stock(lowered, feeds), expected)
    again = ortgrad.convert(saved, optimize=True)
    assert {node.domain for node in again.graph.node} == {"", REVISION_DOMAIN}
    for model in (ortgrad.convert(saved), again):
        assert_close(plain_session(model).run(None, feeds), expected)


def test_strict_math_survives():
    optimized = of_a_later_revision(ortgrad.convert(gated(), math="strict", optimize=True))
    nodes = [node for node in all_nodes(ortgrad.convert(optimized)) if node.op_type == "ConvFprop"]
    assert [node.attributes.get_string("math") for node in nodes] == ["strict"] * 3


def test_it_validates(saved):
    report = ortgrad.validate(saved)
    assert report.ok, report


def test_its_gradient_is_the_originals(saved):
    feeds = feeds_for(saved)
    results = []
    for model in (gated(), saved):
        backward = ortgrad.gradient(model, wrt=["x", "w3"])
        results.append(own_run(backward, feeds_for(backward) | feeds))
    assert_close(*results)


def test_it_trains_under_the_weights_own_names(saved):
    x, labels = drawn(4, 3, 8, 8), np.arange(4)
    trainer = ortgrad.Trainer(saved, optimizer=ortgrad.AdamW(lr=0.01), threads=1)
    assert set(trainer.weights()) == {"w1", "shift", "w2", "b2", "w3", "b3", "w4", "b4"}
    losses = [trainer.step(x, labels) for _ in range(5)]
    (scores,) = run_stock(gated(), {"x": x})
    first = np.mean(np.log(np.exp(scores).sum(1)) - scores[labels, labels])
    assert losses[0] == pytest.approx(first, rel=ALLOWED)
    assert losses[-1] < losses[0]
    assert ortgrad.Trainer(saved, classes=7, threads=1).weights()["w4"].shape == (7, 8)


@pytest.mark.host_only
@pytest.mark.filterwarnings("ignore:Resize node")
def test_orts_optimizer_cannot_move_our_transposes_to_a_cubic_resize():
    graph = """(float[1, 3, 6, 6] x) => (float[1, 8, 12, 12] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1)
        b = Conv<pads=[1, 1, 1, 1]>(a, w2)
        c = Resize<mode="cubic">(b, "", scales)
        d = Conv<pads=[1, 1, 1, 1]>(c, w2)
        y = Conv<pads=[1, 1, 1, 1]>(d, w2)
    }"""
    scales = np.array([1, 1, 2, 2], "f4")
    model = parse(graph, w1=drawn(8, 3, 3, 3), w2=drawn(8, 8, 3, 3), scales=scales)
    feeds, optimized = feeds_for(model), ortgrad.convert(model, optimize=True)
    for session in (plain_session(optimized), bare_session(optimized)):
        assert_close(session.run(None, feeds), run_stock(model, feeds))


@pytest.mark.host_only
def test_a_subgraph_needs_no_library():
    graph = """(float[1, 3, 6, 6] x, bool first) => (float[1, 3, 4, 4] y) {
        y = If(first) <
            then_branch = a () => (float[1, 3, 4, 4] p) { p = Conv(x, w) },
            else_branch = b () => (float[1, 3, 4, 4] q) { r = Conv(x, w) q = Neg(r) }>
    }"""
    model = parse(graph, 13, w=drawn(3, 3, 3, 3))
    feeds = {"x": drawn(1, 3, 6, 6), "first": np.array(False)}
    optimized, expected = ortgrad.convert(model, optimize=True), run_stock(model, feeds)
    assert_close(bare_session(optimized).run(None, feeds), expected)
    assert_close(plain_session(optimized).run(None, feeds), expected)
    assert_close(own_run(optimized, feeds), expected)


@pytest.mark.host_only
def test_the_command_writes_a_large_model_with_a_sidecar(tmp_path, monkeypatch):
    model, source, output = MODELS["resnet"](), tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(model, source)
    monkeypatch.setattr(files, "INLINE_LIMIT", 1)
    result = CliRunner().invoke(main, ["convert", str(source), "-o", str(output), "--optimize"])
    assert result.exit_code == 0, result.output
    assert (tmp_path / "out.onnx.data").exists()
    feeds = feeds_for(model)
    assert_close(plain_session(output).run(None, feeds), run_stock(model, feeds))
    assert_close(own_run(output, feeds), run_stock(model, feeds))


@pytest.mark.host_only
@pytest.mark.parametrize("name", ["gated", "unet"])
def test_the_training_graph_keeps_its_interface(name, tmp_path):
    model = MODELS[name]()
    trainer = ortgrad.Trainer(model, loss="mse", optimizer=ortgrad.SGD(lr=0.1), threads=1)
    trainer.export_training_graph(tmp_path / "plain.onnx")
    trainer.export_training_graph(tmp_path / "fast.onnx", optimize=True)
    plain, fast = (onnx.load(tmp_path / each) for each in ("plain.onnx", "fast.onnx"))
    assert any(node.domain == REVISION_DOMAIN for node in fast.graph.node)
    assert fast.metadata_props == plain.metadata_props
    for side in ("input", "output"):
        names = [[value.name for value in getattr(each.graph, side)] for each in (plain, fast)]
        assert names[0] == names[1]

    feeds = feeds_for(model)
    feeds["train/target"] = drawn(*run_stock(model, feeds)[0].shape)
    feeds["train/learning_rate"] = np.full((), 0.1, "f4")
    outputs = [value.name for value in plain.graph.output]

    def second_status(session):
        """The second step shows that the state which is fed replaces its default."""
        results = dict(zip(outputs, session.run(None, feeds), strict=True))
        state = {key[5:]: array for key, array in results.items() if key.startswith("next/")}
        return session.run(["train/status"], feeds | state)

    expected = second_status(plain_session(plain))
    for session in (
        plain_session(fast),
        plain_session(of_a_later_revision(fast)),
        bare_session(fast),
    ):
        assert_close(second_status(session), expected)
