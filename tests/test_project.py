"""Rules about the project itself."""

import ast
import itertools
import re
import runpy
import shlex
import shutil
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from ortgrad.opset.core.table import OPERATORS
from ortgrad.tools.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = ("opset", "kernels", "graphs", "tools")


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    sources = "".join(path.read_text() for path in (ROOT / layer).rglob("*.py"))
    imported = set(re.findall(r"(?:from|import) ortgrad\.(\w+)", sources))
    assert imported and imported <= set(LAYERS[: LAYERS.index(layer) + 1])


# These tables hold what one backend does for each operator, and not a property of operators.
BACKEND_TABLES = {
    "graphs/convert/mapping/apply.py": "RULES",
    "opset/pointwise/operations.py": "OPERATIONS",
    "tools/bench/torch_network.py": "_CALLS",
}
PART_OF_A_NAME = r"op_type\b.*\.(startswith|endswith)$"
OPERATOR_TYPES = {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == ""}


def lists_of_operator_types(source, allowed=None):
    """Yields the line of each collection of several types, and of each test on part of a name."""
    for statement in ast.parse(source).body:
        if allowed and re.match(rf"{allowed}\b", ast.unparse(statement)):
            continue
        for node in ast.walk(statement):
            words = []
            if isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict):
                items = node.keys if isinstance(node, ast.Dict) else node.elts
                words = [item.value for item in items if isinstance(item, ast.Constant)]
            elif isinstance(node, ast.Attribute) and re.search(PART_OF_A_NAME, ast.unparse(node)):
                yield node.lineno
            if len(OPERATOR_TYPES.intersection(words)) > 1:
                yield node.lineno


def test_only_the_records_list_operator_types():
    """Ask `has_trait` instead, or give the records a new trait."""
    paths = (path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
    found = [
        f"{path}:{line}"
        for path in paths
        if not path.is_relative_to("opset/standard")
        for line in lists_of_operator_types(
            (ROOT / path).read_text(), BACKEND_TABLES.get(str(path))
        )
    ]
    assert found == []


def test_a_list_of_operator_types_is_noticed():
    source = (
        'A = ("Add", "Mul")\nB = {"Relu": 1, "Tanh": 2}\nnode.op_type.startswith("Re")\n["Add"]'
    )
    assert list(lists_of_operator_types(source)) == [1, 2, 3]


@pytest.fixture
def readme(tmp_path, monkeypatch):
    """Returns the README's text, in a folder with the model that it suggests."""
    text = (ROOT / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / re.search(r"copy `(.*?)`", text)[1], "model.onnx")
    return text


def test_the_readmes_python_runs(readme):
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)), names)
    assert names["dw"][0, 0, 0, 0] == pytest.approx(names["x"][:, 0, :62, :62].sum())
    assert names["losses"][-1] < names["losses"][0] and Path("tuned.onnx").is_file()


def test_the_readmes_commands_run(readme):
    for colour, shade in itertools.product(("red", "blue"), range(6)):
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + shade, 30), colour).save(f"photos/{colour}/{shade}.jpg")
    for command in re.findall(r"\$ ortgrad (.*)", readme):
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0, command
    assert Path("fast.onnx").is_file() and "blue" in result.stdout


@pytest.mark.parametrize("name", ["operator_reference.py", "operator_table.py"])
def test_a_generated_page_follows_the_records(name):
    script = runpy.run_path(str(ROOT / "scripts" / name))
    assert script["PAGE"].read_text() == script["page"](), f"run scripts/{name}"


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_rows_of_a_table_are_equally_long(page):
    """A bar ends a cell even inside backticks, unless it is escaped."""
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
        bars = {row: len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}
        assert len(set(bars.values())) == 1, max(bars, key=bars.get)
