"""A small way to write test networks with seeded weights."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortgrad.graphs.single_node import IR_VERSION, STANDARD_OPSET
from ortgrad.opset.numerics import Array
from ortgrad.opset.operator import VERSION
from ortgrad.opset.schema import register_schemas
from ortgrad.opset.table import ALL_OPERATORS


class Network:
    """Values are passed by name."""

    def __init__(self, name: str) -> None:
        self._graph = onnx.GraphProto(name=name)
        self._random = np.random.default_rng(0)
        self._counts: collections.Counter[str] = collections.Counter()

    def input(
        self, name: str, shape: Sequence[int | str], dtype: int = onnx.TensorProto.FLOAT
    ) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def constant(self, stem: str, array: Array) -> str:
        name = self._name(stem)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def weights(self, *shape: int) -> str:
        """Scaled so that activations keep their size through a ReLU."""
        gain = math.sqrt(2 / math.prod(shape[1:])) if shape[1:] else 0.1
        return self.constant("w", self._random.normal(0, gain, shape).astype(np.float32))

    def norm_parameters(self, channels: int) -> list[str]:
        scale, variance = self._random.uniform(0.5, 1.5, (2, channels)).astype(np.float32)
        bias, mean = self.weights(channels), self.weights(channels)
        return [self.constant("scale", scale), bias, mean, self.constant("var", variance)]

    def __call__(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.multiple(op_type, 1, *inputs, **attributes)[0]

    def multiple(self, op_type: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        name = self._name(op_type)
        outputs = [f"{name}:{index}" for index in range(count)]
        domain = ALL_OPERATORS[op_type].domain if op_type in ALL_OPERATORS else ""
        node = helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes)
        self._graph.node.append(node)
        return outputs

    def finish(self, **outputs: str) -> onnx.ModelProto:
        """The model, with the given values as outputs under the keywords' names."""
        for name, value in outputs.items():
            self._graph.node.append(helper.make_node("Identity", [value], [name], name))
            self._graph.output.append(helper.make_empty_tensor_value_info(name))
        opsets = [helper.make_opsetid("", STANDARD_OPSET)]
        ours = sorted({node.domain for node in self._graph.node} - {""})
        opsets += (helper.make_opsetid(domain, VERSION) for domain in ours)
        model = helper.make_model(
            self._graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ortgrad"
        )
        register_schemas()
        return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"
