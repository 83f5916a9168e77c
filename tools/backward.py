"""The model and the inputs that `validate` judges with `backward`."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert import convert_model
from ortgrad.graphs.gradient.api import gradient_model, gradient_name, is_float_tensor
from ortgrad.graphs.parameters import trainable
from ortgrad.graphs.runner import Runner, session_options
from ortgrad.opset.numerics import Array
from ortgrad.tools.array_files import UNNAMED, only_input
from ortgrad.tools.feeds import complete_feeds, required_inputs
from ortgrad.tools.static_checks import check_standard_nodes

Shapes = Mapping[str, Sequence[int]]


def backward_model(model: ir.Model) -> ir.Model:
    """With the gradients of the parameters or, if there are none, of the inputs. Uses it up."""
    inputs = [value.name or "" for value in model.graph.inputs if is_float_tensor(value)]
    return gradient_model(model, None if trainable(model) or not inputs else inputs, "file")


def with_seed_shapes(
    model: ir.Model, feeds: Mapping[str, Array], shapes: Shapes, seed: int
) -> tuple[Mapping[str, Array], Shapes]:
    """An output's gradient must have the output's shape, which only a run can tell for certain.

    Uses up the model.
    """
    model = convert_model(model).model
    check_standard_nodes(model)
    if list(feeds) == [UNNAMED]:
        feeds = {only_input(required_inputs(model.graph)): feeds[UNNAMED]}
    seeds = {gradient_name(v.name): v.name or "" for v in model.graph.outputs if is_float_tensor(v)}
    forward_feeds, _ = complete_feeds(
        model.graph,
        {name: array for name, array in feeds.items() if name not in seeds},
        {name: shape for name, shape in shapes.items() if name not in seeds},
        seed,
    )
    outputs = Runner(model, session_options("cpu")).run(list(seeds.values()), forward_feeds)
    return feeds, {**dict(zip(seeds, map(np.shape, outputs), strict=False)), **shapes}
