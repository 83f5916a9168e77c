"""Runs one of our nodes in a real session, and holds it against both oracles."""

import ctypes
import dataclasses
import mmap

import numpy as np
import onnx_ir as ir
from onnx import helper

import ortgrad
from ortgrad.graphs.ir.single_node import by_port, single_node_model
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import ALL_OPERATORS
from ortgrad.tools.compare import compare
from support.models import bare_session, run_stock

_GUARD_BYTES = 256
_LINE_BYTES = 64
_libc = ctypes.CDLL(None, use_errno=True)


def _protect(address, length, access):
    assert _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(length), access) == 0


def _fenced_input(array):
    """A read-only copy that ends at an unreadable page: a write or an overrun is a fault."""
    readable = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, readable + mmap.PAGESIZE), np.uint8)
    copy = memory[readable - array.nbytes : readable].view(array.dtype).reshape(array.shape)
    copy[...] = array
    _protect(memory.ctypes.data, readable, mmap.PROT_READ)
    _protect(memory.ctypes.data + readable, mmap.PAGESIZE, 0)
    return copy


def _guarded_bytes(size, past_line):
    room = np.full(size + 2 * _GUARD_BYTES + _LINE_BYTES, 0xFF, np.uint8)
    return room[(past_line - room.ctypes.data) % _LINE_BYTES :][: size + 2 * _GUARD_BYTES]


def _bind(bind, name, array):
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    bind(name, "cpu", 0, dtype, array.shape, array.ctypes.data)


@dataclasses.dataclass
class Node:
    op_type: str
    inputs: list
    attributes: dict = dataclasses.field(default_factory=dict)
    outputs: list | None = None

    @property
    def operator(self):
        return ALL_OPERATORS[self.op_type]

    def model(self):
        """Every size of the data is dynamic."""
        known = [
            None
            if array is None
            else ValueInfo(
                ValueInfo.of_array(array).dtype,
                array.shape if array.ndim < 2 else (None,) * array.ndim,
            )
            for array in self.inputs
        ]
        return ir.to_proto(single_node_model(self.operator, self.attributes, known, self.outputs))

    def ours(self, threads=2, *, aligned=False):
        """Outputs start as NaN, between guard bytes, and on a cache line only if `aligned`."""
        session = bare_session(self.model(), threads, ours=True)
        binding = session.io_binding()
        feeds = {
            name: _fenced_input(array)
            for name, array in by_port(self.operator, self.inputs).items()
        }
        for name, array in feeds.items():
            _bind(binding.bind_input, name, array)
        known = [None if array is None else ValueInfo.of_array(array) for array in self.inputs]
        buffers, results = [], []
        for port, output in self._wanted(self.operator.infer(self.attributes, known)):
            dtype = output.dtype.numpy()
            size = int(np.prod(output.shape)) * dtype.itemsize
            buffers.append(_guarded_bytes(size, 0 if aligned else 16))
            inside = buffers[-1][_GUARD_BYTES:-_GUARD_BYTES]
            results.append(inside.view(dtype).reshape(output.shape))
            _bind(binding.bind_output, port.name, results[-1])
        session.run_with_iobinding(binding)
        for buffer in buffers:
            assert (buffer[:_GUARD_BYTES] == 0xFF).all() and (buffer[-_GUARD_BYTES:] == 0xFF).all()
        return results

    def lowered(self):
        return run_stock(ortgrad.lower(self.model()), by_port(self.operator, self.inputs))

    def reference(self):
        values = self.operator.reference(self.attributes, self.inputs)
        return [value for _, value in self._wanted(values)]

    def check(self, *, exact=False, lowered=True):
        """Returns our results. `exact` demands float64 rounded once, not just the bound."""
        expected = self.operator.reference(self.attributes, self.inputs)
        bounds = self.operator.bounds(self.attributes, self.inputs, expected)
        wanted = self._wanted(list(zip(expected, bounds, strict=True)))
        runs = {"ortgrad": self.ours()} | ({"lowered": self.lowered()} if lowered else {})
        for side, results in runs.items():
            for (port, (value, bound)), got, ours in zip(
                wanted, results, runs["ortgrad"], strict=True
            ):
                assert got.dtype == ours.dtype
                if exact:
                    with np.errstate(over="ignore"):
                        value, bound = value.astype(got.dtype).astype(np.float64), 0.0
                comparison = compare(got, value, bound)
                assert comparison.ok, f"{side}: {port.name} {comparison.detail}"
        return runs["ortgrad"]

    def _wanted(self, items):
        pairs = zip(self.operator.outputs, items, strict=False)
        return [pair for pair in pairs if self.outputs is None or pair[0].name in self.outputs]


def conv_nodes(x, w, dy=None, bias=None, *, make_dy=np.ones, **attributes):
    """The three directions of one convolution. `make_dy` takes a shape and a type."""
    attributes = {"math": "strict"} | attributes
    split_k = attributes.pop("split_k", None)
    forward = Node("ConvFprop", [x, w, bias], attributes)
    if dy is None:
        known = [ValueInfo.of_array(x), ValueInfo.of_array(w)]
        dy = make_dy(forward.operator.infer(attributes, known)[0].shape, x.dtype)
    kernel = w.shape[1:-1] if attributes.get("channels_last") else w.shape[2:]
    return (
        forward,
        Node("ConvDgrad", [dy, w, np.array(x.shape)], attributes),
        Node("ConvWgrad", [dy, x], attributes | {"kernel_shape": kernel, "split_k": split_k}),
    )


def check_conv(x, w, dy=None, bias=None, *, exact=True, lowered=True, **attributes):
    """Checks all three directions, and returns Y, dX, dW and dB."""
    nodes = conv_nodes(x, w, dy, bias, **attributes)
    return [result for node in nodes for result in node.check(exact=exact, lowered=lowered)]
