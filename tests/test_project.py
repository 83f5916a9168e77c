"""Rules about the project itself."""

import itertools
import re
import runpy
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from ortgrad.opset.table import OPERATORS
from ortgrad.tools.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = ("opset", "kernels", "graphs", "tools")


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    sources = "".join(path.read_text() for path in (ROOT / layer).rglob("*.py"))
    imported = set(re.findall(r"(?:from|import) ortgrad\.(\w+)", sources))
    assert imported and imported <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_the_readmes_python_runs(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    assert names["losses"][-1] < names["losses"][0] and names["y"].shape == (4, 2)
    assert names["dw"][0, 0, 0, 0] == pytest.approx(names["x"][:, 0, :62, :62].sum())


def test_the_readmes_training_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests" / "models" / "mb.legacy.train.f32.onnx", "model.onnx")
    for colour, shade in itertools.product(("red", "blue"), range(6)):
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + shade, 30), colour).save(f"photos/{colour}/{shade}.jpg")
    (command,) = re.findall(r"\$ ortgrad (.*)", (ROOT / "README.md").read_text())
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 0 and Path("tuned.onnx").is_file()


def test_the_operator_reference_follows_the_schemas():
    script = runpy.run_path(str(ROOT / "scripts" / "operator_reference.py"))
    assert script["PAGE"].read_text() == script["page"]()


def test_every_attribute_is_explained():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "operators.md").read_text()))
    for operator in OPERATORS.values():
        for attribute in operator.attributes:
            assert {attribute.name, *map(str, attribute.choices)} <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
