"""The terminal, JSON and HTML forms of a report, on reports made by hand."""

import base64
import dataclasses
import html.parser
import json
import math
import os
import re
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from ortgrad.tools.cases.repro import write_repro
from ortgrad.tools.report import Element, Evidence, NodeResult, OutputResult, Report, terminal
from ortgrad.tools.report.error_map import error_map
from ortgrad.tools.report.html_report import to_html
from ortgrad.tools.report.json_report import to_json
from ortgrad.tools.report.wording import ratio_text
from ortgrad.tools.text import shell_line
from ortgrad.tools.validate import suite

pytestmark = pytest.mark.host_only

PROBLEM = "wgrad:bf16:nhwc:x=1x23x56x98:w=128x3x3x98:stride=3:pad=4x5"
FAULT = NodeResult(
    "stem",
    "Conv",
    "fail",
    ratio=118.5,
    ort_ratio=0.25,
    detail="it is off",
    worst=Element("y", (0, 3, 2), 1.5, 2.25, 0.0063),
    problem=PROBLEM,
    span=("stem", "norm"),
    odd_one_out="subject",
)
MARKUP = "[/bold]\x1b[2J\n</title></svg><script>\"'&"


def passing(count):
    return tuple(NodeResult(f"node{n}", f"Op{n % 40}", "pass", 0.5, 0.4) for n in range(count))


def failing(text, ratios=None):
    """A large report with `text` wherever a model's or a user's words can appear."""
    worst = Element(text, (1, 2), math.nan, -math.inf, 0.0)
    fault = NodeResult(text, text, "fail", math.inf, None, text, worst, PROBLEM, (text,) * 9, "ort")
    later = [dataclasses.replace(fault, name=f"{text}{n}") for n in range(20)]
    skipped = [NodeResult(f"{n}{text}", text, "unchecked", detail=f"{n}{text}") for n in range(20)]
    evidence = Evidence(onnx.ModelProto(), {}, {}, {}, ratios)
    nodes = (*passing(4000), fault, *later, *skipped)
    return Report(nodes, (OutputResult(text, math.inf),) * 30, (text,) * 30, "a trace", evidence)


@pytest.fixture
def screen(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def show(report, **commands):
        terminal.show(report, terminal.operator_table(report), commands, report.notes)
        captured = capsys.readouterr()
        return captured.err + captured.out

    return show


def test_the_screen_describes_the_first_failure(screen):
    skipped = [NodeResult(name, "Loop", "unchecked", detail="no reference") for name in "ab"]
    later = [dataclasses.replace(FAULT, name=name, ratio=1e6) for name in ("norm", "head")]
    text = screen(Report((*passing(2), FAULT, *later, *skipped)), reproduce="ortgrad validate m")
    assert text.endswith(f"""
FAIL: Conv node 'stem'
problem      {PROBLEM}
cause        it is off
span         2 nodes judged as one: 'stem', 'norm'
odd one out  ortgrad; the reference and ORT's kernel agree
error/bound  118.5 (ORT's kernel: 0.250)
worst        'y' at [0, 3, 2] is 1.5, not 2.25 ± 0.0063
also failed  'head'
judged       ortgrad: 2 pass, 3 fail, 2 unchecked
unchecked    2 nodes: no reference (Loop)
reproduce    ortgrad validate m
""")


def test_rounding_does_not_carry_a_ratio_across_the_bound():
    assert list(map(ratio_text, (0.9999, 1, 1.0001))) == ["0.999", "1.000", "1.001"]


@pytest.mark.parametrize(
    "report",
    [
        Report(passing(5000), notes=("a note",) * 50),
        *(Report(passing(count)) for count in range(18, 24)),
        failing("/a/long/name" * 40),
        failing(MARKUP),
    ],
)
def test_any_report_fits_one_screen(screen, report):
    command = "ortgrad validate " + "x" * 120
    text = screen(report, reproduce=command)
    assert sum(max(math.ceil(len(line) / 80), 1) for line in text.splitlines()) < 24
    assert command in text and ("PASS: " if report.ok else "FAIL: ") in text


def test_names_stay_text_on_the_screen(screen):
    text = screen(failing(MARKUP))
    assert "\x1b" not in text and "node '[/bold]\\x1b[2J\\n</title>" in text


@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        (Report(()), "FAIL: no node could be checked"),
        (Report((NodeResult("a", "If", "unchecked"),)), "FAIL: no node could be checked"),
        (Report(passing(1), (OutputResult("y", math.inf),)), "FAIL: output 'y' differs"),
        (Report(passing(1), (OutputResult("y", 0.5),)), "PASS: 1 node within bounds"),
    ],
)
def test_verdicts_without_a_faulty_node(screen, report, verdict):
    assert verdict in screen(report)
    assert verdict.replace(":", "") in Page(to_html(report, "m", {})).text


