"""Every record with rules: it runs on our kernels, validates, differentiates and trains.

The example node follows from ONNX's schema and from the record's `example`.
"""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import ortgrad
from ortgrad.graphs.autodiff.rules import RULES
from ortgrad.graphs.reference.evaluate import evaluate
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.table import STANDARD
from support.gradients import check_gradient
from support.models import declare, model_of, run_stock
from support.optimized import left_to_ort, optimized, run

SIZE = 4
SHAPE = (2, SIZE, 3, SIZE)
# An example's inputs are drawn from the first of these ranges in which its result is finite.
RANGES = ((-2, 2), (0.1, 0.9), (1.1, 2))

# test_quantized.py has the others, whose inputs are codes.
ON_FLOATS = {name: each for name, each in STANDARD.items() if Trait.QUANTIZED not in each.traits}
WITH_RULES = [name for name, each in ON_FLOATS.items() if each.fast or ("", name) in RULES]
ON_OUR_KERNELS = [name for name, each in ON_FLOATS.items() if each.fast or each.decomposition]
DIFFERENTIABLE = [name for name in WITH_RULES if ("", name) in RULES]
# Range takes only scalars, and a scalar is never a parameter.
TRAINABLE = [n for n in DIFFERENTIABLE if Trait.STEPWISE not in STANDARD[n].traits and n != "Range"]


def draw(name, limits, opset):
    """Returns a model of one node, and feeds for all its float and boolean inputs."""
    record, random = STANDARD[name], np.random.default_rng(0)
    schema, given = onnx.defs.get_schema(name, opset), dict(record.example)
    names, feeds, constants = [], {}, {}
    for index, port in enumerate(schema.inputs):
        item = given.pop(port.name, (SIZE,) if index in record.parameters and index else None)
        if item is None and port.option == port.option.Optional:
            names.append("")
            continue
        for copy in range(2 if port.option == port.option.Variadic else 1):
            names.append(f"{port.name}{copy}")
            if isinstance(item, list | np.ndarray):
                constants[names[-1]] = np.asarray(item)
                continue
            array = np.asarray(random.uniform(*limits, SHAPE if item is None else item), np.float32)
            feeds[names[-1]] = array if "tensor(float)" in port.types else array > 0
    while not names[-1]:
        names.pop()
    outputs = ["y", *(f"y{index}" for index in range(1, schema.min_output))]
    node = helper.make_node(name, names, outputs, "example", **given)
    model = model_of(node, [declare(*each) for each in feeds.items()], opset, **constants)
    del model.graph.output[1:]
    return model, feeds


def opsets(name):
    """Returns the opsets that have the operator, from the oldest that sessions optimize."""
    newest = max(21, next(each for each in range(99) if onnx.defs.has(name, each)))
    present = (each for each in range(9, newest + 1) if onnx.defs.has(name, each))
    return [each for each in present if not onnx.defs.get_schema(name, each).deprecated]


def example(name, opset=None):
    for limits in RANGES:
        model, feeds = draw(name, limits, opset or opsets(name)[-1])
        if np.isfinite(evaluate(ir.from_proto(model), feeds)["y"]).all():
            return model, feeds
    raise AssertionError(f"{name} is finite in none of {RANGES}")


def verdicts(model, feeds, y):
    return {node.verdict for node in ortgrad.validate(model, trace=feeds | {"y": y}).nodes}


@pytest.mark.host_only
@pytest.mark.parametrize("name", WITH_RULES)
def test_its_bound_admits_ort_and_rejects_a_wrong_result(name):
    model, feeds = example(name)
    (y,) = run_stock(model, feeds)
    assert verdicts(model, feeds, y) == {"pass"}
    wrong = ~y if y.dtype == bool else y + np.abs(y).max() * y.dtype.type(1e-3)
    assert verdicts(model, feeds, np.asarray(wrong)) == {"fail"}


@pytest.mark.parametrize("name", ON_OUR_KERNELS)
def test_it_runs_on_our_kernels_within_its_bound(name, request):
    """The reference shares nothing with the decomposition, so this tests that too."""
    model, feeds = example(name)
    fast = optimized(model, training=True)
    # ORT gathers labels, and refuses those out of range. We have no FFT and no batched product.
    kept = ("Gather", "DFT", "MatMul") if "Attention" in name or name == "STFT" else ("Gather",)
    assert all(any(each in node for each in kept) for node in left_to_ort(fast))
    assert ("", name) not in {(node.domain, node.op_type) for node in fast.graph}
    if request.config.option.cuda or request.config.option.simulate_cuda:
        (y,) = ortgrad.InferenceSession(model, device="cuda").run(None, feeds)
    else:
        (y,) = run(fast, feeds)
    assert verdicts(model, feeds, y) == {"pass"}


@pytest.mark.host_only
@pytest.mark.parametrize("name", [name for name in ON_OUR_KERNELS if STANDARD[name].decomposition])
def test_its_decomposition_serves_its_oldest_opset(name):
    def example_inputs(opset):
        ports = onnx.defs.get_schema(name, opset).inputs
        return {port.name for port in ports} & set(STANDARD[name].example)

    wanted = example_inputs(opsets(name)[-1])
    oldest = next(opset for opset in opsets(name) if example_inputs(opset) == wanted)
    model, feeds = example(name, oldest)
    (y,) = run(optimized(model, training=True), feeds)
    assert verdicts(model, feeds, y) == {"pass"}


@pytest.mark.host_only
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_its_gradient_matches_finite_differences(name):
    model, feeds = example(name)
    check_gradient(model, feeds, [key for key, array in feeds.items() if array.dtype != bool])


@pytest.mark.heavy
@pytest.mark.parametrize("name", TRAINABLE)
def test_a_layer_before_it_trains(name):
    model, feeds = example(name)
    (target,) = run_stock(model, feeds)
    first = next(key for key, array in feeds.items() if array.dtype != bool)
    gain = np.random.default_rng(1).uniform(0.95, 1.05, feeds[first].shape).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(gain, "gain"))
    model.graph.node[0].input[list(model.graph.node[0].input).index(first)] = "scaled"
    model.graph.node.insert(0, helper.make_node("Mul", [first, "gain"], ["scaled"]))
    model.graph.output[0].CopyFrom(declare("y", target))
    trainer = ortgrad.Trainer(model, loss="mse", optimizer=ortgrad.AdamW(1e-4, weight_decay=0))
    assert trainer.step(feeds, target) > trainer.step(feeds, target)
