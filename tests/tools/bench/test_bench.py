"""`ortgrad bench` checks before it times, and reports what it found. No test here judges a time."""

import importlib.util
import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from ortgrad.graphs.ir.network import Network
from ortgrad.opset.problems.strings import parse_problem
from ortgrad.tools.bench import ceilings, problems, standard, table
from ortgrad.tools.bench.instance import Instance, relaid
from ortgrad.tools.bench.models import judge_peer
from ortgrad.tools.bench.results import Result, Side, geometric_mean
from ortgrad.tools.bench.settings import Settings
from ortgrad.tools.cli import main

pytestmark = pytest.mark.host_only

WGRAD = "wgrad:fp32:x=2x8x9x9:w=4x8x3x3:stride=2"
SMALL = [
    WGRAD,
    "fprop:bf16:nhwc:x=1x7x6x8:w=4x3x3x8:pad=1",
    "dgrad:fp32:x=2x4x11:w=6x2x3:group=2",
    "nearest_grad:fp32:x=2x3x4x5:y=2x3x8x10:coord=asymmetric:round=floor",
    "batch_norm:bf16:x=4x6x5x5:training",
    "batch_norm_grad:fp32:x=4x6x5x5:training",
]
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs it")


@pytest.fixture(autouse=True)
def brief_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "LARGER_THAN_CACHES", 2**20)
    monkeypatch.setattr(ceilings, "_BYTES_IN_A_TRY", 2**20)


def bench(*arguments):
    words = ["bench", "--seconds", "0", "--threads", "1", *map(str, arguments)]
    return CliRunner().invoke(main, words, catch_exceptions=False)


def small_classifier(path):
    net = Network("small")
    x = net("Conv", net.input("x", ["N", 3, 8, 8]), net.weights(8, 3, 3, 3))
    x = net("Relu", net("BatchNormalization", x, *net.norm_parameters(8)))
    features = net("Flatten", net("GlobalAveragePool", x))
    onnx.save(net.finish(y=net("Gemm", features, net.weights(5, 8), transB=1)), path)
    return path


