"""What the passes tell about their work: their reasons, their dumps and their records."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import ortgrad
from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir import editing, provenance
from ortgrad.graphs.ir.provenance import Original, Rounded
from ortgrad.graphs.passes import pipeline
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.steps import is_step
from ortgrad.opset.core.errors import InputError, decline_if
from support.data import floats, ints, normal
from support.models import parse
from support.optimized import assert_unchanged, op_types, optimized

pytestmark = pytest.mark.host_only

PAGE = Path(__file__).parents[3] / "docs" / "passes.md"
CONSTANTS = {
    "w": ints((4, 4, 3, 3)),
    "wide": ints((2, 8, 3, 3)),
    "ones": floats(1, 1, 1, 1),
    "row": ints((6,)),
    "twice": floats(1, 1, 2, 2),
    "thrice": floats(1, 1, 3, 3),
}
CONV, NORM = "Conv<pads=[1, 1, 1, 1]>", "BatchNormalization(c, ones, ones, ones, ones)"


def network(body):
    graph = f"(float[N, 4, 6, 6] x) => (y) {{ [conv] c = {CONV}(x, w) \n {body} }}"
    return parse(graph, **CONSTANTS)


@pytest.fixture
def dump(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTGRAD_DUMP_PASSES", str(tmp_path / "dump"))
    return tmp_path / "dump"


def dumped(folder, name):
    return min((folder / "graph_1").glob(f"*_{name}.txt")).read_text()


@pytest.mark.parametrize(
    ("body", "name", "reason"),
    [
        ("[it] y = Softmax(c)", "kernel_selection", "ORT"),
        (f"[it] n = {NORM} y = Add(n, c)", "batch_norm_folding", "has other users"),
        ("[it] y = Add(c, row)", "epilogue_fusion", "no residual and no bias"),
        ("[it] r = Relu(c) y = Mul(r, c)", "epilogue_fusion", "'conv'.*has other uses"),
        (f"[it] u = Resize(c, , thrice) y = {CONV}(u, w)", "upsampling_fusion", "scales"),
        (f"[it] j = Concat<axis=2>(c, x) y = {CONV}(j, w)", "concat_fusion", "channels"),
        ("[it] y = Relu(c)", "layout_assignment", "needs 2 Transposes"),
    ],
)
def test_a_pass_says_why_it_declines(dump, body, name, reason):
    optimized(network(body))
    assert re.search(rf"^# declined \w+ node 'it[/\w]*': .*{reason}", dumped(dump, name), re.M)


def test_the_dump_shows_the_graph_after_each_pass(dump):
    model = network(f"[norm] n = {NORM} [relu] y = Relu(n)")
    ortgrad.InferenceSession(model)
    assert len(list((dump / "graph_1").iterdir())) == 1 + len(pipeline.pipeline(everything=False))
    assert "= Relu(n)" in dumped(dump, "input")
    assert "= step.Max(n, 0.0)  # from relu" in dumped(dump, "kernel_selection")
    assert "= BatchNormMixed" not in dumped(dump, "batch_norm_folding")
    fused = r"= FusedConvFprop<.*lowest=0.0.*# from conv, norm, relu;.*rounds a filter"
    assert re.search(fused, dumped(dump, "epilogue_fusion"))
    ortgrad.InferenceSession(model)
    assert sorted(path.name for path in dump.iterdir()) == ["graph_1", "graph_2"]


def test_a_name_cannot_break_the_dumps_lines(dump):
    model = network("y = Relu(c)")
    model.graph.node[1].name = "a\n\x1b[31m"
    optimized(model)
    assert "# from a\\n\\x1b[31m; holds y\n" in dumped(dump, "input")


def test_a_dump_that_cannot_be_written_is_a_clear_error(dump):
    dump.write_text("a file")
    with pytest.raises(InputError, match=r"ORTGRAD_DUMP_PASSES: .*: cannot write it"):
        optimized(network("y = Relu(c)"))
    assert dump.read_text() == "a file"


def roundings(body, **options):
    converted = convert_model(network(body), **options).model
    after = pipeline.optimize(copy_model(converted), gpu=False)
    found = provenance.roundings_by_origin(converted, after)
    return {n.name: {(each.what, each.cuts) for each in found[n]} for n in found}


def test_a_rounding_is_recorded_only_where_a_pass_adds_it():
    assert roundings(f"y = {NORM}") == {"conv": {(Rounded.FILTER, ())}}
    assert roundings(f"y = {NORM}", math="strict") == {}
    assert roundings(f"n = {NORM} y = Add(n, c)") == {}
    body = f"u = Resize(c, , twice) j = Concat<axis=1>(u, u) [last] y = {CONV}(j, wide)"
    found = roundings(body)
    assert found["last"] == {(Rounded.PARTIAL_SUMS, (4,)), (Rounded.FILTER, ())}
    assert "conv" not in found


def test_a_rounding_concerns_each_of_two_merged_convolutions():
    body = f"j = Concat<axis=1>(c, x) [a] p = {CONV}(j, wide) [b] q = {CONV}(j, wide) y = Mul(p, q)"
    assert roundings(body) == {name: {(Rounded.PARTIAL_SUMS, (4,))} for name in "ab"}


def test_a_tensor_is_found_by_its_record_and_not_by_its_name():
    """One of the user's tensors is named as another's channels-last form would be."""
    body = f"t = Mul(c, x) d = {CONV}(t, w) e = Mul(d, t) f = {CONV}(e, w) y = {CONV}(f, w)"
    model = network(body)
    model.graph.node[2].output[0] = model.graph.node[3].input[0] = "c/channels_last"
    after = optimized(model)
    values = {provenance.original(v): v for node in after.graph for v in node.outputs}
    assert {Original("c", True), Original("c/channels_last", True), Original("y")} <= values.keys()
    tensors = {value.name: normal((1, 6, 6, 4), seed=i) for i, value in enumerate(values.values())}
    found = provenance.original_tensors(after, tensors)
    for name in ("c", "c/channels_last"):
        moved = tensors[values[Original(name, True)].name]
        np.testing.assert_array_equal(found[name], moved.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    "layer",
    [
        "MaxPool<kernel_shape=[3, 1], strides=[2, 1], pads=[1, 0, 1, 0]>({})",
        "AveragePool<kernel_shape=[2, 1], strides=[2, 1], ceil_mode=1>({})",
        "Conv<strides=[3, 1], pads=[2, 1, 0, 1]>({}, w)",
        "Conv<pads=[0, 1, 0, 1]>({}, w)",
    ],
)
def test_a_size_behind_sliding_windows_is_computed_from_the_inputs(layer):
    body = f"c = {CONV}(x, w) a = {layer.format('c')} y = {layer.format('a')} s = Shape(y)"
    model = parse(f"(float[N, 4, H, 6] x) => (y, s) {{ {body} }}", **CONSTANTS)
    feeds = [{"x": np.zeros((2, 4, height, 6), np.float32)} for height in range(5, 15)]
    after = assert_unchanged(model, *feeds)
    assert [node.inputs[0].name for node in after.graph if node.op_type == "Shape"] == ["x"]


def test_the_page_lists_every_pass():
    passes = (each for gpu in (False, True) for each in pipeline.pipeline(everything=True, gpu=gpu))
    names = {getattr(each, "func", each).__name__ for each in passes}
    assert set(re.findall(r"^\| `([A-Z]\w+)` \|", PAGE.read_text(), re.M)) == names


def test_the_pages_example_works(monkeypatch):
    names = {"Pass": Pass, "is_step": is_step, "decline_if": decline_if}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1], names)
    passes = pipeline.pipeline(everything=False)
    passes.insert(passes.index(pipeline.CastFusion), names["DoubleNegationElimination"])
    monkeypatch.setattr(pipeline, "pipeline", lambda everything, gpu: passes)
    after = assert_unchanged(network("n = Neg(c) y = Neg(n)"), {"x": ints((1, 4, 6, 6))})
    assert op_types(after) == ["ConvFprop"]


def test_dead_code_goes_with_what_only_its_subgraphs_read():
    text = """(float[2] x, bool flag) => (float[2] y) {
        y = Abs(x) kept = Exp(x) read = Neg(x)
        dead = If(flag) <then_branch = a () => (p) { p = Neg(read) },
                         else_branch = b () => (q) { q = Abs(read) }>
    }"""
    graph = ir.from_proto(parse(text)).graph
    editing.remove_dead(graph, keep={graph[1].outputs[0]})
    assert [node.op_type for node in graph] == ["Abs", "Exp"]
    assert len(graph.inputs[0].uses()) == 2


def test_uses_are_counted_rightly_and_in_linear_time(monkeypatch):
    copied, honest = [], ir.Value.uses
    monkeypatch.setattr(ir.Value, "uses", lambda v: copied.append(len(honest(v))) or honest(v))
    x, random, users = ir.Value(name="x"), np.random.default_rng(0), []
    for grows in [True] * 1000 + [False] * 1000 + list(random.random(300) < 0.5):
        if grows:
            users.append(ir.node("Neg", [x]))
        elif users:
            users.pop(random.integers(len(users))).resize_inputs(0)
        assert (editing.is_used(x), editing.has_one_use(x)) == (bool(users), len(users) == 1)
    assert sum(copied) < 20 * 2300
