"""Runs an ONNX graph as the eager PyTorch calls that a user would write for it.

The graph comes as plain data, so that the process's memory holds no ONNX library.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ortgrad.tools.bench.torch_arrays import NoCounterpart


class TorchNetwork:
    def __init__(
        self,
        graph: Mapping[str, Any],
        constants: Mapping[str, np.ndarray],
        device: str,
        *,
        channels_last: bool,
        training: bool,
    ) -> None:
        self._nodes, self._output = graph["nodes"], graph["output"]
        self._device, self._channels_last, self._training = device, channels_last, training
        for node in self._nodes:
            if node["op_type"] not in _CALLS:
                raise NoCounterpart(f"the benchmark has no PyTorch form of {node['op_type']}")
        self._constants = {name: self.tensor(array) for name, array in constants.items()}
        self.parameters = [self._constants[name].requires_grad_() for name in graph["parameters"]]
        self._uses = collections.Counter(name for node in self._nodes for name in node["inputs"])
        self._uses[self._output] += 1
        # A Relu may overwrite these results in place, as in torchvision, because the backward of
        # their operators does not read them.
        self._disposable = {
            node["output"]
            for node in self._nodes
            if _CALLS[node["op_type"]] in (_conv, _batch_norm, _add)
            and self._uses[node["output"]] == 1
        }

    def tensor(self, array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array).to(self._device)
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        if self._channels_last and tensor.ndim in formats:
            return tensor.to(memory_format=formats[tensor.ndim])
        return tensor

    def __call__(self, feeds: Mapping[str, Any]) -> Any:
        values, uses = {**self._constants, **feeds, "": None}, self._uses.copy()
        for node in self._nodes:
            hints = {"training": self._training, "inplace": node["inputs"][0] in self._disposable}
            call, inputs = _CALLS[node["op_type"]], node["inputs"]
            values[node["output"]] = call(node["attributes"] | hints, *map(values.get, inputs))
            uses.subtract(inputs)
            for name in {name for name in inputs if not uses[name]}:
                del values[name]
        return values[self._output]


_Node = Mapping[str, Any]


def _padding(node: _Node) -> Sequence[int] | int:
    pads = node.get("pads", [])
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if begins != ends or node.get("auto_pad", "NOTSET").startswith("SAME"):
        raise NoCounterpart("it does not pad unevenly")
    return begins or 0


def _spatial(name: str, x: Any) -> Any:
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _add(node: _Node, a: Any, b: Any) -> Any:
    return a + b


def _conv(node: _Node, x: Any, w: Any, b: Any = None) -> Any:
    geometry = node.get("strides", 1), _padding(node), node.get("dilations", 1)
    return _spatial("conv", x)(x, w, b, *geometry, node.get("group", 1))


def _conv_transpose(node: _Node, x: Any, w: Any, b: Any = None) -> Any:
    geometry = node.get("strides", 1), _padding(node), node.get("output_padding", 0)
    rest = node.get("group", 1), node.get("dilations", 1)
    return _spatial("conv_transpose", x)(x, w, b, *geometry, *rest)


def _batch_norm(node: _Node, x: Any, scale: Any, b: Any, mean: Any, var: Any) -> Any:
    training = node["training"] or bool(node.get("training_mode"))
    options = training, 1 - node.get("momentum", 0.9), node.get("epsilon", 1e-5)
    return functional.batch_norm(x, mean, var, scale, b, *options)


def _window(node: _Node) -> tuple[Any, ...]:
    return node["kernel_shape"], node.get("strides", 1), _padding(node)


def _max_pool(node: _Node, x: Any) -> Any:
    options = node.get("dilations", 1), bool(node.get("ceil_mode"))
    return _spatial("max_pool", x)(x, *_window(node), *options)


def _average_pool(node: _Node, x: Any) -> Any:
    options = bool(node.get("ceil_mode")), bool(node.get("count_include_pad"))
    return _spatial("avg_pool", x)(x, *_window(node), *options)


def _resize(node: _Node, x: Any, roi: Any, scales: Any, sizes: Any = None) -> Any:
    target = (
        {"scale_factor": scales[2:].tolist()} if sizes is None else {"size": sizes[2:].tolist()}
    )
    if node.get("mode", "nearest") == "nearest":
        return functional.interpolate(x, **target)
    mode = ("linear", "bilinear", "trilinear")[x.ndim - 3]
    corners = node.get("coordinate_transformation_mode") == "align_corners"
    return functional.interpolate(x, mode=mode, align_corners=corners, **target)


def _gemm(node: _Node, a: Any, b: Any, c: Any = None) -> Any:
    return functional.linear(a.T if node.get("transA") else a, b if node.get("transB") else b.T, c)


def _mean(node: _Node, x: Any, axes: Any = None) -> Any:
    return x.mean(
        node.get("axes") if axes is None else axes.tolist(), bool(node.get("keepdims", 1))
    )


def _reshape(node: _Node, x: Any, shape: Any) -> Any:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _dropout(node: _Node, x: Any, ratio: Any = 0.5, mode: Any = None) -> Any:
    return functional.dropout(x, float(ratio), node["training"])


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *inputs: function(*inputs)


# This maps each operator to its PyTorch call. Some rare attributes are ignored, which is safe
# because the benchmark compares results and drops a peer that differs.
_CALLS: dict[str, Callable[..., Any]] = {
    "Add": _add,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Clip": _plain(torch.clamp),
    "Concat": lambda node, *parts: torch.cat(parts, node["axis"]),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": _plain(torch.div),
    "Dropout": _dropout,
    "Flatten": lambda node, x: x.flatten(node.get("axis", 1)),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda node, x: _spatial("adaptive_avg_pool", x)(x, 1),
    "HardSigmoid": _plain(functional.hardsigmoid),
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda node, x: x,
    "InstanceNormalization": lambda node, x, scale, b: functional.instance_norm(
        x, weight=scale, bias=b, eps=node.get("epsilon", 1e-5)
    ),
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, node.get("alpha", 0.01)),
    "MatMul": _plain(torch.matmul),
    "MaxPool": _max_pool,
    "Mul": _plain(torch.mul),
    "ReduceMean": _mean,
    "Relu": lambda node, x: functional.relu(x, node["inplace"]),
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda node, x: torch.tensor(x.shape[node.get("start", 0) : node.get("end")]),
    "Sigmoid": _plain(torch.sigmoid),
    "Softmax": lambda node, x: x.softmax(node.get("axis", -1)),
    "Sub": _plain(torch.sub),
    "Tanh": _plain(torch.tanh),
}
