"""Writes the graph as text after each pass, if ORTGRAD_DUMP_PASSES names a folder."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ortgrad.graphs.files.writing import writing
from ortgrad.graphs.ir.editing import constant
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.ir.provenance import added_roundings, original, origins
from ortgrad.graphs.passes.base import Outcome
from ortgrad.opset.core.errors import blame
from ortgrad.opset.core.shapes import Dim, show
from ortgrad.opset.core.table import attributes_of, describe
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.pointwise.program import Program

VARIABLE = "ORTGRAD_DUMP_PASSES"
_LONGEST_SHOWN = 8


class Dump:
    """Each graph gets a new numbered folder, so nothing is ever overwritten."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._numbers = editor, itertools.count()
        self._size_names: dict[Dim, str] = {}
        root = os.environ.get(VARIABLE)
        self._folder = _new_folder(Path(root)) if root else None

    def write(self, outcome: Outcome) -> None:
        if self._folder is None:
            return
        path = self._folder / f"{next(self._numbers):02}_{outcome.name}.txt"
        # A name in a model may hold anything, such as a line break or a terminal's escape.
        lines = (each if each.isprintable() else repr(each)[1:-1] for each in self._lines(outcome))
        with blame(VARIABLE), writing(path):
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def _lines(self, outcome: Outcome) -> Iterator[str]:
        yield f"# rewrote {len(outcome.rewritten)}, declined {len(outcome.declined)}"
        yield from (f"# rewrote {describe(node)}" for node in outcome.rewritten)
        yield from (f"# declined {describe(node)}: {why}" for node, why in outcome.declined)
        yield ""
        yield from (f"input {self._result(value)}" for value in self._editor.graph.inputs)
        yield from map(self._node, self._editor.graph)

    def _node(self, node: ir.Node) -> str:
        inputs = ", ".join(map(_operand, node.inputs)).rstrip(", ")
        if not node.outputs:
            return f"output {node.name} = {inputs}"
        results = ", ".join(self._result(value) for value in node.outputs if value.name)
        op_type = f"step.{node.op_type}" if node.domain == STEP else node.op_type
        notes = [f"from {', '.join(origins(node))}"]
        notes += [
            f"holds {tensor.name}" + " channels-last" * tensor.channels_last
            for value in node.outputs
            if (tensor := original(value)) and value.name not in ("", tensor.name)
        ]
        notes += [f"rounds {rounding.what.value}" for rounding in added_roundings(node)]
        return f"{results} = {op_type}{_attributes(node)}({inputs})  # {'; '.join(notes)}"

    def _result(self, value: ir.Value) -> str:
        known = self._editor.known.get(value)
        shape = (
            "" if known is None or known.shape is None else show(list(map(self._size, known.shape)))
        )
        return f"{value.name}: {value.dtype.short_name() if value.dtype else '?'}{shape}"

    def _size(self, size: Dim) -> Dim:
        if size is None or isinstance(size, int):
            return size
        return self._size_names.setdefault(size, f"s{len(self._size_names)}")


def _operand(value: ir.Value | None) -> str:
    """Shows a constant number, or a short list of integers, in place of its name."""
    if value is None:
        return ""
    tensor = value.const_value
    short = tensor is not None and tensor.size <= (
        _LONGEST_SHOWN if tensor.dtype.is_integer() else 1
    )
    array = constant(value) if short else None
    return f"{value.name}" if array is None else f"{array.tolist()}"


def _attributes(node: ir.Node) -> str:
    shown = attributes_of(node)
    if node.domain and shown.keys() >= (encoded := Program.identity().attributes().keys()):
        program = Program.of(shown)
        shown = {name: value for name, value in shown.items() if name not in encoded}
        shown["program"] = " ".join(step.op for step in program.steps)
    items = [
        f"{name}={value if isinstance(value, int | float | str | tuple | list) else '...'}"
        for name, value in shown.items()
    ]
    return f"<{', '.join(items)}>" if items else ""


def _new_folder(root: Path) -> Path:
    with blame(VARIABLE), writing(root):
        root.mkdir(parents=True, exist_ok=True)
        folders = (root / f"graph_{number}" for number in itertools.count(1))
        while True:
            with contextlib.suppress(FileExistsError):
                (folder := next(folders)).mkdir()
                return folder