def test_a_shell_reads_a_command_back():
    words = ["a b", "it's", "$HOME", "*", "", "é", "new\nline's\\!", os.fsdecode(b"\xff1")]
    line = shell_line(["printf", "%s\\0", *words])
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert line.isprintable() and os.fsdecode(printed).split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("on_terminal", "delay", "shown"), [(True, 0, True), (True, 60, False), (False, 0, False)]
)
def test_progress_needs_a_terminal_and_a_long_run(capsys, monkeypatch, on_terminal, delay, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    monkeypatch.setattr(terminal, "PROGRESS_DELAY", delay)
    with terminal.progress_bar() as advance:
        advance(1, 4)
        time.sleep(0.2)
    captured = capsys.readouterr()
    assert captured.out == "" and ("25%" in captured.err if shown else captured.err == "")


def test_version_1_of_the_json_report():
    """Programs read this format. Fields may be added; none may change."""
    report = Report((FAULT,), (OutputResult("y", 0.5),), ("a note",), "a trace")
    document = json.loads(to_json(report, "ortgrad validate m"))
    assert document.pop("ortgrad") and document == {
        "version": 1,
        "command": "ortgrad validate m",
        "subject": "a trace",
        "environment": {},
        "ok": False,
        "first_failure": "stem",
        "nodes": [
            {
                "name": "stem",
                "op_type": "Conv",
                "verdict": "fail",
                "ratio": 118.5,
                "ort_ratio": 0.25,
                "detail": "it is off",
                "problem": PROBLEM,
                "span": ["stem", "norm"],
                "runs_as": [],
                "odd_one_out": "subject",
                "worst": {
                    "tensor": "y",
                    "index": [0, 3, 2],
                    "got": 1.5,
                    "expected": 2.25,
                    "bound": 0.0063,
                },
            }
        ],
        "outputs": [
            {
                "name": "y",
                "ok": True,
                "error": 0.5,
                "ort_error": None,
                "ratio": None,
                "allowance": None,
                "detail": "",
                "worst": None,
            }
        ],
        "notes": ["a note"],
    }


def test_every_json_field_is_documented():
    text = to_json(Report((FAULT,), (OutputResult("y", 0.5),)), "")
    page = (Path(__file__).parents[3] / "docs" / "validation.md").read_text()
    assert set(re.findall(r'"(\w+)":', text)) <= set(re.findall(r"`(\w+)`", page))


def test_json_is_strict():
    document = json.loads(to_json(failing(MARKUP), ""), parse_constant=pytest.fail)
    node = document["nodes"][4000]
    assert document["first_failure"] == node["name"] == MARKUP and node["ratio"] == "Infinity"
    assert (node["worst"]["got"], node["worst"]["expected"]) == ("NaN", "-Infinity")


def test_a_joined_report_keeps_its_first_failure_and_that_evidence():
    first, second = (Evidence(onnx.ModelProto(), {}, {}, {}, None) for _ in range(2))
    joined = suite.join(
        {
            ("net", "fp32"): Report(passing(1)),
            ("net", "bf16"): Report((FAULT,), evidence=first),
            ("net", "fp16"): Report((FAULT,), evidence=second),
        }
    )
    assert joined.first_failure == joined.nodes[1].span[0] == "net/bf16/stem"
    assert joined.evidence is first


def test_a_repro_stores_any_name_and_bf16_as_float32(tmp_path):
    x = np.array([1.5, -3], ml_dtypes.bfloat16)
    write_repro(tmp_path, Evidence(onnx.ModelProto(), {"file": x}, {"/y": x}, {"/y": -x}, None))
    with np.load(tmp_path / "trace.npz") as trace:
        assert trace["file"].dtype == np.float32 and trace["/y"].tolist() == [-1.5, 3]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        """The palette indices of each image."""
        for source in (attrs["src"] for tag, attrs in self.tags if tag == "img"):
            png = base64.b64decode(source.removeprefix("data:image/png;base64,"))
            width, height = struct.unpack_from(">II", png, png.index(b"IHDR") + 4)
            rows = zlib.decompress(png[png.index(b"IDAT") + 4 :])
            yield np.frombuffer(rows, np.uint8).reshape(height, width + 1)[:, 1:]


def test_a_models_words_add_no_markup_to_the_page():
    plain, marked = (
        Page(to_html(failing(text, np.ones((2, 2))), text, {"reproduce": text}))
        for text in ("plain", MARKUP)
    )
    assert marked.tags == plain.tags and "</svg><script>\"'&" in marked.text


def test_a_large_page_is_light_self_contained_and_keeps_its_failure():
    source = to_html(
        failing("faulty", np.random.default_rng(0).exponential(size=(300, 300))), "", {}
    )
    page = Page(source)
    assert len(source) < 120_000 and not re.search(r"<script|href|url\(|@import|https?:", source)
    assert all(attrs.get("src", "data:").startswith("data:") for _, attrs in page.tags)
    marked = {tag for tag, attrs in page.tags if attrs.get("class") == "fail"}
    assert {"rect", "tr"} <= marked and len(list(page.pictures())) == 3


def test_the_picture_shows_where_the_error_lies():
    ratios = np.zeros((1, 4, 6, 8), np.float32)
    ratios[0, 2, 5, 1:4] = 1, 1.01, 500
    ratios[0, 2, 5, 6:] = np.inf, np.nan
    page = Page(error_map("y", ratios))
    _, plane, *_ = page.pictures()
    assert plane[5].tolist() == [0, 1, 2, 4, 0, 0, 5, 5] and not plane[:5].any()
    assert "4 of 192 elements" in page.text and "axis 3 (8)wrong at 2 to 3, 6 to 7" in page.text


@pytest.mark.parametrize("shape", [(), (1, 1), (2_000_003,), (3, 1001, 997), (2, 3, 1, 4, 5, 6)])
def test_one_bad_element_shows_in_every_view(shape):
    ratios = np.zeros(shape)
    ratios.flat[-1] = np.nan
    pictures = list(Page(error_map("y", ratios)).pictures())
    assert pictures
    for picture in pictures:
        assert picture[-1, -1] and np.count_nonzero(picture) == 1 and picture.size < 10_000
