"""Reads and writes test cases in the folder layout of ONNX's backend tests.

A case holds `model.onnx` and `test_data_set_N/{input,output}_N.pb`.
"""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from ortgrad.graphs.files.models import INLINE_LIMIT, model_files, read_model
from ortgrad.graphs.files.writing import Role, check_distinct, real_path, staged, writing
from ortgrad.graphs.runtime.arrays import native_array
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.array_files import read_named
from ortgrad.tools.validate.feeds import required_inputs

CASE_VERSION = 1
# The format version is stored in the model's metadata, so that other test runners see nothing but
# the usual files.
VERSION_KEY = "ortgrad.case_version"
MODEL_FILE = "model.onnx"

_FIRST_DATA_SET = "test_data_set_0"
_TENSOR_FILE = r"(?:input|output)_([0-9]+)\.pb"
_UNFINISHED = "unfinished"


@dataclasses.dataclass(frozen=True)
class DataSet:
    name: str
    inputs: dict[str, Array]
    outputs: dict[str, Array]  # Sequences and optionals are left out.


def write_case(
    folder: str | os.PathLike[str],
    model: onnx.ModelProto,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
) -> None:
    """Write a case, or replace one of ours and keep the folder's other files.

    The mappings are in the graph's order.
    """
    folder = Path(folder)
    files = {
        Path(_FIRST_DATA_SET, f"{kind}_{index}.pb"): _serialized(name, array)
        for kind, arrays in (("input", inputs), ("output", outputs))
        for index, (name, array) in enumerate(arrays.items())
    }
    files[Path(MODEL_FILE)] = _stamped(model, str(CASE_VERSION))
    check_replaceable(folder)
    with writing(folder):
        if folder.exists():
            _replace(folder, files)
            return
        target = real_path(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".ortgrad-") as scratch:
            draft = Path(scratch, "case")
            (draft / _FIRST_DATA_SET).mkdir(parents=True)
            for path, data in files.items():
                _write_through(draft / path, data)
            draft.rename(target)


def case_files(role: str, folder: Path, others: Iterable[Path] = ()) -> list[Role]:
    """Lists the paths that writing a case would replace or remove.

    `others` are files that the same command will write, and that may then appear in the folder.
    """
    data_set = folder / _FIRST_DATA_SET
    names = (real_path(path).name for path in others)
    coming = (data_set / name for name in names if re.fullmatch(_TENSOR_FILE, name))
    with writing(folder):
        tensors = {*_tensor_files(data_set), *coming}
    return [(role, path) for path in (folder, folder / MODEL_FILE, data_set, *sorted(tensors))]


def case_inputs(role: str, folder: Path) -> list[Role]:
    """Lists the paths that checking a case reads."""
    tensors = ((role, path) for path in folder.glob("test_data_set_*/*.pb"))
    return [(role, folder), *model_files(role, folder / MODEL_FILE), *tensors]


def check_replaceable(folder: Path) -> None:
    """Refuses a folder that holds a model or tensors which ortgrad did not write."""
    model_path, version = folder / MODEL_FILE, None
    with writing(folder):
        require(folder.is_dir() or not folder.exists(), f"{folder}: cannot write it: not a folder")
        has_model, tensors = model_path.is_file(), _tensor_files(folder / _FIRST_DATA_SET)
    if has_model:
        with contextlib.suppress(InputError):
            version = read_model(model_path).metadata_props.get(VERSION_KEY)
    if version is None:
        for path in (model_path, *tensors):
            advice = "move it, or choose another folder"
            require(not os.path.lexists(path), f"{path}: ortgrad did not write it; {advice}")
    elif version != _UNFINISHED:
        with blame(str(folder)):
            _check_version(version)


def _replace(folder: Path, files: Mapping[Path, bytes]) -> None:
    """Replaces the files of an existing case.

    A stub stands in for the model until the last step, so that no reader accepts a mix of old and
    new files after an interruption.
    """
    (folder / _FIRST_DATA_SET).mkdir(exist_ok=True)
    check_distinct([(str(path), folder / path) for path in files], [])
    # The stack publishes the drafts in reverse order, so the model comes last.
    with contextlib.ExitStack() as drafts:
        for path, data in reversed(list(files.items())):
            _write_through(drafts.enter_context(staged(folder / path)), data)
        with staged(folder / MODEL_FILE) as stub:
            empty = onnx.helper.make_model(onnx.helper.make_graph([], _UNFINISHED, [], []))
            stub.write_bytes(_stamped(empty, _UNFINISHED))
        for stale in _tensor_files(folder / _FIRST_DATA_SET):
            if stale.relative_to(folder) not in files:
                stale.unlink()