@pytest.mark.parametrize(("field", "exact"), [("", False), (":data=grid", True)])
def test_a_problem_is_timed_on_normal_data_unless_it_names_other(field, exact, tmp_path):
    bench(WGRAD + field, "--peer", "none", "--json", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (row["error"] == 0) == exact


@pytest.mark.parametrize("peer", ["ort", pytest.param("pytorch", marks=needs_torch)])
def test_problems_are_checked_and_timed_beside_a_peer(peer, tmp_path):
    result = bench(*SMALL, "--peer", peer, "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.exit_code, result.stderr, report["version"], report["ok"]) == (0, "", 1, True)
    assert [row["name"] for row in report["results"]] == SMALL
    for row in report["results"]:
        assert row["error"] <= row["tolerance"] and row["ceiling"] in ("fma", "copy")
        assert {name.partition("/")[0] for name in row["peers"]} == {peer}


def test_a_wrong_result_fails_and_is_not_timed(monkeypatch, tmp_path):
    right = problems.our_run

    def wrong(*arguments):
        run = right(*arguments)
        return lambda: [output * np.float32(1.0001) for output in run()]

    monkeypatch.setattr(problems, "our_run", wrong)
    result = bench(WGRAD, "--peer", "none", "--json", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result.exit_code == 1 and "FAILED" in result.stdout
    assert (row["ok"], row["ours"]) == (False, None)


@pytest.mark.parametrize(
    ("flags", "peers"),
    [
        (["--peer", "ort"], {"ort"}),
        (["--train", "--peer", "none"], set()),
        pytest.param(["--peer", "openvino"], {"openvino"}, marks=needs_openvino),
        pytest.param(["--train"], {"pytorch/nchw", "pytorch/nhwc"}, marks=needs_torch),
    ],
)
def test_a_model_gets_peers_memory_and_a_breakdown(flags, peers, tmp_path):
    model, path = small_classifier(tmp_path / "my model.onnx"), tmp_path / "out.json"
    result = bench(model, "--batch", 4, "--json", path, *flags)
    (row,) = json.loads(path.read_text())["results"]
    assert (result.exit_code, set(row["peers"]), row["notes"]) == (0, peers, [])
    assert "x [4, 3, 8, 8]" in row["work"] and "By operator" in result.stdout
    types = {node["op_type"].removeprefix("Fused") for node in row["nodes"]}
    assert "ConvFprop" in types and ("ConvWgrad" in types) == ("--train" in flags)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["res57"], "did you mean res"),
        (["wgrad:fp32:x=1x2"], "wgrad:fp32:x=1x2"),
        (["missing.onnx"], "missing.onnx"),
        ([WGRAD, "--train"], "need a MODEL"),
        ([WGRAD, "--json", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_timing(arguments, message):
    result = bench(*arguments)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_the_standard_list_parses_and_is_selected_by_either_half_of_a_name():
    listed = dict(line.split() for line in bench("--list").stdout.splitlines())
    assert len({parse_problem(text).operator.name for text in listed.values()}) == 6
    assert len(standard.select(["wgrad"], "fp32")) == 12
    assert list(standard.select(["ck"], "bf16")) == ["fprop/ck", "dgrad/ck", "wgrad/ck"]


@pytest.mark.parametrize("text", SMALL)
def test_either_layout_is_the_same_problem(text):
    first, last = (Instance.of(parse_problem(text)).in_layout(flag) for flag in (False, True))
    wanted, got = (i.operator.reference(i.attributes, i.arguments)[0] for i in (first, last))
    np.testing.assert_allclose(relaid(got, False), wanted, rtol=1e-12, atol=1e-12)
    assert (first.flops(), first.footprint()) == (last.flops(), last.footprint())


def test_on_a_gpu_pytorch_is_also_shown_in_tf32():
    def peers(text=WGRAD, **fields):
        convolves = Instance.of(parse_problem(text)).convolves_float32
        return Settings(1, 0, **fields).torch_peers(convolves_float32=convolves)

    assert peers(gpu=0) == ("pytorch", "pytorch-tf32") and peers(gpu=0, peers=("ort",)) == ()
    assert peers() == peers(gpu=0, math="tf32") == ("pytorch",)
    assert peers(SMALL[1], gpu=0) == peers(SMALL[-1], gpu=0) == ("pytorch",)
    sides = {"pytorch/nchw": Side(8), "pytorch-tf32/nchw": Side(3), "pytorch-tf32/nhwc": Side(1)}
    result = Result("one", WGRAD, "nchw", 0, 0, Side(2), sides)
    ours, tf32 = (row.split() for row in table.problem_rows(result))
    assert (ours[-5:-2], tf32[-3:]) == (["8000", "4.00", "4.00"], ["1000", "0.50", "1.50"])
    assert list(table.mean_rows([result] * 2))[-1].split()[-3:] == ["TF32", "0.50", "1.50"]


def test_flops_and_ratios():
    assert Instance.of(parse_problem(WGRAD)).flops() == 2 * (2 * 4 * 4 * 4) * (8 * 3 * 3)
    peers = {"pytorch/nchw": Side(8), "pytorch/nhwc": Side(4)}
    rows = [Result("", "", "nchw", 0, 0, Side(seconds), peers) for seconds in (1, 4)]
    assert (rows[0].ratio("pytorch"), rows[0].ratio("pytorch/nchw")) == (4, 8)
    assert geometric_mean(rows, "pytorch") == pytest.approx(2)
    assert geometric_mean(rows, "ort") is None


@pytest.mark.parametrize(
    ("theirs", "trains", "counts", "note"),
    [
        ([2, 1], True, True, ""),
        ([2, 1.01], True, True, "is timed, but its loss after an update differs by"),
        ([2.01, 1], True, False, "is left out"),
        ([2, 1.01], False, False, "is left out"),
    ],
)
def test_an_update_alone_rules_no_peer_out(theirs, trains, counts, note):
    verdict = judge_peer(np.float32(theirs), np.float32([2, 1]), 1e-4, trains)
    assert (verdict[0], verdict[1][: len(note) or None]) == (counts, note)
