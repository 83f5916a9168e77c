"""One form of an operator as a small model, and the checks that every form must pass."""

import dataclasses

import numpy as np
import onnx
import pytest

import ortgrad
from support.gradients import check_gradient
from support.models import bare_session, declare, parse


def floats(*values):
    return np.array(values, np.float32)


@dataclasses.dataclass
class Form:
    """In `inputs`, a tuple is the shape of a random float input. Lists and arrays are constants.

    The arrays in `fed` are inputs too, but have no gradient.
    """

    body: str
    opset: int
    inputs: dict
    fed: dict
    dtype: type

    def build(self, *, dynamic=False):
        random = np.random.default_rng(1)
        feeds = {
            name: random.standard_normal(shape).astype(self.dtype)
            for name, shape in self.inputs.items()
            if isinstance(shape, tuple)
        }
        constants = {n: np.asarray(each) for n, each in self.inputs.items() if n not in feeds}
        model = parse(f"() => () {{ {self.body}\n }}", self.opset, **constants)
        for name, array in feeds.items():
            model.graph.input.append(declare(name, array, range(array.ndim) if dynamic else ()))
        model.graph.input.extend(declare(name, array) for name, array in self.fed.items())
        results = model.graph.node[-1].output
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))
        return model, feeds | self.fed

    def check_gradient(self, *, dynamic):
        """Compares the gradient with finite differences, and ORT's run of it with float64."""
        model, feeds = self.build(dynamic=dynamic)
        variables = [name for name in feeds if name not in self.fed]
        _, _, got, exact = check_gradient(model, feeds, variables)
        for name in (f"{name}_grad" for name in variables):
            # This catches a node that ORT reads otherwise. `validate` judges rounding.
            assert np.abs(got[name] - exact[name]).max() <= 1e-4 * max(np.abs(exact[name]).max(), 1)

    def check_verdict(self):
        """ORT's result must pass, and must fail if one element is off by a thousandth."""
        model, feeds = self.build()
        results = run_by_name(model, feeds)
        assert verdict(model, feeds | results) == "pass"
        y = next(iter(results.values()))
        y.flat[y.size // 2] += np.abs(y).max() / 1000
        assert verdict(model, feeds | results) == "fail"


def form(body, opset=21, fed=None, dtype=np.float32, **inputs):
    return pytest.param(Form(body, opset, inputs, fed or {}, dtype), id=body.replace(" ", ""))


def run_by_name(model, feeds):
    # ORT's batch norm overwrites its inputs in training.
    results = bare_session(model).run(None, {name: array.copy() for name, array in feeds.items()})
    return {value.name: y for value, y in zip(model.graph.output, results, strict=True)}


def verdict(model, trace):
    """Returns the verdict on the model's last node."""
    return ortgrad.validate(model, trace=trace).nodes[-1].verdict
