"""`ortgrad export`: what it writes, and what it leaves alone."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.opset.core.table import OPERATORS
from ortgrad.tools.cases.catalogue import all_cases
from ortgrad.tools.cases.files import VERSION_KEY, read_case
from ortgrad.tools.cli import main
from ortgrad.tools.models.builtin import BUILTIN_MODELS
from support.data import BF16, TYPES
from support.models import run_stock

pytestmark = pytest.mark.host_only

SMALL = "wgrad_fp32_nchw_1d"


def export(*arguments, status=0):
    result = CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def load(folder):
    """With nothing but onnx, as any other runner would."""
    model = onnx.load(folder / "model.onnx")
    inputs, outputs = (
        [
            onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"test_data_set_0/{kind}_{n}.pb"))
            for n in range(len(values))
        ]
        for kind, values in (("input", model.graph.input), ("output", model.graph.output))
    )
    names = [value.name for value in model.graph.input]
    return model, dict(zip(names, inputs, strict=True)), outputs


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all cases")
    export(folder / "ours")
    export(folder / "standard", "--standard")
    return folder


def test_the_list_is_what_gets_written(everything, tmp_path):
    listed = [line.split()[0] for line in export("--list").splitlines()]
    assert sorted(listed) == sorted(path.name for path in (everything / "ours").iterdir())
    assert set(listed) > set(BUILTIN_MODELS)
    assert sum(map(len, contents(everything / "ours").values())) < 50e6
    assert len(export(tmp_path / "new", "wgrad_bf16_*_3d", "--list").splitlines()) == 2
    assert not (tmp_path / "new").exists()


def test_each_operator_comes_in_every_type_layout_and_rank(everything):
    found = set()
    for name in set(all_cases()) - set(BUILTIN_MODELS):
        model, feeds, _ = load(everything / "ours" / name)
        (node,), data = model.graph.node, next(iter(feeds.values()))
        last = any(each.name == "channels_last" and each.i for each in node.attribute)
        if node.op_type.startswith("Nearest"):
            last = "nhwc" in name
        found.add((node.op_type, data.dtype, last, data.ndim))
    assert found >= set(itertools.product(OPERATORS, TYPES, (False, True), (3, 4, 5)))


def test_the_fixed_points(everything):
    dw = load(everything / "ours" / "fixed_all_ones")[2][0]
    assert dw.shape == (256, 128, 3, 3) and (dw == 18432).all()
    assert load(everything / "ours" / "fixed_strided_nhwc")[2][0].shape == (1, 10, 22, 128)


@pytest.mark.parametrize("name", all_cases())
def test_our_kernels_and_stock_ort_match_the_stored_outputs(everything, name):
    model, feeds, outputs = load(everything / "ours" / name)
    lowered, same_feeds, same_outputs = load(everything / "standard" / name)
    # ONNX's shape inference scales in float64, and makes 5 · 2.6 into 12 where ORT makes it 13.
    onnx.checker.check_model(lowered, full_check=name != "nearest_gradients")
    assert {node.domain for node in lowered.graph.node} == {""}
    assert any(node.domain == "ai.ortgrad" for node in model.graph.node)
    for results, expected in (
        (ortgrad.InferenceSession(model).run(None, feeds), outputs),
        (run_stock(lowered, same_feeds), same_outputs),
    ):
        for got, stored in zip(results, expected, strict=True):
            assert (got.dtype, got.shape) == (stored.dtype, stored.shape) and stored.any()
            if name in BUILTIN_MODELS or name.startswith("batch_norm"):
                rtol = 2**-7 if got.dtype == BF16 else 1e-3
                got, stored = got.astype(float), stored.astype(float)
                np.testing.assert_allclose(got, stored, rtol, atol=1e-5 * np.abs(stored).max())
            else:
                assert np.array_equal(got, stored)


def test_the_bytes_follow_the_seed(tmp_path):
    names = (SMALL, "unet", "batch_norm:bf16:x=3x4:training:data=normal")
    for folder, seed in (("a", 5), ("b", 5), ("c", 6)):
        export(tmp_path / folder, *names, "--seed", seed, "--standard")
    a, b, c = (contents(tmp_path / folder) for folder in "abc")
    assert a == b and {path.parts[0] for path in a if a[path] != c[path]} == set(names)


def test_a_case_is_replaced_and_the_users_files_stay(tmp_path):
    export(tmp_path / "fresh", SMALL, "--seed", 1)
    export(tmp_path / "used", SMALL)
    case = tmp_path / "used" / SMALL
    (case / "test_data_set_1").mkdir()
    own = ("notes.txt", "test_data_set_0/input_0.pb.bak", "test_data_set_1/input_0.pb")
    for name in (*own, "test_data_set_0/output_7.pb"):
        (case / name).write_bytes(b"mine")
    export(tmp_path / "used", SMALL, "--seed", 1)
    kept = {Path(name): b"mine" for name in own}
    assert contents(case) == contents(tmp_path / "fresh" / SMALL) | kept


@pytest.mark.parametrize("name", ["model.onnx", "test_data_set_0/input_0.pb"])
def test_files_that_are_not_ours_are_never_overwritten(tmp_path, name):
    path = tmp_path / SMALL / name
    path.parent.mkdir(parents=True)
    path.write_bytes(data := BUILTIN_MODELS["volume"]().SerializeToString())
    assert "ortgrad did not write it" in export(tmp_path, "unet", SMALL, status=2)
    assert contents(tmp_path) == {Path(SMALL, name): data}


def test_a_later_version_is_neither_read_nor_replaced(tmp_path):
    export(tmp_path, SMALL)
    model = onnx.load(path := tmp_path / SMALL / "model.onnx")
    assert {entry.key: entry.value for entry in model.metadata_props} == {VERSION_KEY: "1"}
    onnx.helper.set_model_props(model, {VERSION_KEY: "2"})
    onnx.save(model, path)
    assert "format version '2'" in export(tmp_path, SMALL, status=2)
    with pytest.raises(ortgrad.InputError, match="format version '2'"):
        read_case(tmp_path / SMALL)


def test_an_interrupted_replacement_is_refused_until_it_is_repeated(tmp_path, monkeypatch):
    def replace(source, target):
        if target.name == "output_0.pb":
            raise OSError(28, "No space left on device")
        source.rename(target)

    export(tmp_path, SMALL)
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert "No space left" in export(tmp_path, SMALL, "--seed", 1, status=2)
    with pytest.raises(ortgrad.InputError, match="interrupted"):
        read_case(tmp_path / SMALL)
    export(tmp_path, SMALL)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unett", "did you mean unet?"),
        ("../../elsewhere", "--list"),
        ("fprop:x=1x2x3:w=1x1x1", "2 channels"),
        ("batch_norm:x=1024x1024x1024", "too large for a .pb file"),
    ],
)
def test_a_bad_name_is_one_line_and_nothing_is_written(tmp_path, name, cause):
    (line,) = export(tmp_path / "out", SMALL, name, status=2).splitlines()
    assert cause in line and not any(tmp_path.iterdir())


def test_dir_must_be_given_and_be_a_folder(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write it" in export(tmp_path / "file", SMALL, status=2)
    assert "name too long" in export(tmp_path / ("long" * 99), SMALL, status=2)
    assert "Missing argument 'DIR'" in export(status=2)
