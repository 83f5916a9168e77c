"""Reads models in any of the forms that users have, and writes them atomically."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ortgrad.graphs.files.writing import Role, publish, real_path, staged
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import Array

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

# The weights of one file may take this many bytes. Protobuf's limit is 2 GiB, and the rest is left
# for the graph.
INLINE_LIMIT = 2**31 - 2**27
_SMALLEST_EXTERNAL = 1024
_HUB_REPOSITORIES = ("models--", "datasets--", "spaces--")


def read_model(source: ModelSource) -> ir.Model:
    """Reads a model that the caller may change. External data stays on disk until it is needed."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        with blame(str(path)):
            return _deserialize(_parse(read_bytes(path)), path.absolute())
    if isinstance(source, bytes | bytearray | memoryview):
        return _deserialize(_parse(bytes(source)), None)
    if isinstance(source, onnx.ModelProto):
        private = onnx.ModelProto()
        # The proto is copied because the IR's tensors write their names through to it.
        private.CopyFrom(source)
        return _deserialize(private, None)
    raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}")


def model_files(role: str, source: ModelSource, model: ir.Model | None = None) -> list[Role]:
    """Lists the files that a model is read from, its external weights included.

    Pass `model` if `read_model` has just returned it, to save reading it again.
    """
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source)
    if model is None and os.path.isfile(path):  # noqa: PTH113 (never raises)
        model = read_model(path)  # A pipe is left alone, since it can be read only once.
    tensors = () if model is None else _tensors(model)
    weights = {tensor.path for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    return [(role, real_path(path)), *((f"the weights of {role}", Path(each)) for each in weights)]


def copy_model(model: ir.Model) -> ir.Model:
    """Returns a copy that the caller may change. It shares the weights with the original.

    The nodes must be in topological order.
    """
    copied = model.clone()
    for graph in copied.graphs():
        computed = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *computed):
            value.type = copy.copy(value.type)  # Setting a value's dtype writes to its type.
    return copied


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Returns a proto that holds all its data, so that it works from any folder."""
    load_external_data(model)
    return ir.serde.serialize_model(model)


def load_external_data(model: ir.Model) -> None:
    _replace_external(model, _in_memory)


def fits_one_file(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in _tensors(model)) < INLINE_LIMIT


def write_model(model: ir.Model, path: Path) -> None:
    """Write one file, or two if protobuf cannot hold the weights."""
    with staged(path) as draft:
        if fits_one_file(model):
            draft.write_bytes(to_proto(model).SerializeToString())
            return
        target = real_path(path)
        # Readers look for the weights beside the name that they were given, so a link needs one.
        folders = {target.parent, real_path(path.parent)}
        sidecar = _free_sidecar_name(target, folders)
        _load_attributes(model)
        ir.save(
            model,
            draft,
            format="protobuf",
            external_data=sidecar,
            size_threshold_bytes=_SMALLEST_EXTERNAL,
        )
        publish(draft.with_name(sidecar), target.with_name(sidecar), like=target)
        for folder in folders - {target.parent}:
            (folder / sidecar).symlink_to(os.path.relpath(target.with_name(sidecar), folder))


def _free_sidecar_name(target: Path, folders: set[Path]) -> str:
    """Returns an unused name for the file of external weights.

    The name must be new, because the model being replaced needs its weights until the last moment.
    """
    stem = target.name.encode(errors="replace").decode()  # A proto holds only UTF-8.
    names = (f"{stem}{f'.{n}' if n else ''}.data" for n in itertools.count())
    return next(name for name in names if not any(os.path.lexists(f / name) for f in folders))


def _parse(data: bytes) -> onnx.ModelProto:
    require(bool(data), "the model is empty")
    require(
        not data.startswith(b"version https://git-lfs"), "this is a Git LFS pointer, not a model"
    )
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise InputError("this is not an ONNX model, or it is truncated") from error


def _deserialize(proto: onnx.ModelProto, path: Path | None) -> ir.Model:
    require(proto.HasField("graph"), "this is not an ONNX model: it has no graph")
    require(len(proto.opset_import) > 0, "the model imports no opset; it may be truncated")
    require(not proto.graph.sparse_initializer, "sparse initializers are not supported")
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        raise malformed(error) from error
    for tensor in _tensors(model):
        with blame(f"tensor {tensor.name!r}"):
            _check_header(tensor)
    _replace_external(model, lambda tensor: _located(tensor, path))
    return model


def malformed(error: BaseException) -> InputError:
    """Returns an error with the root cause alone. onnx-ir's wrappers print the whole model."""
    while error.__cause__ is not None:
        error = error.__cause__
    return InputError(f"the model is malformed: {error}")


