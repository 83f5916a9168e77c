"""The forward pass that training and evaluation share, and the graph for evaluation."""

import dataclasses
import functools

import onnx_ir as ir

from ortgrad.graphs.autodiff.prepare import replace_dropout
from ortgrad.graphs.convert.api import convert_additions, map_model
from ortgrad.graphs.convert.casts import is_tensor
from ortgrad.graphs.convert.lower import LOWERED_OPSET
from ortgrad.graphs.convert.precision import set_precision
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.onnx_tools import raise_opset
from ortgrad.graphs.training.build.batch_axis import fixed_batch, free_batch
from ortgrad.graphs.training.build.export import switch_to_inference
from ortgrad.graphs.training.build.weightless_model import (
    WeightlessModel,
    Weights,
    make_inputs,
    make_masters,
)
from ortgrad.graphs.training.norms.restored import insert_norms
from ortgrad.graphs.training.settings import Settings
from ortgrad.opset.core.numerics import PRECISIONS
from ortgrad.opset.core.shapes import declarable, shape_of


@dataclasses.dataclass(frozen=True)
class HeldModel:
    """The model as a trainer holds it: the file's weights, and those of any restored norms."""

    weightless: WeightlessModel
    settings: Settings
    weights: Weights

    @property
    def parameters(self) -> list[str]:
        return [*self.weightless.parameters, *(n.scale for n in self.settings.restored_norms)]

    @property
    def names(self) -> list[str]:
        return list(self.shapes)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self.weightless.weight_shapes()
        for norm in self.settings.restored_norms:
            shapes |= dict.fromkeys((norm.scale, norm.mean, norm.variance), shapes[norm.bias])
        return shapes

    def forward(self, opset: int = LOWERED_OPSET, *, inference: bool = False) -> ir.Model:
        """Returns the model on our operators, in the file's types, for any batch if it can be."""
        model = self._mapped(opset, inference)
        if fixed_batch(model) is not None and not free_batch(model):
            model = self._mapped(opset, inference)
        insert_norms(model, self.settings.restored_norms)
        analysis = infer_shapes(model)
        for value in filter(is_tensor, model.graph.outputs):  # A file may name a fixed size.
            pairs = list(zip(shape_of(value) or (), analysis.shape(value) or (), strict=False))
            sizes = declarable(size if isinstance(size, int) else name for name, size in pairs)
            value.shape = ir.Shape(sizes) if sizes else value.shape
        return model

    def make_variables(self, model: ir.Model) -> None:
        """Holds the weights in float32, as inputs with a default, so that nothing folds them."""
        make_masters(model, self.names, self.weights)
        model.graph.inputs.extend(model.graph.initializers[name] for name in self.names)

    def evaluation_graph(self) -> ir.Model:
        """Returns the model in inference mode, with its weights as inputs under their own names."""
        model = self.forward(inference=True)
        self.make_variables(model)
        if self.settings.precision is not None:
            set_precision(model, PRECISIONS[self.settings.precision])
        replace_dropout(model, None)
        for value in [value for value in model.graph.outputs if not is_tensor(value)]:
            model.graph.outputs.remove(value)
        make_inputs(model, self.names)
        return convert_additions(model)

    def _mapped(self, opset: int, inference: bool) -> ir.Model:
        model, settings = self.weightless.model(self.weights), self.settings
        if inference:
            switch_to_inference(model)
        mapped = map_model(model, precision=settings.precision, math=settings.math, raise_old=True)
        model = raise_opset(mapped.model, opset)
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
        return model
