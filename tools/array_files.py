"""Reads arrays from .npz, .npy and .pb files.

The format is recognized by the file's content, and nothing is ever unpickled.
"""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ortgrad.graphs.runtime.arrays import native_array
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.numerics import Array

UNNAMED = ""

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_PICKLED = "it holds pickled objects, which are never loaded"
_LFS = b"version https://git-lfs"
_TYPES = frozenset(onnx.TensorProto.DataType.values()) - {onnx.TensorProto.UNDEFINED}


def read_named(path: Path) -> dict[str, Array]:
    """Returns a file's arrays by name, in C order and native byte order.

    An array without a name has the key UNNAMED.
    """
    with blame(str(path)):
        try:
            with path.open("rb") as file:
                return _read(file if file.seekable() else io.BytesIO(file.read()), path.suffix)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror or error}") from error


def read_arrays(path: Path, input_names: Sequence[str] = ()) -> dict[str, Array]:
    """Returns a file's arrays, keyed by the model input that each is for.

    An unnamed array goes to the only one of `input_names`, or to the one that the file is named
    after. Without `input_names` it stays under UNNAMED, which `complete_feeds` understands.
    """
    arrays = read_named(path)
    # np.savez(path, x) gives its only array this name.
    if list(arrays) == ["arr_0"] and "arr_0" not in input_names:
        arrays = {UNNAMED: arrays["arr_0"]}
    if list(arrays) != [UNNAMED] or not input_names:
        return arrays
    with blame(str(path)):
        name = path.stem if path.stem in input_names else only_input(input_names)
    return {name: arrays[UNNAMED]}


def only_input(names: Sequence[str]) -> str:
    """Returns the input that an unnamed array is for, and refuses a model that has several."""
    advice = f"the model has inputs {list(names)}; name them in an .npz file"
    require(len(names) == 1, f"the array has no name, and {advice}")
    return names[0]


def _read(file: IO[bytes], suffix: str) -> dict[str, Array]:
    start = file.read(len(_LFS))
    file.seek(0)
    require(bool(start), "the file is empty")
    require(start != _LFS, "this is a Git LFS pointer, not the data; run `git lfs pull`")
    require(not start.startswith(_PICKLES), "this is a pickle, which is never loaded; use np.savez")
    if start.startswith(_ZIP):
        return _read_npz(file)
    if start.startswith(_NPY):
        return {UNNAMED: _read_npy(file)}
    kind = suffix.lower()
    require(kind not in (".npz", ".npy"), f"this is not an {kind} file, or it is truncated")
    return _read_pb(file.read())


def _read_npz(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with reading_archive(), zipfile.ZipFile(file) as archive:
        require_memory("unpacking it", sum(each.file_size for each in archive.infolist()))
        for name, member in member_names(archive).items():
            with blame(f"array {name!r}"), archive.open(member) as stream:
                arrays[name] = read_member(stream)
    return arrays


@contextlib.contextmanager
def reading_archive() -> Iterator[None]:
    """Turns whatever a damaged .npz file raises into an InputError."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror or error}") from error
    except (EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"this .npz file is truncated or damaged: {error}") from error


def member_names(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Returns the members of an .npz file by the names of their arrays."""
    for name in archive.namelist():
        holds = f"it holds {name!r}; if it is a zip of files, unpack it first"
        require(name.endswith(".npy"), f"this is not an .npz file: {holds}")
    require(bool(archive.namelist()), "the file holds no arrays")
    return {member.filename.removesuffix(".npy"): member for member in archive.infolist()}


def read_member(stream: IO[bytes]) -> Array:
    array = _read_npy(stream)
    # The checksum is compared only once the end is read.
    require(not stream.read(1), "it is damaged: it is longer than its shape")
    return array


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns the shape of an .npy array, whether it is in Fortran order, and its type."""
    with _parsing_npy():
        short = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    require(not dtype.hasobject, _PICKLED)
    return shape, by_columns, _meant_type(dtype)


def _read_npy(file: IO[bytes]) -> Array:
    with _parsing_npy():
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    return native_array(array.view(_meant_type(array.dtype)))


@contextlib.contextmanager
def _parsing_npy() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise InputError("it is too large for memory, or its header is damaged") from error
    except Exception as error:  # NumPy passes on whatever its parser or a decompressor raises.
        require("Object arrays" not in str(error), _PICKLED)
        cause = str(error).partition("\n")[0]
        raise InputError(f"it is truncated or damaged: {cause}") from error


def _meant_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy has no name for bf16, and saves it as two raw bytes."""
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def _read_pb(data: bytes) -> dict[str, Array]:
    unknown = "this is not an .npz, .npy or .pb tensor file, or it is truncated"
    try:
        tensor = onnx.TensorProto.FromString(data)
        if tensor.data_type not in _TYPES:
            is_model = onnx.ModelProto.FromString(data).HasField("graph")
            raise InputError("this is an ONNX model, not a tensor" if is_model else unknown)
    except DecodeError as error:
        raise InputError(unknown) from error
    inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    require(inline, "its data is in another file, which only a model's tensors may use")
    require(min(tensor.dims, default=0) >= 0, f"its shape {list(tensor.dims)} is negative")
    require(isinstance(tensor.name, str), unknown)  # Protobuf gives bytes if it is not UTF-8.
    try:
        return {tensor.name: onnx.numpy_helper.to_array(tensor)}
    except (MemoryError, TypeError, ValueError) as error:
        cause = f"its data does not fit its shape {list(tensor.dims)}"
        raise InputError(f"it is truncated or damaged: {cause}") from error
