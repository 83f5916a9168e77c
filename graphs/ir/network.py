"""A small way to write test networks with seeded weights."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.ir.single_node import IR_VERSION, STANDARD_OPSET
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.operator import VERSION
from ortgrad.opset.core.schema import register_schemas
from ortgrad.opset.core.table import ALL_OPERATORS


class _NumberedNames(Names):
    def fresh(self, stem: str) -> str:
        self._taken.add(stem)
        return super().fresh(stem)


class Network(Builder):
    """A builder with a model of its own. Our operators need no `domain`."""

    def __init__(self, name: str) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": STANDARD_OPSET}, name=name)
        self._model = ir.Model(self._graph, ir_version=IR_VERSION, producer_name="ortgrad")
        self._random = np.random.default_rng(0)
        super().__init__(self._graph, _NumberedNames(self._model), stem="")

    def add_node(self, node: ir.Node) -> None:
        if operator := ALL_OPERATORS.get(node.op_type):
            node.domain, self._graph.opset_imports[operator.domain] = operator.domain, VERSION
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}:{index}"
        super().add_node(node)

    def input(self, name: str, shape: Sequence[int | str], dtype: int = FLOAT32) -> ir.Value:
        self._graph.inputs.append(ir.val(name, ir.DataType(dtype), ir.Shape(shape)))
        return self._graph.inputs[-1]

    def constant(self, stem: str, array: Array) -> ir.Value:
        value = ir.val(self._names.fresh(stem), const_value=ir.tensor(np.asarray(array)))
        self._graph.register_initializer(value)
        return value

    def weights(self, *shape: int) -> ir.Value:
        """Scaled so that activations keep their size through a ReLU."""
        gain = math.sqrt(2 / math.prod(shape[1:])) if shape[1:] else 0.1
        return self.constant("w", self._random.normal(0, gain, shape).astype(np.float32))

    def norm_parameters(self, channels: int) -> list[ir.Value]:
        scale, variance = self._random.uniform(0.5, 1.5, (2, channels)).astype(np.float32)
        bias, mean = self.weights(channels), self.weights(channels)
        return [self.constant("scale", scale), bias, mean, self.constant("var", variance)]

    def finish(self, **outputs: ir.Value) -> onnx.ModelProto:
        """Returns the model, with the given values as outputs under the keywords' names."""
        for name, value in outputs.items():
            self._graph.append(ir.node("Identity", [value], outputs=[ir.val(name)], name=name))
            self._graph.outputs.extend(self._graph[-1].outputs)
        register_schemas()
        proto = ir.to_proto(self._model)
        return onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True)
