"""The optimizers, with PyTorch's formulas and defaults. Each is one class."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.training.build.writer import StepWriter
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require

# By class name, which is how checkpoints and the command find one.
OPTIMIZERS: dict[str, type["Optimizer"]] = {}

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def checked_number(name: str, value: object, below: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if real and isinstance(value, numbers.Real) else math.nan
    limit = "finite" if below == math.inf else f"under {below:g}"
    valid = 0 <= number < min(below, _LARGEST_FLOAT32)
    require(valid, f"{name} must be a number that is {limit} and not negative, not {value!r}")
    return number


class State:
    """What an optimizer keeps between steps: tensors like one parameter, or else scalars.

    Each starts at zero. Reading a name gives its value before the step, and assigning to it gives
    its value after the step. Checkpoints store the names.
    """

    def __init__(self, writer: StepWriter, parameter: ir.Value | None = None) -> None:
        self._writer, self._suffix = writer, f"/{parameter.name}" if parameter else ""
        self._shape = parameter.shape.numpy() if parameter and parameter.shape else ()
        self._inputs: dict[str, ir.Value] = {}
        self._assigned: set[str] = set()

    def __getitem__(self, name: str) -> ir.Value:
        if name not in self._inputs:
            self._inputs[name] = self._writer.add_input(f"train/{name}{self._suffix}", self._shape)
        return self._inputs[name]

    def __setitem__(self, name: str, value: ir.Value) -> None:
        # Each group of parameters computes the shared scalars, and the first one keeps them.
        if name not in self._assigned:
            self._assigned.add(name)
            self._writer.carry(self[name], value)

    def average(self, name: str, sample: ir.Value | float, beta: float) -> ir.Value:
        """Updates an exponential moving average, and returns its new value."""
        self[name] = new = self[name] + (sample - self[name]) * (1 - beta)
        return new


@dataclasses.dataclass(frozen=True)
class Optimizer(abc.ABC):
    """The fields of a subclass are its options. Each float must be finite and not negative.

    Its methods have private names because users hold optimizers, and are promised only the options.
    """

    lr: float = 1e-3

    def __init_subclass__(cls) -> None:
        OPTIMIZERS.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is float:
                number = checked_number(field.name, getattr(self, field.name))
                object.__setattr__(self, field.name, number)

    @classmethod
    def _from_flags(cls, **flags: Any) -> Self:
        """Takes those of the command's `lr`, `momentum` and `weight_decay` that it has."""
        options = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in flags.items() if name in options})

    def _scalars(self, op: Builder, state: State, lr: ir.Value) -> Sequence[ir.Value]:
        """Returns the numbers that all parameters share in a step, given its learning rate."""
        return [lr]

    @abc.abstractmethod
    def _update(
        self, op: Builder, state: State, w: ir.Value, g: ir.Value, *scalars: ir.Value
    ) -> ir.Value:
        """Returns the next value of the parameter `w`, whose gradient is `g`."""


def optimizer_from_flags(name: str, **flags: Any) -> Optimizer:
    kinds = {known.lower(): kind for known, kind in OPTIMIZERS.items()}
    require(name in kinds, f"there is no optimizer named {name!r}")
    return kinds[name]._from_flags(**flags)


def begin_updates(
    optimizer: Optimizer, shared: State, op: Builder, lr: ir.Value, *, decays: bool
) -> Callable[[Builder, State, ir.Value, ir.Value], ir.Value]:
    """Writes with `op` what a group of parameters shares, and returns the update of one."""
    if not decays and hasattr(optimizer, "weight_decay"):
        optimizer = dataclasses.replace(optimizer, **{"weight_decay": 0.0})
    scalars = optimizer._scalars(op, shared, lr)
    return lambda op, state, w, g: optimizer._update(op, state, w, g, *scalars)


@dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent.

    g ← g + weight_decay · w
    v ← momentum · v + g
    w ← w - lr · v, or with `nesterov`, w - lr · (g + momentum · v)
    """

    momentum: float = 0.0
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nesterov", bool(self.nesterov))
        require(self.momentum > 0 or not self.nesterov, "nesterov needs a momentum above 0")

    def _update(
        self, op: Builder, state: State, w: ir.Value, g: ir.Value, *scalars: ir.Value
    ) -> ir.Value:
        (lr,) = scalars
        direction = g = g + w * self.weight_decay if self.weight_decay else g
        if self.momentum:
            state["velocity"] = direction = state["velocity"] * self.momentum + g
        if self.nesterov:
            direction = g + direction * self.momentum
        return w - direction * lr


@dataclasses.dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, which applies to all but `no_decay`. In step t:

    m ← β₁ · m + (1 - β₁) · g
    v ← β₂ · v + (1 - β₂) · g²
    w ← (1 - lr · weight_decay) · w - lr · m / (1 - β₁ᵗ) / (√(v / (1 - β₂ᵗ)) + eps)
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2

    def __post_init__(self) -> None:
        super().__post_init__()
        # Otherwise a gradient of exactly 0 would turn its parameter into NaN.
        require(bool(np.float32(self.eps) > 0), f"eps must be above 0, not {self.eps!r}")
        pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        require(pair, f"betas must be two numbers, not {self.betas!r}")
        betas = tuple(checked_number("each of betas", beta, below=1) for beta in self.betas)
        object.__setattr__(self, "betas", betas)

    @classmethod
    def _from_flags(cls, **flags: Any) -> Self:
        return super()._from_flags(betas=(flags["momentum"], cls.betas[1]), **flags)

    def _scalars(self, op: Builder, state: State, lr: ir.Value) -> Sequence[ir.Value]:
        # The bias correction 1 - βᵗ is the same average, of ones. So it needs no step count, and
        # no subtraction that would cancel in float32.
        first = state.average("mean_weight", 1.0, self.betas[0])
        root = op("Sqrt", state.average("square_weight", 1.0, self.betas[1]))
        # Scaling eps with the step size leaves one division for each element.
        return lr * root / first, root * self.eps, 1.0 - lr * self.weight_decay

    def _update(
        self, op: Builder, state: State, w: ir.Value, g: ir.Value, *scalars: ir.Value
    ) -> ir.Value:
        step_size, eps, kept = scalars
        mean = state.average("mean", g, self.betas[0])
        square = state.average("square", g * g, self.betas[1])
        change = mean * step_size / (op("Sqrt", square) + eps)
        return w * kept - change
