"""SGD and AdamW, with PyTorch's formulas and defaults, written as pointwise ONNX."""

import dataclasses
import math
import numbers
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.training.writer import StepWriter
from ortgrad.opset.builder import Builder
from ortgrad.opset.errors import require

# Takes a parameter and its gradient, and gives the parameter's next value.
Update = Callable[[Builder, ir.Value, ir.Value], ir.Value]

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def checked_number(name: str, value: object, below: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if real and isinstance(value, numbers.Real) else math.nan
    limit = "finite" if below == math.inf else f"under {below:g}"
    valid = 0 <= number < min(below, _LARGEST_FLOAT32)
    require(valid, f"{name} must be a number that is {limit} and not negative, not {value!r}")
    return number


@dataclasses.dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent. Weight decay is added to the gradient."""

    lr: float = 1e-3
    momentum: float = 0.0
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            object.__setattr__(self, name, checked_number(name, getattr(self, name)))
        object.__setattr__(self, "nesterov", bool(self.nesterov))
        require(self.momentum > 0 or not self.nesterov, "nesterov needs a momentum above 0")


@dataclasses.dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay, which applies to every trained parameter."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            object.__setattr__(self, name, checked_number(name, getattr(self, name)))
        # Otherwise a gradient of exactly 0 would turn its parameter into NaN.
        require(bool(np.float32(self.eps) > 0), f"eps must be above 0, not {self.eps!r}")
        pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        require(pair, f"betas must be two numbers, not {self.betas!r}")
        betas = tuple(checked_number("each of betas", beta, below=1) for beta in self.betas)
        object.__setattr__(self, "betas", betas)


Optimizer = SGD | AdamW
OPTIMIZERS: dict[str, type[Optimizer]] = {"SGD": SGD, "AdamW": AdamW}


def begin_updates(optimizer: Optimizer, writer: StepWriter, op: Builder, lr: ir.Value) -> Update:
    """Writes what all parameters share with `op`, and returns the rule for each one."""
    if isinstance(optimizer, SGD):
        return _sgd(optimizer, writer, lr)
    return _adamw(optimizer, writer, op, lr)


def _sgd(sgd: SGD, writer: StepWriter, lr: ir.Value) -> Update:
    def update(op: Builder, parameter: ir.Value, gradient: ir.Value) -> ir.Value:
        if sgd.weight_decay:
            gradient = op("Add", gradient, op("Mul", parameter, sgd.weight_decay))
        direction = gradient
        if sgd.momentum:
            old = _slot(writer, "velocity", parameter)
            direction = op("Add", op("Mul", old, sgd.momentum), gradient)
            writer.carry(old, direction)
        if sgd.nesterov:
            direction = op("Add", gradient, op("Mul", direction, sgd.momentum))
        return op("Sub", parameter, op("Mul", direction, lr))

    return update


def _adamw(adam: AdamW, writer: StepWriter, shared: Builder, lr: ir.Value) -> Update:
    def average(op: Builder, old: ir.Value, sample: ir.Value | float, beta: float) -> ir.Value:
        new = op("Add", old, op("Mul", op("Sub", sample, old), 1 - beta))
        writer.carry(old, new)
        return new

    # The bias correction 1 - beta^t is the same average, of ones. So it needs no step count, and
    # no subtraction that would cancel in float32.
    first_weight, second_weight = (
        average(shared, writer.add_input(f"train/{name}_weight"), 1.0, beta)
        for name, beta in zip(("mean", "square"), adam.betas, strict=True)
    )
    # Scaling eps with the step size leaves one division for each element.
    root = shared("Sqrt", second_weight)
    step_size = shared("Div", shared("Mul", lr, root), first_weight)
    eps = shared("Mul", root, adam.eps)
    kept = shared("Sub", 1.0, shared("Mul", lr, adam.weight_decay))

    def update(op: Builder, parameter: ir.Value, gradient: ir.Value) -> ir.Value:
        mean = average(op, _slot(writer, "mean", parameter), gradient, adam.betas[0])
        squared = op("Mul", gradient, gradient)
        square = average(op, _slot(writer, "square", parameter), squared, adam.betas[1])
        change = op("Div", op("Mul", mean, step_size), op("Add", op("Sqrt", square), eps))
        return op("Sub", op("Mul", parameter, kept), change)

    return update


def _slot(writer: StepWriter, kind: str, parameter: ir.Value) -> ir.Value:
    assert parameter.shape is not None
    return writer.add_input(f"train/{kind}/{parameter.name}", parameter.shape.numpy())
