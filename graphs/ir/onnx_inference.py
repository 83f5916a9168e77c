"""What ONNX's schemas tell of one node: its types, and its shapes if we have no rule."""

import collections
import functools
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from ortgrad.opset.core.numerics import FLOAT32, NARROW_TYPES
from ortgrad.opset.core.shapes import Dim, ValueInfo
from ortgrad.opset.standard.schemas import schema_of

_ERRORS = (
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    ir.serde.SerdeError,
    RuntimeError,
    ValueError,
)


@functools.lru_cache(maxsize=1024)
def type_variables(
    op_type: str, opset: int, domain: str, inputs: int, outputs: int
) -> list[list[int]]:
    """Returns the groups of ports that share a type. Outputs are numbered after the inputs."""
    if (schema := schema_of(op_type, opset, domain)) is None:
        return []
    groups = collections.defaultdict(list)
    # Later outputs are left to inference: Dropout's mask changes its type with the opset.
    for ports, first, count in ((schema.inputs, 0, inputs), (schema.outputs, inputs, outputs > 0)):
        for index in range(count if ports else 0):
            port = ports[min(index, len(ports) - 1)]  # The last may be variadic.
            if port.is_homogeneous:
                groups[port.type_str].append(first + index)
    return list(groups.values())


def tied_type(node: ir.Node, opset: int, inputs: Sequence[ValueInfo | None]) -> ir.DataType | None:
    """Returns the type of the first output, if the schema makes it that of an input."""
    for group in type_variables(node.op_type, opset, node.domain, len(inputs), len(node.outputs)):
        if group[-1] == len(inputs):
            tied = (inputs[index] for index in group[:-1])
            return next((each.dtype for each in tied if each and each.dtype), None)
    return None


class OnnxInference:
    """Runs ONNX's inference on single nodes. It carries dynamic sizes through by their names."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._names: dict[Dim, str] = {}
        self._sizes: dict[str, Dim] = {}
        # The types of sequences and other containers, which hold the shapes of their tensors.
        self._containers: dict[ir.Value, onnx.TypeProto] = {}

    def infer(self, node: ir.Node, inputs: Sequence[ValueInfo | None]) -> list[ValueInfo]:
        """ONNX refuses the mixes of float types that real files have, so float32 is tried too."""
        opset = self._opsets.get(node.domain, 0)
        if not onnx.defs.has(node.op_type, opset, node.domain):
            return [ValueInfo()] * len(node.outputs)
        found = self._infer(node, opset, inputs)
        narrow = [bool(each and each.dtype in NARROW_TYPES) for each in inputs]
        if found[0].dtype is not None or not any(narrow):
            return found
        wide = [
            ValueInfo(FLOAT32, each.shape) if each and is_narrow else each
            for each, is_narrow in zip(inputs, narrow, strict=True)
        ]
        first = tied_type(node, opset, inputs) if node.domain == "" else None
        return [
            ValueInfo(first if each.dtype == FLOAT32 else each.dtype, each.shape)
            for each in self._infer(node, opset, wide)
        ]

    def _infer(
        self, node: ir.Node, opset: int, inputs: Sequence[ValueInfo | None]
    ) -> list[ValueInfo]:
        types, data = {}, {}
        for value, known in zip(node.inputs, inputs, strict=True):
            if value is None or known is None or not value.name:
                continue
            if known.dtype is not None:
                shape = None if known.shape is None else list(map(self._name, known.shape))
                types[value.name] = onnx.helper.make_tensor_type_proto(known.dtype, shape)
                if (array := known.as_array()) is not None and array.dtype != object:
                    data[value.name] = onnx.numpy_helper.from_array(array)
            elif value.type is not None:
                types[value.name] = (
                    self._containers.get(value) or ir.serde.serialize_value(value).type
                )
            else:
                return [ValueInfo()] * len(node.outputs)
        try:
            schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
            imports = [onnx.helper.make_opsetid(*each) for each in self._opsets.items()]
            found = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(node), types, data, None, imports
            )
        except _ERRORS:
            found = {}
        return [self._read(value, found.get(value.name or "")) for value in node.outputs]

    def _name(self, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        name = self._names.setdefault(size, f"size {len(self._names)}")
        self._sizes[name] = size
        return name

    def _read(self, value: ir.Value, proto: onnx.TypeProto | None) -> ValueInfo:
        if proto is None or proto.WhichOneof("value") is None:
            return ValueInfo()
        if not proto.HasField("tensor_type"):
            self._containers[value] = proto
            value.type = value.type or ir.serde.deserialize_type_proto_for_type(proto)
            return ValueInfo()
        tensor = proto.tensor_type
        sizes = (
            dim.dim_value if dim.HasField("dim_value") else self._sizes.get(dim.dim_param)
            for dim in tensor.shape.dim
        )
        dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
        return ValueInfo(dtype, tuple(sizes) if tensor.HasField("shape") else None)