def _write_through(path: Path, data: bytes) -> None:
    """Writes and syncs a file, so that a full disk is noticed before anything is replaced."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _tensor_files(data_set: Path) -> list[Path]:
    return _numbered(data_set, _TENSOR_FILE)


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """Returns the folder's entries that match `pattern`, in the order of their numbers."""
    paths = folder.iterdir() if folder.is_dir() else ()
    found = [(int(match[1]), path) for path in paths if (match := re.fullmatch(pattern, path.name))]
    return [path for _, path in sorted(found)]


def _serialized(name: str, array: Array) -> bytes:
    require(array.nbytes < INLINE_LIMIT, f"tensor {name!r} is too large for a .pb file")
    data: bytes = onnx.numpy_helper.from_array(native_array(array), name).SerializeToString()
    return data


def _stamped(model: onnx.ModelProto, version: str) -> bytes:
    """Serializes a copy of the model with the case's format version in its metadata."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(copy, metadata | {VERSION_KEY: version})
    data: bytes = copy.SerializeToString(deterministic=True)
    return data


def _check_version(version: str) -> None:
    require(version != _UNFINISHED, "writing this case was interrupted; write it again")
    cause = f"the case has format version {version!r}, and this ortgrad knows {CASE_VERSION}"
    require(version == str(CASE_VERSION), f"{cause}; upgrade ortgrad")


def read_case(folder: Path) -> tuple[ir.Model, list[DataSet]]:
    try:
        with blame(str(folder)):
            require(folder.is_dir(), "there is no such folder")
            if not (folder / MODEL_FILE).exists():
                inner = min(folder.glob(f"*/{MODEL_FILE}"), default=None)
                hint = f"; name one case, such as {inner.parent}" if inner else ""
                raise InputError(f"this is not a test case: it has no {MODEL_FILE}{hint}")
        model = read_model(folder / MODEL_FILE)
        with blame(str(folder)):
            _check_version(model.metadata_props.get(VERSION_KEY, str(CASE_VERSION)))
            paths = _numbered(folder, r"test_data_set_([0-9]+)")
            require(bool(paths), f"this is not a test case: it has no {_FIRST_DATA_SET}")
        return model, [_read_data_set(path, model.graph) for path in paths]
    except OSError as error:
        raise InputError(f"{folder}: cannot read it: {error.strerror or error}") from error


def _read_data_set(folder: Path, graph: ir.Graph) -> DataSet:
    for value in graph.inputs:
        is_tensor = isinstance(value.type, ir.TensorType)
        require(is_tensor, f"{folder}: input {value.name!r}: only numeric tensors can be validated")
    inputs = _read_tensors(folder, "input", graph.inputs, required_inputs(graph))
    names = [value.name or "" for value in graph.outputs]
    return DataSet(folder.name, inputs, _read_tensors(folder, "output", graph.outputs, names))


def _read_tensors(
    folder: Path, kind: str, values: Sequence[ir.Value], wanted: Sequence[str]
) -> dict[str, Array]:
    """Reads a data set's input or output tensors.

    A tensor keeps its own name if the model knows that name. Otherwise its file's number decides.
    """
    types = {value.name: value.type for value in values}
    others = (ir.SequenceType, ir.OptionalType)
    tensors = [name for name in wanted if not isinstance(types[name], others)]
    arrays: dict[str, Array] = {}
    for path in _numbered(folder, rf"{kind}_([0-9]+)\.pb"):
        index = int(path.stem.removeprefix(f"{kind}_"))
        place = wanted[index] if index < len(wanted) else None
        if place is not None and place not in tensors:
            continue
        (own_name, array), *_ = read_named(path).items()
        name = own_name if own_name in types else place
        if name is None:
            raise InputError(f"{path}: the model has only {len(wanted)} {kind}(s)")
        fresh = name not in arrays or wanted.count(name) > 1
        require(fresh, f"{path}: another file holds {kind} {name!r} too")
        arrays[name] = array
    for name in tensors:
        file = folder / f"{kind}_{wanted.index(name)}.pb"
        require(name in arrays, f"{file}: {kind} {name!r} is missing")
    return arrays