def _check_header(tensor: ir.TensorProtocol) -> None:
    try:
        dtype = tensor.dtype
    except ValueError as error:
        raise InputError(f"its type is unknown: {error}") from error
    require(dtype != ir.DataType.UNDEFINED, "it has no type")
    require(min(tensor.shape.numpy(), default=0) >= 0, f"its shape {tensor.shape} is negative")


def _located(tensor: ir.ExternalTensor, model_path: Path | None) -> ir.ExternalTensor:
    """Checks an external tensor's file, and returns the tensor with all links resolved."""
    with blame(f"tensor {tensor.name!r}"):
        where = f"its data is in {os.fspath(tensor.location)!r}"
        if model_path is None:
            raise InputError(f"{where}; pass the model's path, or load its external data first")
        require("\0" not in os.fspath(tensor.location), f"{where}, which is no file name")
        path = real_path(model_path.parent / tensor.location)
        inside = any(map(path.is_relative_to, _data_folders(model_path)))
        require(inside, f"{where}, outside the model's folder")
        require(os.path.isfile(path), f"{where}, which is missing")  # noqa: PTH113 (never raises)
        complete = path.stat().st_size >= (tensor.offset or 0) + tensor.nbytes
        require(complete, f"{where}, which is truncated")
    return ir.ExternalTensor(
        path.name,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
        base_dir=path.parent,
    )


def _data_folders(model_path: Path) -> list[Path]:
    """Returns the folders where ORT lets a model's external data lie, once links are followed.

    These are the folder of its path, and that of the file which the path links to. A snapshot
    in a Hugging Face cache links to the blobs of its repository, which may link on to blobs that
    the whole cache shares, so there it is both of those.
    """
    folder, model = real_path(model_path.parent), real_path(model_path)
    folders = [folder, model.parent]
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith(_HUB_REPOSITORIES):
            blobs = [repository / "blobs", repository.parent / "blobs"]
            folders += blobs if any(map(model.is_relative_to, blobs)) else []
    return folders


def _replace_external(
    model: ir.Model, replace: Callable[[ir.ExternalTensor], ir.TensorProtocol]
) -> None:
    for value in _all_initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = replace(value.const_value)
    for node, attribute in _tensor_attributes(model):
        if isinstance(attribute.value, ir.ExternalTensor):
            node.attributes.add(ir.AttrTensor(attribute.name, replace(attribute.value)))


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return ir.Tensor(tensor_array(tensor), tensor.dtype, name=tensor.name)


def tensor_array(tensor: ir.TensorProtocol) -> Array:
    try:
        return tensor.numpy()
    except (AssertionError, OSError, TypeError, ValueError) as error:  # onnx-ir asserts too.
        raise InputError(f"tensor {tensor.name!r} cannot be read: {error}") from error


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for body in bodies:
        for node in ir.traversal.RecursiveGraphIterator(body):
            for attribute in list(node.attributes.values()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield node, attribute


def _load_attributes(model: ir.Model) -> None:
    for node, attribute in _tensor_attributes(model):
        tensor = _in_memory(attribute.as_tensor())
        node.attributes[attribute.name] = ir.AttrTensor(attribute.name, tensor)


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for value in _all_initializers(model):
        if value.const_value is not None:
            yield value.const_value
    for _, attribute in _tensor_attributes(model):
        yield attribute.value  # `as_tensor` would fail on a header that is not yet checked.


def _all_initializers(model: ir.Model) -> Iterator[ir.Value]:
    """Yields every initializer, including those of the subgraphs inside functions."""
    yield from initializers(model)
    for function in model.functions.values():
        for graph in function.subgraphs():
            yield from graph.initializers.values()


def initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]
