"""Checks a gradient graph against finite differences of the forward graph, in float64."""

import numpy as np
import onnx
import onnx_ir as ir

import ortgrad
from ortgrad.graphs.autodiff.api import gradient
from ortgrad.graphs.convert.api import map_model
from ortgrad.graphs.reference.evaluate import evaluate
from ortgrad.graphs.runtime.runner import Runner, session_options

STEP = 1e-7
# Rules hold a few float32 constants, each off by up to 6e-8. A central difference adds a rounding
# error of about 1e-16 / STEP. Both are relative to the sum of the sizes of the terms.
TOLERANCE = 1e-6


def run(model, feeds):
    """On stock ORT with the library loaded, and nothing converted."""
    return Runner(ir.from_proto(model), session_options("cpu", 1)).run_all(feeds)


def in_float64(model):
    """A model whose float initializers can be fed, and their values."""
    model = map_model(model, precision=None, math=None).model
    weights = {}
    for name, value in model.graph.initializers.items():
        if value.dtype.is_floating_point():
            weights[name] = value.const_value.numpy().astype(np.float64)
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return model, weights


def check_gradient(model, feeds, wrt=None, *, forward=None, together=False, **options):
    """Returns the gradient graph, its feeds, and its outputs from ORT and in float64.

    Each tensor is moved along a random direction, one at a time unless `together`.
    """
    random = np.random.default_rng(0)
    result = gradient(model, wrt, **options)
    onnx.checker.check_model(result, full_check=True)
    wrt = [v.name.removesuffix("_grad") for v in result.graph.output[len(model.graph.output) :]]
    original, weights = in_float64(forward or model)
    point = {name: weights[name] for name in wrt if name in weights} | feeds

    types = {value.name: value.dtype.numpy() for value in ir.from_proto(result).graph.inputs}
    outputs = ortgrad.InferenceSession(model, device="cpu", threads=1).run(None, feeds)
    shapes = {v.name: y.shape for v, y in zip(model.graph.output, outputs, strict=True)}
    seeds = {
        name: random.standard_normal(shape).astype(types[f"{name}_grad"])
        for name, shape in shapes.items()
        if f"{name}_grad" in types
    }
    feeds = feeds | {f"{name}_grad": seed for name, seed in seeds.items()}
    got = masks = run(result, feeds)
    exact = evaluate(in_float64(result)[0], point | feeds, masks)

    def loss(directions, step):
        moved = {n: point[n].astype(np.float64) + step * d for n, d in directions.items()}
        outputs = evaluate(original, point | moved, masks)
        return np.concatenate([(outputs[n] * s.astype(float)).ravel() for n, s in seeds.items()])

    for names in [wrt] if together else [[name] for name in wrt]:
        directions = {name: random.standard_normal(point[name].shape) for name in names}
        for name in names:
            assert got[f"{name}_grad"].shape == exact[f"{name}_grad"].shape == point[name].shape
        terms = np.concatenate([(exact[f"{n}_grad"] * d).ravel() for n, d in directions.items()])
        ahead, behind = loss(directions, STEP), loss(directions, -STEP)
        slope = (ahead - behind).sum() / (2 * STEP)
        noise = 8 * np.finfo(float).eps * np.abs(ahead).sum() / STEP
        assert abs(terms.sum() - slope) <= TOLERANCE * np.abs(terms).sum() + noise, names
    return result, feeds, got, exact
