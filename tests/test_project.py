"""Rules about the project itself."""

import re
import runpy
from pathlib import Path

import pytest

from ortgrad.opset.table import OPERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = ("opset", "kernels", "graphs", "tools")


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    sources = "".join(path.read_text() for path in (ROOT / layer).rglob("*.py"))
    imported = set(re.findall(r"(?:from|import) ortgrad\.(\w+)", sources))
    assert imported and imported <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_the_readmes_python_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    assert names["y"].shape == (1, 10) and (names["dw"] == 62 * 62).all()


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
